"""Using another run's weights or pseudo-labels without leaking validation images."""

import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from tfmel.artifacts.compatibility import DESCRIPTIVE_DATA_KEYS, get_identity_settings
from tfmel.artifacts.fold import FoldDirectory, FoldManifest
from tfmel.artifacts.run import RunDirectory
from tfmel.config.task import Task
from tfmel.splits.provenance import TrainingProvenance
from tfmel.utils.errors import UserError, format_count, format_list
from tfmel.utils.files import compute_digest


@dataclass(frozen=True)
class Teacher:
    """The finished folds of the run at `path`."""

    path: Path
    setting: str  # the setting that names it: `weights` or `pseudo_labels`

    @cached_property
    def manifests(self) -> list[FoldManifest]:
        if manifests := [
            manifest for manifest in RunDirectory(self.path).read_compatible_manifests() if manifest.result
        ]:
            return manifests
        raise UserError(f"{self.setting}={self.path} holds no finished fold. Name the --out directory of `tfmel train`")

    def compute_identity(self) -> str:
        """Return a digest that depends on neither the run's path nor the number of its finished folds."""
        manifest = self.manifests[0]
        settings = {key: value for key, value in get_identity_settings(manifest).items() if key != "weights"}
        epochs = max(manifest.config.epochs for manifest in self.manifests)
        data = {key: value for key, value in manifest.data.items() if key not in DESCRIPTIVE_DATA_KEYS}
        return compute_digest([json.dumps([settings, epochs, data, manifest.weights_sha256], sort_keys=True)])

    def find_leak_free_fold(self, fold: int, validation: TrainingProvenance) -> FoldDirectory:
        """Return a fold, `fold` if possible, that was trained on no image linked to `validation`."""
        min_linked_count = len(validation.table)
        for manifest in sorted(self.manifests, key=lambda manifest: manifest.fold != fold):
            directory = RunDirectory(self.path).get_fold(manifest.fold)
            linked_count = sum(directory.read_provenance().filter_unlinked(validation)[1].values())
            if not linked_count:
                return directory
            min_linked_count = min(min_linked_count, linked_count)
        raise UserError(
            f"{self.setting}={self.path} would leak: each of its finished folds was trained on at least "
            f"{format_count(min_linked_count, 'image')} of fold {fold}'s validation or locked test set. "
            "Train it on the same folds"
        )

    def read_test_scores(self, directory: FoldDirectory, names: list[str], task: Task) -> np.ndarray:
        """Return one fold's scores of `names`. The run's submission averages folds that saw the validation labels."""
        if (own_task := self.manifests[0].task).classes != task.classes:
            raise UserError(f"{self.setting}={self.path} has the task {own_task.describe()}, not {task.describe()}")
        scores = directory.read_predictions("submission.csv").set_index("image_name")
        if missing := [name for name in names if name not in scores.index]:
            raise UserError(
                f"{self.setting}={self.path} has not scored {format_list(missing)}. Train it on the same test set"
            )
        return task.read_scores(scores.loc[names], "target")
