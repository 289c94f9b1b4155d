"""Opening packed records for training or scoring."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from safetensors.numpy import load_file

from tfmel.config.task import MELANOMA_TASK, Task
from tfmel.imaging.perceptual_hash import deserialize_hashes
from tfmel.records.index_file import read_index
from tfmel.records.layout import FORMAT, INDEX, LOOKUP, MANIFEST, STAGING, is_records_directory, publish_staged
from tfmel.records.locations import ImageLocations
from tfmel.records.migration import migrate_manifest
from tfmel.utils.errors import UserError
from tfmel.utils.files import compute_checksum, compute_digest, lock_directory, read_json
from tfmel.utils.system import count_cores

# The entries of a manifest, beside the task, that describe the study. A run stores a copy.
STUDY_KEYS = ("labelling", "fold_names", "test_selection", "flow")


@dataclass(frozen=True)
class RecordSet:
    """Verified records. `index`, `images` and `perceptual_hashes` have one row for each image."""

    directory: Path
    index: pd.DataFrame
    images: ImageLocations
    perceptual_hashes: np.ndarray
    size: int
    digest: str  # of the images, labels and folds
    remove_hair: str | None = None
    task: Task = MELANOMA_TASK
    study: dict[str, Any] = field(default_factory=dict)  # by STUDY_KEYS

    @property
    def fold_names(self) -> dict[int, str]:
        """The name of each fold, such as its clinic. Empty if the folds are only numbered."""
        return {int(fold): name for fold, name in self.study.get("fold_names", {}).items()}

    @property
    def flow(self) -> dict[str, Any] | None:
        """The result of `summarize_flow`, which format 1 lacks."""
        return self.study.get("flow")

    def describe_study(self) -> dict[str, Any]:
        """Return the task and `study`, for the `data` entry of a run."""
        return self.task.to_stored() | self.study


def read_manifest(directory: Path) -> dict[str, Any]:
    """Return the manifest of the records in `directory`, in the current format."""
    if (directory / STAGING / MANIFEST).exists():
        with lock_directory(directory):
            publish_staged(directory)
    if not (directory / MANIFEST).exists():
        raise UserError(f"The pack into {directory} did not finish: it has no {MANIFEST}. Run `tfmel pack` again")
    manifest = read_json(directory / MANIFEST)
    if manifest["format"] > FORMAT:
        raise UserError(f"{directory} was packed by a later tfmel ({manifest['tfmel']}). Upgrade tfmel")
    return migrate_manifest(manifest)


def find_packed_manifest(directory: Path) -> dict[str, Any] | None:
    """Return the manifest in `directory`, or None unless `pack` wrote one there."""
    return read_manifest(directory) if (directory / MANIFEST).is_file() and is_records_directory(directory) else None


def find_packed_task(directory: Path) -> Task | None:
    """Return the task of the records in `directory`, or None unless `pack` wrote them. Melanoma if none is stored."""
    return Task.from_stored(find_packed_manifest(directory) or {}) if is_records_directory(directory) else None


def _verify_files(directory: Path, checksums: dict[str, str]) -> None:
    def is_intact(name: str) -> bool:
        return (directory / name).is_file() and compute_checksum(directory / name) == checksums[name]

    with ThreadPoolExecutor(max(4, count_cores())) as pool:
        results = pool.map(is_intact, checksums)
    if damaged_names := [name for name, is_valid in zip(checksums, results, strict=True) if not is_valid]:
        raise UserError(
            f"Missing, damaged or changed in {directory}: {', '.join(damaged_names)}. Copy or pack the records again"
        )


def read_records_index(directory: Path, verify_all: bool = False) -> tuple[pd.DataFrame, dict[str, Any], str]:
    """Return the verified index, the manifest and the digest of the records in `directory`.

    The other files are read and verified only with `verify_all`.
    """
    manifest = read_manifest(directory)
    _verify_files(directory, manifest["files"] if verify_all else {INDEX: manifest["files"][INDEX]})
    # A user's columns are left out, so that adding one does not keep a run from resuming.
    checksums = [*(manifest["files"][name] for name in manifest["shards"]), manifest["fixed_columns_checksum"]]
    return read_index(directory / INDEX, Task.from_stored(manifest)), manifest, compute_digest(checksums)


def open_packed_records(directory: Path) -> RecordSet:
    """Verify and open the records in `directory`. Raises `UserError` if they are incomplete or damaged."""
    index, manifest, digest = read_records_index(directory, verify_all=True)
    lookup = load_file(directory / LOOKUP)
    images = ImageLocations.from_spans([(directory / name).resolve() for name in manifest["shards"]], lookup["spans"])
    size, remove_hair = (manifest["preparation"][key] for key in ("size", "remove_hair"))
    task, study = Task.from_stored(manifest), {key: manifest[key] for key in STUDY_KEYS}
    return RecordSet(directory, index, images, deserialize_hashes(lookup), size, digest, remove_hair, task, study)
