"""Collecting prediction inputs: names, metadata, and images preprocessed as in each model's training."""

import os
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from tfmel.config.categories import SITE
from tfmel.datasets.discovery import drop_duplicate_dicoms, scan_directory
from tfmel.datasets.ingestion import format_errors
from tfmel.datasets.labelling import NO_LABELS
from tfmel.datasets.merging import select_names
from tfmel.datasets.metadata import add_patient_image_counts
from tfmel.datasets.metadata_encoder import MetadataEncoder
from tfmel.datasets.standalone_tables import read_metadata_rows
from tfmel.datasets.table_files import TABLE_SUFFIXES, TableSource, list_table_paths
from tfmel.imaging.preprocessing import METADATA_ONLY_PREPROCESSING, Preprocessing
from tfmel.inference.input_tables import METADATA_COLUMNS, InputTables
from tfmel.records.columns import list_table_columns
from tfmel.records.layout import ORIGINAL_SIZE_COLUMNS, SHARD_SUFFIXES, is_records_directory
from tfmel.records.locations import ImageLocations
from tfmel.records.locking import lock_for_reading
from tfmel.records.record_set import RecordSet
from tfmel.records.staging import StagedImages, stage_images
from tfmel.splits.indexing import open_records
from tfmel.utils.errors import UserError, format_count, format_list
from tfmel.utils.logs import logger


@dataclass(frozen=True)
class PredictionInputs:
    """The rows to score, and their images under each preprocessing."""

    table: pd.DataFrame  # `image_name`, METADATA_COLUMNS and the tables' own columns
    images: dict[Preprocessing, ImageLocations]

    def __getitem__(self, rows: np.ndarray) -> "PredictionInputs":
        return PredictionInputs(
            self.table.iloc[rows], {preprocessing: locations[rows] for preprocessing, locations in self.images.items()}
        )


def stage_variants(
    source: Callable[[int], Path | bytes], count: int, preprocessings: Sequence[Preprocessing], staging_directory: Path
) -> dict[Preprocessing, StagedImages]:
    """Preprocess the `count` images of `source` into `staging_directory`, once for each of `preprocessings`."""
    file_count = len(list(staging_directory.iterdir()))
    return {
        preprocessing: stage_images(
            source, count, preprocessing.size, staging_directory / str(file_count + index), preprocessing.remove_hair
        )
        for index, preprocessing in enumerate(preprocessings)
    }


def load_record_inputs(
    records: RecordSet, rows: np.ndarray, preprocessings: Sequence[Preprocessing], staging_directory: Path
) -> PredictionInputs:
    """Return `rows` of `records`. The pipeline resizes, so only a different hair removal needs `staging_directory`."""
    images = records.images[rows]
    mismatched = [preprocessing for preprocessing in preprocessings if preprocessing.remove_hair != records.remove_hair]
    if mismatched and records.remove_hair:
        raise UserError(f"{records.directory} was packed with another --remove-hair than the run's. Give the images")
    restaged = {
        preprocessing: staged.locations
        for preprocessing, staged in stage_variants(images.read, len(rows), mismatched, staging_directory).items()
    }
    return PredictionInputs(
        add_patient_image_counts(records.index).iloc[rows], dict.fromkeys(preprocessings, images) | restaged
    )


def select_test_rows(records: RecordSet) -> np.ndarray:
    """Return the test rows of `records`, or all rows if it has no test split."""
    test_rows = np.flatnonzero(records.index.split == "test")
    if 0 < len(test_rows) < len(records.index):
        logger.info(f"Scoring the {len(test_rows):,} test images of {records.directory}, and not its training images")
    return test_rows if len(test_rows) else np.arange(len(records.index))


def build_file_table(
    tables: InputTables, staged: StagedImages, rows: np.ndarray, encoders: Sequence[MetadataEncoder]
) -> pd.DataFrame:
    """Return the names and metadata of `rows` of the image files. `staged` gives the sizes that `tables` lack."""
    table = tables.find_metadata(encoders) if encoders else pd.DataFrame(columns=METADATA_COLUMNS)
    table = table.reindex(index=rows)
    table[["sex", SITE]] = table[["sex", SITE]].astype(object).fillna("")
    original_sizes = pd.DataFrame(staged.originals, columns=ORIGINAL_SIZE_COLUMNS)
    table[ORIGINAL_SIZE_COLUMNS] = table[ORIGINAL_SIZE_COLUMNS].astype(float).fillna(original_sizes)
    return table.assign(image_name=select_names(tables.find_names().iloc[rows], [tables.images[row] for row in rows]))


def collect_inputs(
    inputs: Sequence[TableSource],
    preprocessings: Sequence[Preprocessing],
    encoders: Sequence[MetadataEncoder],
    staging_directory: Path,
    skip_bad: bool,
) -> PredictionInputs:
    """Return the image files among `inputs`, followed by the images of any records.

    Args:
        inputs: Images, directories, records and tables. Tables give metadata, or the rows if there are no images.
        preprocessings: Those that the run's models need.
        encoders: Those of the run's models. Without any, no metadata is read.
        staging_directory: Receives the preprocessed images.
        skip_bad: Whether to skip unreadable images instead of raising `UserError`.
    """
    files: list[Path] = []
    tables: list[TableSource] = [table for table in inputs if not isinstance(table, Path)]
    contained_tables, record_sets = [], []
    for path in list_table_paths(inputs):
        if not path.exists():
            raise UserError(f"No file or directory at {path}. Check the path")
        scanned = scan_directory(path) if path.is_dir() and not is_records_directory(path) else None
        if scanned and scanned.images:
            files += [path / scanned.images[index] for index in drop_duplicate_dicoms(scanned.images)]
            contained_tables += scanned.tables
        elif scanned and not scanned.shards:
            raise UserError(f"No images or TFRecords in {path}. Name the directory that holds them")
        elif path.is_dir() or path.suffix.lower() in SHARD_SUFFIXES:
            record_sets.append(open_records(path))
        elif path.suffix.lower() in TABLE_SUFFIXES:
            tables.append(path)
        else:
            files.append(path)

    parts = []
    if files := list(dict.fromkeys(file.absolute() for file in files)):
        root = Path(os.path.commonpath([file.parent for file in files]))
        input_tables = InputTables(
            root, [file.relative_to(root).as_posix() for file in files], tables, contained_tables
        )
        staged = stage_variants(
            files.__getitem__, len(files), preprocessings or [METADATA_ONLY_PREPROCESSING], staging_directory
        )
        first_variant = next(iter(staged.values()))
        rows = select_readable(files, first_variant.errors, skip_bad, bool(record_sets))
        table = build_file_table(input_tables, first_variant, rows, encoders)
        parts.append(PredictionInputs(table, {key: staged[key].locations[rows] for key in preprocessings}))
    for records in record_sets:
        parts.append(load_record_inputs(records, select_test_rows(records), preprocessings, staging_directory))
    if not parts and preprocessings:
        raise UserError("This run scores images. Name them, their directory or their records, as well as any table")
    parts = parts or [
        PredictionInputs(add_patient_image_counts(read_metadata_rows(table, labelling=NO_LABELS)), {})
        for table in tables
    ]

    if not (parts := [part for part in parts if len(part.table)]):
        raise UserError("There is nothing to score. Name images, their directory, their records or a table")
    selected = [part.table[["image_name", *METADATA_COLUMNS, *list_table_columns(part.table)]] for part in parts]
    table = pd.concat(selected, ignore_index=True)
    if duplicate_names := [name for name, count in Counter(table.image_name).items() if count > 1]:
        raise UserError(f"Several inputs hold {format_list(duplicate_names)}. Score them separately")
    return PredictionInputs(
        table,
        {
            preprocessing: ImageLocations.concatenate([part.images[preprocessing] for part in parts])
            for preprocessing in preprocessings
        },
    )


@contextmanager
def open_inputs(
    inputs: Sequence[TableSource],
    preprocessings: Sequence[Preprocessing],
    encoders: Sequence[MetadataEncoder],
    skip_bad: bool,
) -> Iterator[PredictionInputs]:
    """Yield the result of `collect_inputs`, holding its staged images and the locks of its records."""
    with lock_for_reading(list_table_paths(inputs)), tempfile.TemporaryDirectory() as staging_directory:
        yield collect_inputs(inputs, preprocessings, encoders, Path(staging_directory), skip_bad)


def select_readable(files: list[Path], errors: dict[int, str], skip_bad: bool, has_other_inputs: bool) -> np.ndarray:
    """Return the indices of `files` without `errors`. Errors raise unless `skip_bad` and some input remains."""
    if messages := [f"{files[index]}: {error}" for index, error in errors.items()]:
        if not skip_bad or (len(messages) == len(files) and not has_other_inputs):
            hint = "Fix them, or add --skip-bad to score the rest"
            raise UserError(
                messages[0]
                if len(files) == 1
                else f"{format_count(len(messages), 'unreadable image')}. {hint}:{format_errors(messages)}"
            )
        logger.warning(f"Skipped {format_count(len(messages), 'unreadable image')}:{format_errors(messages)}")
    return np.setdiff1d(np.arange(len(files)), list(errors)).astype(int)
