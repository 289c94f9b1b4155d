"""The base class of the layers that backbones are built from."""

import math
from typing import Any

import keras
import numpy as np

EMBEDDING_STD = 0.02


class NamedWeightsLayer(keras.layers.Layer):
    """A layer that lists its weights by timm's names."""

    def __init__(self, name: str) -> None:
        super().__init__(name=name.replace(".", "_"), dtype="float32", autocast=False)
        self.keys: tuple[str, ...] = ()
        self.initial_values: dict[str, float] = {}
        self.built = True

    def add_named_weight(
        self, key: str, shape: tuple[int, ...], trainable: bool = True, initial_value: float = 0.0
    ) -> Any:
        """Add a weight of zeros. `initial_value` is what `sample_initial_weights` gives it if it is a vector."""
        self.keys += (key,)
        self.initial_values[key] = initial_value
        # Replicas hold equal statistics, so only the first one's update is applied.
        aggregation = "none" if trainable else "only_first_replica"
        name = key.replace(".", "_")
        # NumPy's zeros, since JAX would compile a program for each shape.
        return self.add_weight(
            name=name, shape=shape, initializer=np.zeros, trainable=trainable, aggregation=aggregation
        )

    def get_named_weights(self) -> dict[str, Any]:
        variables = {variable.name: variable for variable in self.weights}
        return {key: variables[key.replace(".", "_")] for key in self.keys}

    def sample_initial_weights(self, rng: np.random.Generator) -> dict[str, np.ndarray]:
        """Return PyTorch's default initialisation, sampled in NumPy so that it is the same on either backend."""
        weights = {}
        for key, weight in self.get_named_weights().items():
            shape = tuple(weight.shape)
            if len(shape) == 1:
                weights[key] = np.full(shape, self.initial_values[key], "float32")
            elif len(shape) == 3:
                weights[key] = np.float32(EMBEDDING_STD) * rng.standard_normal(shape, "float32")
            else:
                fan_in = math.prod(shape[:2] if "conv_dw" in key else shape[:-1])
                weights[key] = (2 * rng.random(shape, "float32") - 1) / np.float32(math.sqrt(fan_in))
        return weights
