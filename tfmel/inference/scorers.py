"""How each kind of run turns inputs into scores. `predict`, `load`, `serve` and exports all score through these.

Exports include this module and its imports, so those need only NumPy and Pillow.
"""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from tfmel.config.categories import SEXES, SITES
from tfmel.config.task import Task
from tfmel.datasets.metadata_encoder import MISSING, MetadataEncoder
from tfmel.ensembling.blend import Blend
from tfmel.ensembling.tree_inputs import TreeInputs
from tfmel.imaging.preprocessing import Preprocessing
from tfmel.inference.ood import FeatureStatistics
from tfmel.inference.scores import RunScores
from tfmel.inference.tree_ensemble import TreeEnsemble
from tfmel.inference.views import ViewSampler
from tfmel.metrics.probabilities import adjust_prevalence
from tfmel.utils.errors import UserError, format_list


class EncodedImages(Protocol):
    """Preprocessed images, in files or in memory."""

    def __len__(self) -> int: ...

    def read(self, row: int, /) -> bytes: ...


class ScoringInputs(Protocol):
    """The metadata columns of the rows to score, and their images under each preprocessing."""

    @property
    def table(self) -> Any: ...

    @property
    def images(self) -> Mapping[Preprocessing, Any]: ...


class Engine(Protocol):
    """Runs the networks of one `NetworkScorer`."""

    def score_folds(self, images: Any, metadata: np.ndarray | None) -> np.ndarray:
        """Return each fold's probabilities of `images`, averaged over its views."""

    def embed(self, images: Any, fold: int) -> np.ndarray:
        """Return the embedding of each of `images` in the network of `fold`, without test-time augmentation."""


EngineFactory = Callable[["NetworkScorer"], Engine]


class Scorer:
    """A model, which may take the scores of `members` as its input."""

    task: Task
    members: Sequence["Scorer"]

    def score(self, inputs: ScoringInputs, get_engine: EngineFactory) -> RunScores:
        raise NotImplementedError

    def get_encoder(self) -> MetadataEncoder | None:
        """Return the encoder of the metadata that this model reads itself, if any."""
        return None

    def walk(self) -> Iterator["Scorer"]:
        """Yield this scorer, then its members at any depth."""
        yield self
        for member in self.members:
            yield from member.walk()

    @cached_property
    def networks(self) -> list["NetworkScorer"]:
        return [scorer for scorer in self.walk() if isinstance(scorer, NetworkScorer)]

    @cached_property
    def encoders(self) -> list[MetadataEncoder]:
        return [encoder for scorer in self.walk() if (encoder := scorer.get_encoder()) is not None]

    @cached_property
    def preprocessings(self) -> list[Preprocessing]:
        return list(dict.fromkeys(network.preprocessing for network in self.networks))

    @property
    def metadata_fields(self) -> dict[str, Sequence[str]]:
        """The metadata that a user gives, each with its categories, or with none if it is a number."""
        fields: dict[str, Sequence[str]] = {}
        for encoder in self.encoders:
            fields |= {"sex": SEXES, "age": (), "site": SITES} if encoder.uses_standard_columns else {}
            fields |= {column.name: column.categories for column in encoder.columns}
        return fields

    @property
    def detects_ood(self) -> bool:
        return any(network.statistics is not None for network in self.networks)

    def compute_network_weights(self) -> dict["NetworkScorer", float]:
        """Return the share of each network in the score."""
        return {
            network: member_weight * weight
            for member, member_weight in zip(self.members, self.get_member_weights(), strict=True)
            for network, weight in member.compute_network_weights().items()
        }

    def get_member_weights(self) -> Sequence[float]:
        return [1 / len(self.members) for _ in self.members]

    def select_embedding(self, fold: int | None = None) -> tuple["NetworkScorer", int]:
        """Return the network and the fold that give embeddings: the first network, and `fold` or else its first."""
        if not self.networks:
            raise UserError("This model has no network, so it gives no embeddings. Name a run of `tfmel train`")
        network = self.networks[0]
        if fold is not None and fold not in network.folds:
            raise UserError(f"{network.directory} has no finished fold {fold}. It has {format_list(network.folds, 20)}")
        return network, network.folds[0] if fold is None else fold


@dataclass(eq=False)
class NetworkScorer(Scorer):
    """Averages the networks of a run's folds over their test-time views."""

    directory: Path  # of the run or the export that holds the weights
    task: Task
    model: str
    preprocessing: Preprocessing
    size: int  # of the network's input
    views: ViewSampler
    odds_ratios: Mapping[int, float | list[float]]  # by fold
    encoder: MetadataEncoder | None
    statistics: FeatureStatistics | None
    members = ()

    @property
    def folds(self) -> list[int]:
        return list(self.odds_ratios)

    def get_encoder(self) -> MetadataEncoder | None:
        return self.encoder

    @property
    def input_shapes(self) -> dict[str, tuple[int, ...]]:
        metadata_shape = {} if self.encoder is None else {"metadata": (len(self.encoder.feature_names),)}
        return {"pixels": (self.size, self.size, 3), **metadata_shape}

    def compute_network_weights(self) -> dict["NetworkScorer", float]:
        return {self: 1.0}

    def build_missing_metadata(self, row_count: int) -> np.ndarray | None:
        """Return a metadata input with no known value. The embedding precedes the metadata head, so it needs none."""
        return (
            None if self.encoder is None else np.full((row_count, *self.input_shapes["metadata"]), MISSING, "float32")
        )

    def encode_metadata(self, table: Any) -> np.ndarray | None:
        return None if self.encoder is None else self.encoder.encode(table)

    def combine_folds(self, probabilities: np.ndarray, images: EncodedImages) -> RunScores:
        """Return the scores of `images`, whose `probabilities` came from `Engine.score_folds`."""
        fold_scores = np.stack(list(map(adjust_prevalence, probabilities, self.odds_ratios.values())))
        jpegs = map(images.read, range(len(images)))
        ood_scores = None if self.statistics is None else self.statistics.score_images(jpegs)
        return RunScores(fold_scores.mean(axis=0), fold_scores, ood_scores)

    def score(self, inputs: ScoringInputs, get_engine: EngineFactory) -> RunScores:
        images, metadata = inputs.images[self.preprocessing], self.encode_metadata(inputs.table)
        return self.combine_folds(get_engine(self).score_folds(images, metadata), images)


@dataclass(eq=False)
class TreeScorer(Scorer):
    """Averages the XGBoost models of a tabular run's folds, which may stack the scores of `members`."""

    task: Task
    models_json: Mapping[int, bytes]  # by fold
    members: Sequence[Scorer]

    @cached_property
    def models(self) -> list[tuple[TreeEnsemble, TreeInputs]]:
        ensembles = map(TreeEnsemble, self.models_json.values())
        return [(trees, TreeInputs.from_stored(json.loads(trees.attributes["tfmel"]))) for trees in ensembles]

    def get_encoder(self) -> MetadataEncoder | None:
        return self.models[0][1].encoder

    def score(self, inputs: ScoringInputs, get_engine: EngineFactory) -> RunScores:
        members = [member.score(inputs, get_engine) for member in self.members]
        member_scores, fold_scores = [member.scores for member in members], []
        for trees, tree_inputs in self.models:
            features = tree_inputs.build_features(inputs.table)
            probabilities = trees.predict(features, tree_inputs.compute_base_margin(member_scores))
            fold_scores.append(tree_inputs.adjust_probabilities(probabilities))
        return RunScores.from_members(np.mean(fold_scores, axis=0), np.stack(fold_scores), members)


@dataclass(eq=False)
class BlendScorer(Scorer):
    """Combines the scores of `members` with `blend`."""

    task: Task
    blend: Blend
    members: Sequence[Scorer]

    def get_member_weights(self) -> Sequence[float]:
        return self.blend.weights.tolist()

    def score(self, inputs: ScoringInputs, get_engine: EngineFactory) -> RunScores:
        members = [member.score(inputs, get_engine) for member in self.members]
        fold_scores = [
            self.blend(np.stack([member.fold_scores[index % len(member.fold_scores)] for member in members], axis=1))
            for index in range(max(len(member.fold_scores) for member in members))
        ]
        scores = self.blend(np.stack([member.scores for member in members], axis=1))
        return RunScores.from_members(scores, np.stack(fold_scores), members)
