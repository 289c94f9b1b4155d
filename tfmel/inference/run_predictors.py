"""Opening a run of `train`, `tabular` or `blend`, or an export, for scoring."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from tfmel.artifacts.fold import VALIDATION_STEM, FoldManifest
from tfmel.artifacts.results import (
    REFERENCE_FILE,
    TREES_FILE,
    RunResults,
    open_results,
    read_run_kind,
)
from tfmel.artifacts.run import CONFIG_FILE, RunDirectory
from tfmel.config.registries import AUGMENTATIONS, BACKBONES
from tfmel.config.task import Task
from tfmel.ensembling.blend import Blend
from tfmel.ensembling.run_rules import fit_run_rules, list_member_paths
from tfmel.imaging.preprocessing import Preprocessing
from tfmel.inference.engines import DeviceSelector, EngineOptions, PipelineEngine, create_engine
from tfmel.inference.export_format import EXPORT_FILE, read_export
from tfmel.inference.inputs import PredictionInputs
from tfmel.inference.metadata_rows import check_metadata_table
from tfmel.inference.model import Model
from tfmel.inference.ood import FeatureStatistics
from tfmel.inference.scorers import BlendScorer, Engine, NetworkScorer, Scorer, TreeScorer
from tfmel.inference.scores import RunScores
from tfmel.inference.views import ViewSampler
from tfmel.metrics.decisions import DecisionRules
from tfmel.splits.provenance import TrainingProvenance
from tfmel.utils.arrays import read_arrays
from tfmel.utils.errors import UserError, format_list
from tfmel.utils.logs import logger

if TYPE_CHECKING:
    from tfmel.inference.explainer import Explainer
    from tfmel.inference.fold_ensemble import FoldEnsemble


class RunPredictor(ABC):
    """The scorer of the directory `path`, with what else that stores about it."""

    path: Path

    @property
    @abstractmethod
    def scorer(self) -> Scorer: ...

    @abstractmethod
    def get_provenance(self) -> TrainingProvenance:
        """Return the images that the models were trained or validated on."""

    def list_unhashed_names(self) -> list[str]:
        """Return the validation images that `get_provenance` lacks, because older folds stored only their names."""
        return []

    @abstractmethod
    def read_decision_rules(self) -> DecisionRules | None:
        """Return the calibration and the thresholds, or None if there are no out-of-fold scores."""

    @property
    def manifests_by_network(self) -> dict[NetworkScorer, FoldManifest]:
        """The first manifest of each network that has its training config."""
        return {}

    @property
    def task(self) -> Task:
        return self.scorer.task

    @property
    def preprocessings(self) -> list[Preprocessing]:
        return self.scorer.preprocessings

    @property
    def uses_metadata(self) -> bool:
        return bool(self.scorer.encoders)

    def check_engines(self, options: EngineOptions) -> None:
        """Raise `UserError` if the devices of `options` do not exist, or a network's plugin is missing."""
        for network in self.manifests_by_network:
            options.device_selector()
            _ = BACKBONES[network.model], AUGMENTATIONS[network.views.policy or "none"]

    def create_engine(self, network: NetworkScorer, options: EngineOptions) -> Engine:
        return create_engine(network, self.manifests_by_network[network], options)

    def create_explainer(self, options: EngineOptions) -> "Explainer":
        """Load the networks for Grad-CAM. `manifests_by_network` must not be empty."""
        strategy = options.device_selector().strategy
        from tfmel.inference.explainer import Explainer

        return Explainer(self.scorer, self.manifests_by_network, strategy)

    def score_inputs(self, prediction_inputs: PredictionInputs, options: EngineOptions) -> RunScores:
        """Score `prediction_inputs`, holding one network's engine at a time."""
        check_metadata_table(prediction_inputs.table, self.scorer.encoders)
        return self.scorer.score(prediction_inputs, lambda network: self.create_engine(network, options))

    def predict(self, prediction_inputs: PredictionInputs, device_selector: DeviceSelector) -> RunScores:
        """Score `prediction_inputs` in Keras, on the devices of `device_selector`."""
        return self.score_inputs(prediction_inputs, EngineOptions(device_selector))

    def describe_missing_statistics(self) -> str | None:
        """Return how to add the feature statistics, if the model has networks and none of them has statistics."""
        if not self.scorer.networks or self.scorer.detects_ood:
            return None
        then = {NetworkRunPredictor: "", ExportPredictor: ", and export it again"}.get(
            type(self), ", and combine again"
        )
        return (
            "This model has no feature statistics, so it cannot detect out-of-distribution images. To add them, run "
            f"the `tfmel train` command of its run again, which does not repeat the training{then}."
        )


@dataclass(frozen=True)
class NetworkRunPredictor(RunPredictor):
    """Averages the networks of the folds in `manifests`."""

    path: Path
    manifests: list[FoldManifest]

    @classmethod
    def open(cls, path: Path, folds: Sequence[int] = ()) -> "NetworkRunPredictor":
        """Open the finished folds of the run at `path`, or else the started ones. `folds` selects among them."""
        run = RunDirectory(path)
        compatible = run.read_compatible_manifests()
        if not (manifests := [manifest for manifest in compatible if manifest.result]):
            manifests = [manifest for manifest in compatible if run.get_fold(manifest.fold).read_progress().epoch]
            if not manifests:
                raise UserError(f"{path} holds no trained fold. Name the --out directory of `tfmel train`")
            logger.warning(f"No fold of {path} has finished, so the best weights so far are used")
        available = [manifest.fold for manifest in manifests]
        if unknown := [fold for fold in folds if fold not in available]:
            raise UserError(f"{path} has no finished fold {unknown[0]}. It has {format_list(available, 20)}")
        return cls(path, [manifest for manifest in manifests if manifest.fold in (folds or available)])

    @property
    def run(self) -> RunDirectory:
        return RunDirectory(self.path)

    @cached_property
    def scorer(self) -> NetworkScorer:
        first, config = self.manifests[0], self.manifests[0].config
        statistics = self.run.read_feature_statistics()
        is_random = config.views > 1 and config.tta_views == "random"
        return NetworkScorer(
            self.path,
            first.task,
            config.model,
            Preprocessing(first.data["size"], first.data["remove_hair"]),
            first.config_values["size"],
            ViewSampler(config.views, config.augment if is_random else None, config.seed),
            {manifest.fold: manifest.odds_ratio for manifest in self.manifests},
            first.schema.metadata_encoder if config.uses_metadata else None,
            None if statistics is None else FeatureStatistics.from_arrays(statistics),
        )

    @property
    def manifests_by_network(self) -> dict[NetworkScorer, FoldManifest]:
        return {self.scorer: self.manifests[0]}

    def read_decision_rules(self) -> DecisionRules | None:
        return fit_run_rules(open_results(self.path), self.scorer.folds)

    def get_provenance(self) -> TrainingProvenance:
        # Validation images choose the epoch, the calibration and the thresholds, so they are not a test set either.
        directories = [self.run.get_fold(manifest.fold) for manifest in self.manifests]
        parts = [directory.read_provenance() for directory in directories]
        parts += [fold.read_provenance(VALIDATION_STEM) for fold in directories if fold.has_validation_provenance()]
        return TrainingProvenance.concatenate(parts)

    def list_unhashed_names(self) -> list[str]:
        directories = [
            self.run.get_fold(manifest.fold)
            for manifest in self.manifests
            if manifest.result and manifest.images["validation"]
        ]
        return [
            name
            for directory in directories
            if not directory.has_validation_provenance()
            for name in directory.read_predictions("oof.csv").image_name
        ]

    def load(self, prediction_inputs: PredictionInputs, device_selector: DeviceSelector) -> "FoldEnsemble":
        """Build the folds' ensemble over `prediction_inputs`, on the devices of `device_selector`."""
        network = self.scorer
        check_metadata_table(prediction_inputs.table, network.encoders)
        return PipelineEngine(network, self.manifests[0], device_selector().strategy).create_ensemble(
            prediction_inputs.images[network.preprocessing], network.encode_metadata(prediction_inputs.table)
        )


@dataclass(frozen=True)
class CompositePredictor(RunPredictor):
    """A blend of the runs `members`, or a tabular run, which stacks any that it has."""

    path: Path
    results: RunResults
    members: list[RunPredictor]

    @classmethod
    def open(cls, path: Path) -> "CompositePredictor":
        results = open_results(path)
        if not results.summary.get("predicts", results.kind == "tabular"):
            raise UserError(
                f"{path} holds scores and no models, so it cannot score new images. Name a run, or a blend of runs"
            )
        return cls(path, results, list(map(open_run_predictor, list_member_paths(results))))

    @cached_property
    def scorer(self) -> Scorer:
        summary, scorers = self.results.summary, [member.scorer for member in self.members]
        if self.results.kind == "blend":
            weights = np.array([member["weight"] for member in summary["members"]])
            blend = Blend(summary["method"], weights, read_arrays(self.path / REFERENCE_FILE)[0]["scores"])
            return BlendScorer(self.results.task, blend, scorers)
        paths = {fold: self.path / f"fold{fold}" / TREES_FILE for fold in summary["folds_held"]}
        if missing := [path for path in paths.values() if not path.exists()]:
            raise UserError(f"{missing[0]} is missing. Copy the whole run")
        return TreeScorer(self.results.task, {fold: path.read_bytes() for fold, path in paths.items()}, scorers)

    @property
    def manifests_by_network(self) -> dict[NetworkScorer, FoldManifest]:
        return {network: first for member in self.members for network, first in member.manifests_by_network.items()}

    def read_decision_rules(self) -> DecisionRules | None:
        return fit_run_rules(self.results)

    def get_provenance(self) -> TrainingProvenance:
        own = [TrainingProvenance.read(self.path)] if self.results.kind == "tabular" else []
        return TrainingProvenance.concatenate([*own, *(member.get_provenance() for member in self.members)])

    def list_unhashed_names(self) -> list[str]:
        return [name for member in self.members for name in member.list_unhashed_names()]


@dataclass(frozen=True)
class ExportPredictor(RunPredictor):
    """An export's data files, scored by this installation's code and never by the export's own."""

    path: Path
    model: Model

    @property
    def scorer(self) -> Scorer:
        return self.model.scorer

    def create_engine(self, network: NetworkScorer, options: EngineOptions) -> Engine:
        return self.model.get_engine(network)

    def read_decision_rules(self) -> DecisionRules | None:
        return self.model.rules

    def get_provenance(self) -> TrainingProvenance:
        raise UserError(f"{self.path} is an export, which does not record its training images. Name the run instead")


def open_run_predictor(path: Path, folds: Sequence[int] = ()) -> RunPredictor:
    """Return the predictor of the run or export at `path`. `folds` selects among those of a run of `train`."""
    is_export = (path / EXPORT_FILE).exists() and not (path / CONFIG_FILE).exists()
    if not is_export and read_run_kind(path) == "images":
        if (path / "model_card.md").exists() and not RunDirectory(path).read_manifests():
            raise UserError(f"{path} has no {EXPORT_FILE}: it is incomplete, or from before tfmel 0.4. Export again")
        return NetworkRunPredictor.open(path, folds)
    if folds:
        raise UserError(f"--fold selects among the folds of a run of `tfmel train`, which {path} is not. Leave it out")
    return (
        ExportPredictor(path, read_export(path, allow_savedmodel=False)) if is_export else CompositePredictor.open(path)
    )
