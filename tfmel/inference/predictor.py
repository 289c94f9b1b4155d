"""The backend-independent part of scoring with a network."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from keras import ops

from tfmel.config.schema import TrainConfig
from tfmel.config.task import POSITIVE
from tfmel.datasets.schema import DEFAULT_SCHEMA, DataSchema
from tfmel.distribute.devices import DeviceStrategy
from tfmel.distribute.monitor import Monitor
from tfmel.inference.gradcam import align_heatmaps, compute_heatmaps
from tfmel.metrics.probabilities import compute_probabilities
from tfmel.models.factory import create_model
from tfmel.models.kernels import Tensor
from tfmel.pipeline.input_pipeline import Batches
from tfmel.utils.errors import InfeasibleConfigError

# Scoring keeps no activations for a gradient, so this many training batches fit in the same device memory.
SCORING_BATCH_FACTOR = 4
MAX_SCORING_PIXELS = 2**24  # per device; larger batches are no faster
MAX_CPU_BATCH_SIZE = 32


class Outputs(NamedTuple):
    """Each example's slot travels with it, so no reordering can swap two scores."""

    logits: Tensor
    heatmaps: Tensor  # zero unless the batch's `explain` column is set
    embeddings: Tensor
    slots: Tensor


class Predictor(ABC):
    """A network with one compiled scoring step, which serves any fold's weights."""

    max_views_per_pass = 100_000  # a pass holds its plan and outputs in memory

    def __init__(self, config: TrainConfig, strategy: DeviceStrategy, schema: DataSchema) -> None:
        self.strategy, self.precision = strategy, strategy.resolve_precision(config.predict_precision)
        self.model, self.task = create_model(config, strategy, schema), schema.task

    @abstractmethod
    def load_weights(self, weights: Mapping[str, np.ndarray]) -> None:
        """Score with `weights` from now on."""

    @abstractmethod
    def run_batches(self, batches: Batches, monitor: Monitor, field: str) -> tuple[np.ndarray, np.ndarray]:
        """Run the step on `batches` until they end or `monitor` stops. Return `field` of `Outputs`, and the slots."""

    def collect_field(self, batches: Batches, field: str) -> np.ndarray:
        """Return `field` of `Outputs` for each slot of `batches`, in order."""
        values, slots = self.run_batches(batches, Monitor(self.strategy.hosts), field)
        return values[slots >= 0][np.argsort(slots[slots >= 0])]

    def precompile(self, input_shapes: Any) -> None:  # noqa: B027 - TensorFlow compiles on first use
        """Start compiling for the shapes that `InputPipeline.precompile` returned."""

    def compute_outputs(self, inputs: Mapping[str, Tensor]) -> Outputs:
        """The scoring step. Grad-CAM is a branch of it, since a second program would compile the backbone again."""
        maps, metadata = (
            self.model.compute_feature_maps(inputs["pixels"], False, self.precision),
            inputs.get("metadata"),
        )
        heatmaps = ops.cond(
            ops.any(inputs["explain"]),
            lambda: compute_heatmaps(self.model, maps, metadata, None if self.task.is_multiclass else POSITIVE),
            lambda: ops.zeros(ops.shape(maps)[:-1], "float32"),
        )
        return Outputs(
            self.model.compute_logits(maps, metadata), heatmaps, self.model.pool_features(maps), inputs["slots"]
        )

    def score(
        self,
        batches: Batches,
        image_count: int,
        view_count: int = 1,
        should_stop: Callable[[], bool] | None = None,
        on_steps: Callable[[int], object] | None = None,
    ) -> np.ndarray:
        """Return each image's mean score over its views, or NaN if stopped before them."""
        monitor = Monitor(self.strategy.hosts, should_stop, on_steps)
        logits, slots = self.run_batches(batches, monitor, "logits")
        if not np.isfinite(logits).all():
            float16_hint = "--device cpu, or train with predict_precision=float32"  # `predict` takes no --set
            hint = float16_hint if self.precision == "float16" else "a new run with a lower lr"
            raise InfeasibleConfigError(f"The predictions are not finite in {self.precision}. Use {hint}")
        scores = np.full((image_count * view_count, *self.task.score_shape), np.nan)
        scores[slots[slots >= 0]] = compute_probabilities(logits[slots >= 0], self.task)
        if np.isnan(scores).any() and not monitor.stopped:
            raise RuntimeError(f"The batches left {len(scores) - (slots >= 0).sum()} of {len(scores)} views unscored")
        return scores.reshape(image_count, view_count, *self.task.score_shape).mean(axis=1)

    def explain(self, batches: Batches, size: int) -> np.ndarray:
        """Return the Grad-CAM map of each slot in order, from batches planned with `explain=True`."""
        return align_heatmaps(self.collect_field(batches, "heatmaps"), self.model.networks[0], size)


def create_predictor(config: TrainConfig, strategy: DeviceStrategy, schema: DataSchema = DEFAULT_SCHEMA) -> Predictor:
    """Return a predictor for `config` on the backend of `strategy`."""
    if strategy.backend == "jax":
        from tfmel.inference.jax_predictor import JaxPredictor

        return JaxPredictor(config, strategy, schema)
    from tfmel.inference.tensorflow_predictor import TensorFlowPredictor

    return TensorFlowPredictor(config, strategy, schema)


def compute_scoring_batch_size(
    strategy: DeviceStrategy, training_batch_size: int, size: int, example_count: int
) -> int:
    """Return a batch size for scoring `example_count` examples, which divides among the devices.

    On an accelerator it does not depend on `example_count`, so `predict` reuses the program that `train` compiled, and
    rounds as it did.
    """
    if strategy.hardware == "cpu":
        batch_size = min(training_batch_size, MAX_CPU_BATCH_SIZE, example_count)
    else:
        saturating_size = max(training_batch_size, MAX_SCORING_PIXELS // size**2 * strategy.replicas)
        batch_size = min(SCORING_BATCH_FACTOR * training_batch_size, saturating_size)
    return -(-batch_size // strategy.replicas) * strategy.replicas
