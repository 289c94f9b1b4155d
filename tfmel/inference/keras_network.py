"""A Keras network as compiled functions of its weights, which threads and folds can share."""

import threading
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import keras
import numpy as np

from tfmel.artifacts.fold import FoldManifest
from tfmel.distribute.devices import DeviceStrategy
from tfmel.inference.gradcam import align_heatmaps, compute_heatmaps
from tfmel.models.factory import create_model
from tfmel.models.flat_weights import FlatLayout
from tfmel.models.kernels import Tensor

Inputs = Mapping[str, np.ndarray]


class KerasNetwork:
    """The architecture of `manifest` on the first device of `strategy`.

    Inputs are padded to `batch_size` for scoring, and explained one at a time, so each function is traced once.
    """

    def __init__(self, manifest: FoldManifest, strategy: DeviceStrategy, batch_size: int) -> None:
        strategy = replace(strategy, replicas=1, tf_strategy=None)
        self.model = create_model(manifest.config, strategy, manifest.schema)
        self.layout, self.batch_size = FlatLayout(self.model.get_named_weights()), batch_size
        self.precision = strategy.resolve_precision(manifest.config.predict_precision)
        self.lock = threading.Lock()  # tracing changes the layers' state
        self.score_batch = self.compile_step(self.compute_outputs, strategy)
        self.explain_batch = self.compile_step(self.compute_heatmaps, strategy)

    def compile_step(self, step: Callable[[Tensor, Mapping[str, Tensor]], Any], strategy: DeviceStrategy) -> Any:
        """Compile `step` of the feature maps and the inputs, as a function of the weights and the inputs."""

        def run_step(weights: Mapping[str, Tensor], inputs: Mapping[str, Tensor]) -> Any:
            with keras.StatelessScope(self.layout.map_variables(weights)):
                return step(self.model.compute_feature_maps(inputs["pixels"], False, self.precision), inputs)

        if strategy.backend == "jax":
            import jax

            return jax.jit(run_step)
        from tfmel.utils.tensorflow_loader import tf

        return tf.function(run_step, autograph=False, jit_compile=strategy.uses_xla)

    def compute_outputs(self, maps: Tensor, inputs: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
        return self.model.compute_logits(maps, inputs.get("metadata")), self.model.pool_features(maps)

    def compute_heatmaps(self, maps: Tensor, inputs: Mapping[str, Tensor]) -> Tensor:
        return compute_heatmaps(self.model, maps, inputs.get("metadata"), inputs["classes"][:, None])

    def upload_weights(self, weights: Mapping[str, np.ndarray]) -> dict[str, Tensor]:
        """Return `weights` as the tensors that `score` and `explain` take."""
        return {name: keras.ops.convert_to_tensor(weights[name]) for name in self.layout.variables}

    def precompile_explain(self, weights: Mapping[str, Tensor], shapes: Mapping[str, tuple[int, ...]]) -> None:
        """Compile `explain` for inputs of `shapes`, so that the first image does not wait."""
        inputs = {name: np.zeros((1, *shape), "float32") for name, shape in shapes.items()}
        self.explain(weights, inputs | {"classes": np.zeros(1, "int32")})

    def score(self, weights: Mapping[str, Tensor], inputs: Inputs) -> tuple[np.ndarray, np.ndarray]:
        """Return the logits and embeddings of `inputs`."""
        count, outputs = len(inputs["pixels"]), []
        for start in range(0, count, self.batch_size):
            rows = np.minimum(np.arange(start, start + self.batch_size), count - 1)
            with self.lock:
                outputs.append(self.score_batch(weights, {name: values[rows] for name, values in inputs.items()}))
        logits, embeddings = (np.concatenate(parts)[:count] for parts in zip(*outputs, strict=True))
        return logits, embeddings

    def explain(self, weights: Mapping[str, Tensor], inputs: Inputs) -> np.ndarray:
        """Return the Grad-CAM heatmaps of `inputs`, for the class indices in its int32 entry `classes`."""
        with self.lock:
            heatmaps = [
                self.explain_batch(weights, {name: values[row : row + 1] for name, values in inputs.items()})
                for row in range(len(inputs["pixels"]))
            ]
        return align_heatmaps(np.concatenate(heatmaps), self.model.networks[0], inputs["pixels"].shape[1])
