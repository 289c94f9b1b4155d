"""A training run: a directory of folds that share one config and one data set."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from tfmel.artifacts.compatibility import list_differences
from tfmel.artifacts.fold import FOLD_FILES, FOLD_MANIFEST_FILE, WEIGHTS_FILE, FoldDirectory, FoldManifest
from tfmel.utils.arrays import Arrays, read_arrays, write_arrays
from tfmel.utils.errors import UserError
from tfmel.utils.files import handle_write_errors, lock_directory, write_bytes
from tfmel.utils.outputs import check_outputs

CONFIG_FILE, SUMMARY_FILE, REPORT_FILE = "config.yaml", "summary.json", "report.html"
RESULT_FILES = ("oof.csv", "submission.csv", "calibration.json")
OUTPUT_FILES = (CONFIG_FILE, SUMMARY_FILE, REPORT_FILE, *RESULT_FILES)
STATISTICS_FILE = "ood.safetensors"
REPORT_MARKERS = (b'<meta name="generator" content="tfmel', b": tfmel report</title>")
REPORT_HEAD_BYTES = 4096


def is_generated_report(path: Path) -> bool:
    """Return whether the file at `path` is an HTML report that tfmel wrote."""
    with path.open("rb") as file:
        head = file.read(REPORT_HEAD_BYTES)
    return any(marker in head for marker in REPORT_MARKERS)


@dataclass(frozen=True)
class RunDirectory:
    """Reads, validates and locks the folds of a run."""

    path: Path

    def get_fold(self, fold: int) -> FoldDirectory:
        """Return the directory of `fold`, which need not exist."""
        return FoldDirectory(self.path / f"fold{fold}")

    def read_manifests(self) -> list[FoldManifest]:
        """Return the manifests of all folds, in order."""
        directories = [
            path.parent
            for path in self.path.glob(f"fold*/{FOLD_MANIFEST_FILE}")
            if re.fullmatch(r"fold\d+", path.parent.name)
        ]
        return sorted(
            filter(None, (FoldDirectory(directory).read_manifest() for directory in directories)),
            key=lambda manifest: manifest.fold,
        )

    def read_started_manifests(self) -> list[FoldManifest]:
        """Return the manifests of folds with a checkpoint. Other folds do not constrain the config."""
        return [manifest for manifest in self.read_manifests() if self.get_fold(manifest.fold).has_checkpoint()]

    def read_compatible_manifests(self) -> list[FoldManifest]:
        """Return `read_started_manifests`. Raises `UserError` if they are from different runs."""
        manifests = self.read_started_manifests()
        for manifest in manifests[1:]:
            if differences := list_differences(manifests[0], manifest):
                raise UserError(
                    f"fold{manifests[0].fold} and fold{manifest.fold} in {self.path} are from different runs: "
                    f"{'; '.join(differences)}. Move one of them out"
                )
        return manifests

    def has_feature_statistics(self) -> bool:
        """Return whether the run can detect out-of-distribution images, which runs of format 1 cannot."""
        return (self.path / STATISTICS_FILE).exists()

    def read_feature_statistics(self) -> Arrays | None:
        """Return the arrays of `FeatureStatistics`, or None if the run has none."""
        if not self.has_feature_statistics():
            return None
        try:
            return read_arrays(self.path / STATISTICS_FILE)[0]
        except UserError as error:
            raise UserError(
                f"{self.path / STATISTICS_FILE} is damaged. Delete it, and run the same `tfmel train` command again"
            ) from error

    def write_feature_statistics(self, arrays: Arrays) -> None:
        """Store `arrays`. Folds that train side by side finish with the same ones."""
        with lock_directory(self.path):
            write_arrays(self.path / STATISTICS_FILE, arrays)

    def is_own_file(self, path: Path) -> bool:
        """Return whether training wrote `path`, an existing file at the top of the run or in one of its folds."""
        if path.parent != self.path:
            return FoldDirectory(path.parent).read_manifest() is not None
        if path.name == REPORT_FILE:
            return bool(self.read_manifests()) and is_generated_report(path)
        if path.name in RESULT_FILES:
            return any(
                (self.get_fold(manifest.fold).path / WEIGHTS_FILE).exists() for manifest in self.read_manifests()
            )
        return bool(self.read_manifests())

    def check_outputs(self, folds: Iterable[int]) -> None:
        """Raise `UserError` if training `folds` would replace a file that this run did not write."""
        fold_paths = [self.get_fold(fold).path / name for fold in folds for name in FOLD_FILES]
        check_outputs(
            [*(self.path / name for name in (*OUTPUT_FILES, STATISTICS_FILE)), *fold_paths], is_own=self.is_own_file
        )

    def check_compatible(self, expected: FoldManifest) -> None:
        """Raise `UserError` unless the folds can resume with the config and data of `expected`."""
        for manifest in self.read_compatible_manifests():
            differences = list_differences(manifest, expected)
            old, new = manifest.config, expected.config
            progress = self.get_fold(manifest.fold).read_progress()
            epoch_count = manifest.result["epochs"] if manifest.result and not progress.epoch else progress.epoch
            if new.epochs < (old.epochs if old.schedule_depends_on_epochs or old.average_from else epoch_count):
                differences.append(
                    f"epochs was {old.epochs}, now {new.epochs}, and fold {manifest.fold} has run {epoch_count}"
                )
            if differences:
                raise UserError(
                    f"{self.path} holds a different run: {'; '.join(differences)}. Give --out a new directory"
                )

    @contextmanager
    def lock_fold(self, manifest: FoldManifest) -> Iterator[None]:
        """Lock the fold of `manifest` for this process, and write the manifest."""
        directory = self.get_fold(manifest.fold)
        with ExitStack() as locks:
            with lock_directory(self.path):
                locks.enter_context(lock_directory(directory.path, self.format_busy_message(manifest.fold)))
                self.check_compatible(manifest)
                for other in self.read_manifests():
                    if other.fold != manifest.fold and list_differences(other, manifest):
                        # It has no checkpoint: either it failed, or another process has just started it.
                        with (
                            lock_directory(self.get_fold(other.fold).path, self.format_busy_message(other.fold)),
                            handle_write_errors(self.path),
                        ):
                            self.get_fold(other.fold).discard_files()
                if not self.read_started_manifests():  # the statistics of deleted folds may be of other records
                    (self.path / STATISTICS_FILE).unlink(missing_ok=True)
                previous = directory.read_manifest()
                directory.write_manifest(replace(manifest, result=previous.result if previous else None))
                write_bytes(self.path / CONFIG_FILE, manifest.config.to_yaml().encode())
            yield

    def format_busy_message(self, fold: int) -> str:
        """Return the error message for a `fold` that another process has locked."""
        return f"Another process is training fold {fold} of {self.path}. Wait for it, or choose another --fold or --out"

    def check_writable(self) -> None:
        """Raise `UserError` if the directory is read-only."""
        if self.path.exists() and not os.access(self.path, os.W_OK):
            raise UserError(f"{self.path} is read-only. Give --out a new directory and add --resume-from {self.path}")

    def import_folds(self, other: "RunDirectory") -> list[int]:
        """Copy each fold that has more progress in `other`, which is only read. Returns the copied folds."""
        imported_folds = []
        for manifest in other.read_started_manifests():
            source, destination = other.get_fold(manifest.fold), self.get_fold(manifest.fold)
            if get_progress_key(source) > get_progress_key(destination):
                source.verify_files()
                self.check_outputs([manifest.fold])
                with lock_directory(destination.path, self.format_busy_message(manifest.fold)):
                    # The result is written last, so an interrupted copy is repeated and never counts as finished.
                    destination.write_manifest(replace(manifest, result=None))
                    destination.discard_scores()
                    for path in sorted(source.path.rglob("[!.]*")):
                        if path.is_file() and path.name != FOLD_MANIFEST_FILE:
                            write_bytes(destination.path / path.relative_to(source.path), path.read_bytes())
                    destination.write_manifest(manifest)
                imported_folds.append(manifest.fold)
        return imported_folds


def get_progress_key(directory: FoldDirectory) -> tuple[int, int, int]:
    """Return a key that orders copies of the fold in `directory` by training progress."""
    manifest, progress = directory.read_manifest(), directory.read_progress()
    result_epochs = manifest.result["epochs"] if manifest and manifest.result else 0
    return max(progress.epoch, result_epochs), progress.step, result_epochs
