"""`tfmel pack`: images and labels to TFRecords."""

from collections.abc import Sequence
from pathlib import Path

from tfmel.config.schema import MAX_IMAGE_SIZE, MIN_IMAGE_SIZE
from tfmel.datasets.headers import parse_column_overrides
from tfmel.datasets.ingestion import ingest_dataset
from tfmel.datasets.labelling import Labelling
from tfmel.datasets.table_files import TableLike, list_table_paths, to_tables
from tfmel.imaging.hair_removal import HAIR_REMOVAL_METHODS
from tfmel.imaging.preprocessing import describe_preprocessing
from tfmel.records.layout import check_replaceable, replace_records
from tfmel.records.staging import stage_images
from tfmel.records.writing import describe_index, write_records
from tfmel.splits.folds import DEFAULT_FOLD_SEED, MAX_FOLDS, SplitOptions
from tfmel.splits.indexing import split_dataset
from tfmel.splits.locked_set import Conditions, LockedSelection
from tfmel.utils import default_paths
from tfmel.utils.errors import UserError
from tfmel.utils.files import PathLike, to_paths
from tfmel.utils.logs import logger


def _validate_arguments(size: int, folds: int | None, seed: int, remove_hair: str | None) -> None:
    if not MIN_IMAGE_SIZE <= size <= MAX_IMAGE_SIZE:
        raise UserError(f"--size must be from {MIN_IMAGE_SIZE} to {MAX_IMAGE_SIZE}, not {size}")
    if folds is not None and not 2 <= folds <= MAX_FOLDS:
        raise UserError(f"--folds must be from 2 to {MAX_FOLDS}, not {folds}")
    if not 0 <= seed < 2**32:
        raise UserError(f"--seed must be from 0 to {2**32 - 1}, not {seed}")
    if remove_hair not in (None, *HAIR_REMOVAL_METHODS):
        raise UserError(f"--remove-hair must be {' or '.join(HAIR_REMOVAL_METHODS)}, not {remove_hair!r}")


def pack(
    source: PathLike | None = None,
    out: PathLike | None = None,
    *,
    labels: TableLike | Sequence[TableLike] = (),
    task: str | None = None,
    positive: object = (),
    min_class_size: int | None = None,
    size: int = 384,
    folds: int | None = None,
    test_fraction: float | None = None,
    test_where: Conditions = (),
    seed: int = DEFAULT_FOLD_SEED,
    skip_bad: bool = False,
    remove_hair: str | None = None,
    **columns: str | None,
) -> Path:
    """Pack images and labels into TFRecord shards, and return the records directory.

    Args:
        source: A directory of images, tables or TFRecords, or one table or shard.
        out: The records directory. Records that it holds are replaced.
        labels: Tables or DataFrames to read instead of those found in `source`.
        task: `melanoma`, `malignancy`, `binary` or `multiclass`. By default melanoma, or the task of source records.
        positive: The values of the positive class of `binary`.
        min_class_size: For `multiclass`, leave out the classes with fewer images.
        size: The side of each packed image in pixels.
        folds: The number of folds. By default the table's own folds, or 5.
        test_fraction: The fraction of the labelled images to lock as a test set.
        test_where: Lock the images that match, such as `"clinic=B"` or `{"year": [2023, 2024]}`.
        seed: The seed of the folds and of `test_fraction`.
        skip_bad: Whether to pack the valid images when others have errors.
        remove_hair: "blackhat", "rpca" or None.
        **columns: Table headers by role, such as `target_column="grade"` or `fold_column="clinic"`.

    Example:
        >>> records = tfmel.pack("HAM10000", "records", size=256, task="multiclass", test_fraction=0.2)
    """
    _validate_arguments(size, folds, seed, remove_hair)
    tables, overrides = to_tables(labels), parse_column_overrides(columns)
    labelling = Labelling.from_options(task, overrides.get("target"), positive, min_class_size)
    options = SplitOptions(folds, seed, overrides.get("fold"), LockedSelection.from_options(test_fraction, test_where))
    (source,), (out,) = (
        to_paths(source or default_paths.find_source()),
        to_paths(out or default_paths.get_default_records_directory()),
    )
    check_replaceable(out, [source, *list_table_paths(tables)])
    dataset = ingest_dataset(source, tables, overrides, labelling)
    options.locked.match_rows(dataset.table)  # refuses a misspelt condition before the images are read
    if dataset.records is not None and any(path.parent.resolve() == out.resolve() for path in dataset.records.paths):
        raise UserError(f"Packing {source} into itself would replace the originals. Give --out another directory")

    with replace_records(out) as staging:
        staged = stage_images(dataset.get_image_source, len(dataset.table), size, staging / "images", remove_hair)
        dataset.raise_on_errors(staged, skip_bad, "pack")
        split = split_dataset(dataset, staged, options)
        images, hashes = staged.locations[split.rows], staged.perceptual_hashes[split.rows]
        preprocessing = describe_preprocessing(size, remove_hair)
        write_records(staging, split.index, images, hashes, preprocessing, dataset.task, split.study)
    logger.info(f"{describe_index(split.index, dataset.task)}, at {size} px, in {out}")
    return out
