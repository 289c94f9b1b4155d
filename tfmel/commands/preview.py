"""`tfmel preview`: a grid of augmented training images."""

import io
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from PIL import Image

from tfmel.config.loading import load_config
from tfmel.records.locking import lock_for_reading
from tfmel.reporting.augmentation_grid import render_augmentation_grid
from tfmel.splits.indexing import open_records
from tfmel.utils import default_paths
from tfmel.utils.errors import UserError
from tfmel.utils.files import PathLike, to_paths
from tfmel.utils.logs import logger
from tfmel.utils.outputs import check_outputs, write_output

MAX_GRID_SIZE = 32


def preview(
    records: PathLike | None = None,
    out: PathLike = "preview.png",
    *,
    config: PathLike = "published",
    set: Mapping[str, Any] | None = None,
    rows: int = 6,
    columns: int = 8,
    **settings: Any,
) -> Path:
    """Write a grid with one image per row: the original, then its augmentations.

    Args:
        records: As in `train`.
        out: The PNG or JPEG file to write.
        config: The name of a built-in config, or a YAML file.
        set: Config overrides.
        rows: The number of images.
        columns: The number of versions of each, including the original.
        **settings: More config overrides.

    Returns:
        The path of the file.

    Example:
        >>> tfmel.preview("records", augment="winner")
    """
    train_config, (out,) = load_config(config, {**(set or {}), **settings}), to_paths(out)
    if not (1 <= rows <= MAX_GRID_SIZE and 2 <= columns <= MAX_GRID_SIZE):
        raise UserError(f"--rows must be from 1 to {MAX_GRID_SIZE}, and --columns from 2 to {MAX_GRID_SIZE}")
    if out.suffix.lower() not in (".png", ".jpg", ".jpeg"):
        raise UserError(f"Give --out a name that ends in .png or .jpg, not {out}")
    check_outputs([out])
    record_paths = to_paths(records or default_paths.find_records())
    with lock_for_reading(record_paths):
        record_set = open_records(record_paths[0])
        grid = render_augmentation_grid(record_set, train_config, rows, columns)
    content = io.BytesIO()
    grid.save(content, Image.registered_extensions()[out.suffix.lower()])
    write_output(out, content.getvalue())
    logger.info(f"Wrote {min(rows, len(record_set.index))} images, each with {columns - 1} augmentations, to {out}")
    return out
