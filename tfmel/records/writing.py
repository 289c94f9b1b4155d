"""Writing shards, index and manifest to a records directory."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from safetensors.numpy import save

from tfmel.config.task import Task
from tfmel.imaging.perceptual_hash import serialize_hashes
from tfmel.records.index_file import write_index
from tfmel.records.layout import FORMAT, INDEX, INDEX_COLUMNS, LOCKED, LOOKUP, MANIFEST, SPLITS, format_shard_name
from tfmel.records.locations import ImageLocations
from tfmel.records.shards import write_shard
from tfmel.utils.errors import format_count
from tfmel.utils.files import compute_checksum, handle_write_errors, write_bytes, write_json
from tfmel.utils.progress import track_progress
from tfmel.utils.version import __version__

SHARD_BYTES = 200 * 2**20


def _sync_and_hash(path: Path) -> str:
    with handle_write_errors(path), path.open("rb") as file:
        os.fsync(file.fileno())
    return compute_checksum(path)


def write_records(
    directory: Path,
    index: pd.DataFrame,
    images: ImageLocations,
    perceptual_hashes: np.ndarray,
    preprocessing: dict[str, object],
    task: Task,
    study: dict[str, Any],
) -> None:
    """Write the shards of each fold, then the index, the lookup file and the manifest.

    Args:
        directory: The output directory.
        index: One row for each image, with `INDEX_COLUMNS` and the user's columns.
        images: The location of each row's JPEG.
        perceptual_hashes: The hash of each row's image.
        preprocessing: The result of `describe_preprocessing`, stored in the manifest.
        task: The classes that `target` indexes.
        study: The manifest's entries under `STUDY_KEYS`.
    """
    patient_code = pd.factorize(index.patient_id.where(index.patient_id != ""), sort=True)[0]
    rows = index[INDEX_COLUMNS].assign(patient_code=patient_code)
    shards: list[str] = []
    spans = np.zeros((len(index), 4), "int64")
    checksums = {}
    # Syncing and hashing release the GIL, so they overlap with writing the next shard.
    with track_progress("Writing records", len(index)) as advance, ThreadPoolExecutor(4) as pool:
        for (fold, split), indices in sorted(rows.groupby([rows.fold.fillna(-1), rows.split]).indices.items()):
            part_count = min(len(indices), images.length[indices].sum() // SHARD_BYTES + 1)
            for part, shard_rows in enumerate(np.array_split(indices, part_count)):
                path = directory / format_shard_name(split, fold, part, len(shard_rows))
                spans[shard_rows, 0] = len(shards)
                with handle_write_errors(path):
                    spans[shard_rows, 1:] = write_shard(path, rows.iloc[shard_rows], images[shard_rows])
                shards.append(path.name)
                checksums[path.name] = pool.submit(_sync_and_hash, path)
                advance(len(shard_rows))
    fixed_columns_checksum = write_index(directory / INDEX, index, task)
    write_bytes(directory / LOOKUP, save({"spans": spans} | serialize_hashes(perceptual_hashes)))

    train = rows[rows.split == "train"]
    counts: dict[str, Any] = {split: int((rows.split == split).sum()) for split in SPLITS}
    counts["classes"] = {name: int((train.target == target).sum()) for target, name in enumerate(task.classes)}
    if task.name == "melanoma":
        counts["melanomas"] = int(train.target.sum())
    counts["folds"] = {str(fold): len(part) for fold, part in train.groupby("fold")}
    manifest = {"format": FORMAT, "tfmel": __version__, **task.to_stored(), "preparation": preprocessing}
    manifest |= {"counts": counts, **study, "fixed_columns_checksum": fixed_columns_checksum}
    files = {name: checksums[name].result() for name in shards}
    files |= {name: compute_checksum(directory / name) for name in (INDEX, LOOKUP)}
    write_json(directory / MANIFEST, manifest | {"shards": shards, "files": files})


def describe_index(index: pd.DataFrame, task: Task) -> str:
    """Return a one-line summary of the image, class and fold counts in `index`."""
    train, locked, test = (index.loc[index.split == split, ["target", "fold"]] for split in SPLITS)
    test_count = format_count(len(test), "test image")
    if train.empty and locked.empty:
        return f"No labels were found (--labels and --target-column name them). Packed {test_count}"
    folds = format_count(train.fold.nunique(), "fold")
    parts = [f"{len(train):,} training images ({task.describe_counts(train.target.to_numpy(int))}; {folds})"]
    if len(locked):
        parts.append(
            f"{format_count(len(locked), f'{LOCKED} image')} ({task.describe_counts(locked.target.to_numpy(int))})"
        )
    return f"Packed {', '.join(parts)} and {test_count}"
