"""`tfmel weights`: download pretrained weights for offline use."""

import filecmp
from collections.abc import Sequence
from pathlib import Path

from tfmel.config.loading import get_default_weights, load_config
from tfmel.models.hub import fetch_weights, get_weights_file_name
from tfmel.models.listing import format_backbone_table
from tfmel.utils.files import PathLike, to_paths
from tfmel.utils.logs import logger
from tfmel.utils.outputs import check_outputs, write_output


def weights(models: str | Sequence[str] = (), out: PathLike = "weights", *, list: bool = False) -> list[Path]:
    """Copy the default pretrained weights of `models` into a directory.

    Args:
        models: Short names or timm names. Defaults to the model of the default config.
        out: The output directory.
        list: Log the table of backbones, and fetch nothing.

    Returns:
        The paths of the files.

    Example:
        >>> tfmel.weights(["efficientnet-b0", "resnet18"], "weights")
    """
    if list:
        logger.info(format_backbone_table())
        return []
    overrides_by_model = [{"model": model} for model in ([models] if isinstance(models, str) else models)] or [{}]
    paths = []
    for config in [load_config("published", overrides) for overrides in overrides_by_model]:
        hub_name = get_default_weights(config.model)
        paths.append(path := to_paths(out)[0] / get_weights_file_name(hub_name))
        source = fetch_weights(hub_name, config.model)
        if not (path.is_file() and filecmp.cmp(source, path, shallow=False)):
            check_outputs([path])
            write_output(path, source.read_bytes())
        logger.info(f"{config.model}: {path}")
    logger.info(f"Attach {out} to the notebook as a dataset, or pass it as --set weights={out} or TFMEL_WEIGHTS={out}")
    return paths
