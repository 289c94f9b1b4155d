"""Assigning folds to an ingested data set, and opening records of any origin."""

import io
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from PIL import Image

from tfmel.datasets.discovery import scan_directory
from tfmel.datasets.ingestion import DatasetIndex, format_errors, ingest_dataset
from tfmel.datasets.table_columns import select_index_columns
from tfmel.imaging.perceptual_hash import HASH_LENGTH
from tfmel.records.flow import Exclusion, summarize_flow
from tfmel.records.layout import (
    INDEX_COLUMNS,
    ORIGINAL_SIZE_COLUMNS,
    is_records_directory,
)
from tfmel.records.record_set import RecordSet, open_packed_records
from tfmel.records.staging import StagedImages, stage_images
from tfmel.splits.folds import (
    DEFAULT_SPLIT_OPTIONS,
    NO_FOLD,
    FoldAssignment,
    SplitOptions,
    assign_folds,
)
from tfmel.utils.errors import UserError, format_count
from tfmel.utils.files import compute_checksum, compute_digest

HASH_IMAGE_SIZE = 128  # images read only for their perceptual hashes are decoded at about this size


@dataclass(frozen=True)
class SplitDataset:
    """The usable images of a source, with their splits and folds."""

    index: pd.DataFrame
    rows: np.ndarray  # for each row of `index`, the row of the ingested table
    study: dict[str, Any]  # as in `RecordSet`

    @property
    def flow(self) -> dict[str, Any]:
        return self.study["flow"]


def describe_study(
    dataset: DatasetIndex, assignment: FoldAssignment, options: SplitOptions, unreadable_count: int = 0
) -> dict[str, Any]:
    """Return the entries under `STUDY_KEYS` for the `assignment` that `options` made of `dataset`."""
    excluded_counts = dataset.excluded_counts + assignment.excluded_counts
    excluded_counts[Exclusion.UNREADABLE] = unreadable_count
    return {
        **dataset.labelling.to_stored(),
        "fold_names": {str(fold): name for fold, name in assignment.fold_names.items()},
        "test_selection": options.locked.describe(),
        "flow": summarize_flow(assignment.table, dataset.task, excluded_counts),
    }


def split_dataset(
    dataset: DatasetIndex, staged: StagedImages, options: SplitOptions = DEFAULT_SPLIT_OPTIONS
) -> SplitDataset:
    """Divide the readable images of `dataset`, which `staged` holds preprocessed, as `options` say."""
    rows = np.setdiff1d(np.arange(len(dataset.table)), list(staged.errors))
    if not len(rows):
        raise UserError(f"No image in {dataset.root} is usable")
    table = dataset.table.iloc[rows].reset_index(drop=True)
    # A table's own sizes are those of the originals, if the images were already resized.
    table[ORIGINAL_SIZE_COLUMNS] = (
        table[ORIGINAL_SIZE_COLUMNS]
        .fillna(pd.DataFrame(staged.originals[rows], columns=ORIGINAL_SIZE_COLUMNS))
        .astype("int64")
    )
    assignment = assign_folds(table, staged.perceptual_hashes[rows], options, dataset.task)
    table, rows = assignment.table.reset_index(drop=True), rows[assignment.table.index]
    index = select_index_columns(table.assign(fold=table.fold.where(table.fold != NO_FOLD)), dataset.task)
    return SplitDataset(index, rows, describe_study(dataset, assignment, options, len(staged.errors)))


def open_records(path: Path) -> RecordSet:
    """Open the records at `path`, whether written by `pack` or by a third party."""
    if not path.exists():
        raise UserError(f"No records at {path}. Make them with `tfmel pack SOURCE --out {path}`")
    return open_packed_records(path) if is_records_directory(path) else open_third_party_records(path)


def open_third_party_records(path: Path) -> RecordSet:
    """Index the TFRecords at `path` in memory, with default folds."""
    if path.is_dir() and not scan_directory(path).shards:
        raise UserError(f"No TFRecords in {path}. Make them with `tfmel pack SOURCE --out RECORDS`")
    dataset = ingest_dataset(path)
    if dataset.records is None:
        raise UserError(f"{path} holds image files. Pack them first with `tfmel pack {path} --out RECORDS`")
    staged = stage_images(dataset.get_image_source, len(dataset.table), HASH_IMAGE_SIZE, None)
    if errors := dataset.list_errors(staged):
        hint = f"`tfmel pack {path} --out RECORDS --skip-bad` keeps the rest"
        raise UserError(f"{format_count(len(errors), 'error')} in {path}; {hint}:{format_errors(errors)}")
    # The folds are part of the digest and are recomputed on every start, so a run can resume only if they are stable.
    # They therefore ignore thumbnails. ImagePool searches those, and excludes what it finds from training.
    without_thumbnails = replace(staged, perceptual_hashes=staged.perceptual_hashes[:, :HASH_LENGTH])
    split = split_dataset(dataset, without_thumbnails)
    index, rows = split.index, split.rows
    images = dataset.records[dataset.table.image_index.to_numpy()[rows]]
    size = min(Image.open(io.BytesIO(images.read(0))).size)
    digest = compute_digest([*map(compute_checksum, images.paths), index[INDEX_COLUMNS].to_csv()])
    return RecordSet(path, index, images, staged.perceptual_hashes[rows], size, digest, study=split.study)
