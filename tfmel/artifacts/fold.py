"""A fold's directory. It is self-contained, so it can be trained on any machine and copied into a run."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from pydantic import ValidationError
from pydantic_core import from_json

from tfmel.artifacts import tensorboard_log
from tfmel.artifacts.checkpoint import Checkpoint, TrainingProgress, read_checkpoint, write_checkpoint
from tfmel.artifacts.checksums import CHECKSUMS_KEY, compute_checksums, matches_checksum
from tfmel.artifacts.manifest_schema import MANIFEST_VALIDATOR
from tfmel.artifacts.probe import PROBE_FILE, FoldProbe
from tfmel.artifacts.top_losses import TOP_LOSSES_FILE, TopLosses
from tfmel.config.migration import migrate_stored_values
from tfmel.config.schema import TrainConfig
from tfmel.config.task import Task
from tfmel.datasets.schema import DataSchema
from tfmel.splits.provenance import TrainingProvenance
from tfmel.utils.arrays import Arrays, read_arrays, write_arrays
from tfmel.utils.errors import UserError
from tfmel.utils.files import handle_write_errors, read_csv, write_csv, write_json
from tfmel.utils.version import __version__

FORMAT = 2
# Fields of `FoldManifest` that have another name in its file.
STORED_KEYS = {"config_values": "recipe"}
FIELD_NAMES = {key: name for name, key in STORED_KEYS.items()}
FOLD_MANIFEST_FILE = "fold.json"
STATE_FILE = "state.safetensors"
WEIGHTS_FILE = "weights.safetensors"
SCORES_FILE = "scores.safetensors"
HISTORY_FILE = "history.csv"
VALIDATED_FILE = "validated.csv"
VALIDATION_STEM = "validation"  # of the provenance of the validation images
PROVENANCE_FILES = ("trained.csv", "trained.safetensors", f"{VALIDATION_STEM}.csv", f"{VALIDATION_STEM}.safetensors")
# The files that never change once the fold has a result. Checkpoints carry their own checksum.
CHECKSUMMED_FILES = (WEIGHTS_FILE, "oof.csv", "submission.csv", VALIDATED_FILE, *PROVENANCE_FILES)
FOLD_FILES = (*CHECKSUMMED_FILES, STATE_FILE, SCORES_FILE, HISTORY_FILE, TOP_LOSSES_FILE, PROBE_FILE)


@dataclass(frozen=True)
class FoldManifest:
    """The contents of `fold.json`: a fold's config, data and environment, and its `result` once it is scored."""

    fold: int
    config_values: dict[str, Any]
    data: dict[str, Any]
    weights_sha256: str | None = None
    odds_ratio: float | list[float] = 1.0  # for `adjust_prevalence`
    images: dict[str, int] = field(default_factory=dict)
    left_out: dict[str, int] = field(default_factory=dict)  # image counts excluded by the leakage filter
    hardware: str = ""
    versions: dict[str, str] = field(default_factory=dict)
    result: dict[str, Any] | None = None
    format: int = FORMAT
    tfmel: str = __version__

    @property
    def config(self) -> TrainConfig:
        return TrainConfig(**migrate_stored_values(self.config_values))

    @property
    def task(self) -> Task:
        return Task.from_stored(self.data)

    @property
    def schema(self) -> DataSchema:
        return DataSchema.from_stored(self.data)

    def is_finished(self, epochs: int) -> bool:
        """Return whether the fold has a result after `epochs` epochs or an early stop."""
        return self.result is not None and (self.result["stopped_early"] or self.result["epochs"] >= epochs)


@dataclass(frozen=True)
class FoldDirectory:
    """Reads and writes the files of one fold."""

    path: Path

    def create_damage_error(self, name: str, cause: str) -> UserError:
        """Return the error for the file `name`, which is damaged as `cause` describes."""
        return UserError(
            f"{self.path / name} is damaged ({cause}). Restore it, or delete {self.path} to train that fold again"
        )

    def read_manifest(self) -> FoldManifest | None:
        """Return the manifest, or None if the fold has not started. Raises `UserError` if it is damaged."""
        if not (self.path / FOLD_MANIFEST_FILE).exists():
            return None
        try:
            stored = from_json((self.path / FOLD_MANIFEST_FILE).read_bytes())
            if isinstance(stored, dict) and stored.get("format", FORMAT) > FORMAT:
                raise UserError(f"{self.path} was trained by a later tfmel ({stored.get('tfmel')}). Upgrade tfmel")
            MANIFEST_VALIDATOR.validate_python(stored, strict=True)
            manifest = FoldManifest(**{FIELD_NAMES.get(key, key): value for key, value in stored.items()})
            TrainConfig(**manifest.config_values)
        except ValidationError as error:
            first_error = error.errors()[0]
            key = ".".join(map(str, first_error["loc"])) or "top level"
            raise self.create_damage_error(FOLD_MANIFEST_FILE, f"{key}: {first_error['msg']}") from error
        except (ValueError, TypeError) as error:
            raise self.create_damage_error(FOLD_MANIFEST_FILE, str(error)) from error
        if self.path.name != f"fold{manifest.fold}":
            raise UserError(f"{self.path} holds fold {manifest.fold}. Rename it to fold{manifest.fold}")
        return manifest

    def read_checksums(self) -> dict[str, str]:
        """Return the checksums of the result files: none if the fold has no result, or predates checksums."""
        manifest = self.read_manifest()
        return manifest.result.get(CHECKSUMS_KEY, {}) if manifest and manifest.result else {}

    def verify_files(self, names: Iterable[str] | None = None) -> None:
        """Raise `UserError` if one of the files `names` differs from its checksum. None selects all that exist."""
        checksums = self.read_checksums()
        if names is None:
            names = [name for name in checksums if (self.path / name).exists()]
        for name in names:
            # The second read tolerates another process that is replacing the result.
            if (
                name in checksums
                and not matches_checksum(self.path / name, checksums[name])
                and self.read_checksums() == checksums
            ):
                raise self.create_damage_error(name, "it is missing, or differs from its checksum")

    def read_predictions(self, name: str) -> pd.DataFrame:
        """Return the verified `oof.csv` or `submission.csv`, as `name` selects, with classes as the file has them."""
        self.verify_files([name])
        manifest, path = self.read_manifest(), self.path / name
        if manifest is None or not path.exists():
            raise UserError(f"{path} is missing. Copy the whole directory of that fold")
        text_columns = manifest.task.list_text_columns("pred" if name == "oof.csv" else "target")
        # Folds without checksums still reveal truncation.
        expected_count = manifest.images["validation"] if name == "oof.csv" else manifest.data["test"]
        if not path.read_bytes().endswith(b"\n") or len(predictions := read_csv(path, text_columns)) != expected_count:
            raise self.create_damage_error(name, f"expected {expected_count:,} complete rows")
        return predictions

    def has_validation_provenance(self) -> bool:
        """Return whether the fold recorded its validation images' hashes, which folds before tfmel 0.3 did not."""
        name = f"{VALIDATION_STEM}.csv"
        return name in self.read_checksums() or (self.path / name).exists()

    def read_provenance(self, stem: str = "trained") -> TrainingProvenance:
        """Return the verified provenance of the training images, or of those that `stem` names."""
        self.verify_files([f"{stem}.csv", f"{stem}.safetensors"])
        return TrainingProvenance.read(self.path, stem)

    def write_manifest(self, manifest: FoldManifest) -> None:
        """Write `manifest` to `fold.json`."""
        write_json(
            self.path / FOLD_MANIFEST_FILE,
            {STORED_KEYS.get(name, name): value for name, value in asdict(manifest).items()},
        )

    def has_checkpoint(self) -> bool:
        """Return whether any weights have been saved."""
        return (self.path / STATE_FILE).exists() or (self.path / WEIGHTS_FILE).exists()

    def read_progress(self) -> TrainingProgress:
        """Return the checkpoint's counters, or initial ones if there is no checkpoint."""
        return (
            read_checkpoint(self.path / STATE_FILE, progress_only=True).progress
            if (self.path / STATE_FILE).exists()
            else TrainingProgress()
        )

    def read_checkpoint(self) -> Checkpoint | None:
        """Return the checkpoint, or None if nothing has been saved."""
        return read_checkpoint(self.path / STATE_FILE) if self.has_checkpoint() else None

    def save_checkpoint(self, checkpoint: Checkpoint) -> None:
        """Write `checkpoint` and its history."""
        write_checkpoint(self.path / STATE_FILE, checkpoint)
        self.write_history(checkpoint.progress)

    def write_history(self, progress: TrainingProgress) -> None:
        """Write the history in `progress` as CSV and as TensorBoard events."""
        if progress.history:
            write_csv(self.path / HISTORY_FILE, pd.DataFrame(progress.history))
            tensorboard_log.write_missing_events(self.path / "tensorboard", progress.history)

    def read_best_weights(self) -> Arrays:
        """Return the final weights, or the checkpoint's best weights if the fold has no result."""
        if (manifest := self.read_manifest()) and manifest.result:
            self.verify_files([WEIGHTS_FILE])
            return read_arrays(self.path / WEIGHTS_FILE)[0]
        return read_checkpoint(self.path / STATE_FILE).best

    def discard_files(self) -> None:
        """Delete what a fold writes before its first checkpoint. The manifest goes last, since it marks the others."""
        for name in (*PROVENANCE_FILES, FOLD_MANIFEST_FILE):
            (self.path / name).unlink(missing_ok=True)

    def read_partial_scores(self, epochs: list[int], shape: tuple[int, ...]) -> tuple[np.ndarray, float]:
        """Return the scores of `shape` saved for `epochs`, NaN where not yet computed, and the seconds spent."""
        scores = np.full(shape, np.nan)
        if (self.path / SCORES_FILE).exists():
            arrays, metadata = read_arrays(self.path / SCORES_FILE)
            if metadata.get("epochs") == epochs:
                scores[: len(arrays["scores"])] = arrays["scores"]  # format 1 has no probe images at the end
                return scores, metadata["seconds"]
        return scores, 0.0

    def save_scores(self, epochs: list[int], scores: np.ndarray, seconds: float) -> None:
        """Save the partial `scores` of the weights of `epochs`, and the `seconds` spent on them."""
        write_arrays(self.path / SCORES_FILE, {"scores": scores}, {"epochs": epochs, "seconds": seconds})

    def finish(
        self,
        manifest: FoldManifest,
        checkpoint: Checkpoint,
        oof: pd.DataFrame,
        attributes: pd.DataFrame,
        submission: pd.DataFrame,
        top_losses: TopLosses | None,
        probe: FoldProbe,
    ) -> None:
        """Write the fold's result files.

        Args:
            manifest: The manifest, with its `result`.
            checkpoint: The final checkpoint.
            oof: The validation predictions.
            attributes: The group and metadata of each row of `oof`.
            submission: The test predictions, possibly empty.
            top_losses: None if the fold has no validation images.
            probe: Its scores of some training images, for the thresholds.
        """
        # The manifest has no result while old and new result files may coexist.
        self.write_manifest(replace(manifest, result=None))
        self.write_history(checkpoint.progress)
        write_arrays(self.path / WEIGHTS_FILE, checkpoint.best, {"model": manifest.config_values["model"]})
        if top_losses is not None:
            write_csv(self.path / "oof.csv", oof, verbatim_names=True)
            write_csv(self.path / VALIDATED_FILE, attributes)
            top_losses.write(self.path)
            probe.write(self.path)
        if len(submission):
            write_csv(self.path / "submission.csv", submission, verbatim_names=True)
        checksums = compute_checksums(self.path, CHECKSUMMED_FILES)
        self.write_manifest(replace(manifest, result={**(manifest.result or {}), CHECKSUMS_KEY: checksums}))
        self.discard_scores()

    def discard_scores(self) -> None:
        """Delete the partial scores."""
        with handle_write_errors(self.path / SCORES_FILE):
            (self.path / SCORES_FILE).unlink(missing_ok=True)
