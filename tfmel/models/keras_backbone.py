"""A plugin's Keras model as a layer of a network."""

import inspect
import random
from typing import Any

import keras
import numpy as np
from keras import ops

from tfmel.models.kernels import Tensor
from tfmel.models.named_weights import NamedWeightsLayer
from tfmel.models.specs import BATCH_NORM_MOMENTUM, KerasModelSpec
from tfmel.utils.errors import UserError


def is_required(parameter: inspect.Parameter) -> bool:
    return parameter.default is parameter.empty and parameter.kind == parameter.POSITIONAL_OR_KEYWORD


def build_keras_model(spec: KerasModelSpec, size: int | None, seed: str) -> Any:
    """Return a new model of `spec` from images of side `size` to feature maps, whose random weights follow `seed`."""
    pixels, random_state = keras.Input((size, size, 3)), random.getstate()
    random.seed(seed)  # Keras seeds its initialisers from this generator
    try:
        if isinstance(spec.build, keras.Model):
            model = keras.models.clone_model(spec.build)
        else:
            parameters = inspect.signature(spec.build).parameters
            names = [name for name, each in parameters.items() if name == "size" or is_required(each)]
            model = spec.build(**dict.fromkeys(names[:1], size))
        if not isinstance(model, keras.layers.Layer):
            raise UserError(f"The function of the backbone {spec.name} must return a Keras model, not {model!r:.60}")
        try:
            features = model(pixels)
        except ValueError as error:
            raise UserError(
                f"The backbone {spec.name} rejects images of {size} px ({' '.join(str(error).split()):.200}). "
                "Build it from a function that takes the size, or set size"
            ) from error
    finally:
        random.setstate(random_state)
    if isinstance(spec.build, keras.Model) and spec.build.built:
        model.set_weights(spec.build.get_weights())
    shape: Any = getattr(features, "shape", ())
    if len(shape) not in (2, 3, 4) or shape[-1] is None:
        raise UserError(
            f"The backbone {spec.name} must output one tensor of shape (batch, height, width, channels), "
            "(batch, tokens, channels) or (batch, channels)"
        )
    if len(shape) == 3:
        features = keras.layers.GlobalAveragePooling1D()(features)
    if len(shape) < 4:
        features = keras.layers.Reshape((1, 1, shape[-1]))(features)
    return keras.Model(pixels, features)


class KerasBackbone(NamedWeightsLayer):
    """Computes in the model's own dtype policy. Weights are named by position, since Keras's names vary by process."""

    def __init__(self, spec: KerasModelSpec, size: int | None, seed: str) -> None:
        super().__init__("backbone")
        self.spec, self.size = spec, size
        self.model = build_keras_model(spec, size, seed)
        self.channels = self.model.output.shape[-1]
        for layer in self.model._flatten_layers():
            if isinstance(layer, keras.layers.BatchNormalization):
                layer.momentum = min(layer.momentum, 1 - BATCH_NORM_MOMENTUM)
        self.keys = tuple(f"backbone.{index}.weight" for index in range(len(self.model.weights)))
        self.tunable_keys = frozenset(key for key, weight in self.get_named_weights().items() if weight.trainable)
        self.initial_weights = dict(zip(self.keys, self.model.get_weights(), strict=True))

    @property
    def trainable(self) -> bool:
        return self._trainable

    @trainable.setter
    def trainable(self, is_trainable: bool) -> None:
        """Leaves the inner layers' flags as the plugin set them, so that batch-norm statistics adapt while frozen."""
        self._trainable = is_trainable
        for key, weight in self.get_named_weights().items():
            weight.trainable = is_trainable and key in self.tunable_keys

    def get_named_weights(self) -> dict[str, Any]:
        return dict(zip(self.keys, self.model.weights, strict=True))

    def sample_initial_weights(self, rng: np.random.Generator) -> dict[str, np.ndarray]:
        return {key: np.array(value, "float32") for key, value in self.initial_weights.items()}

    def call(self, x: Tensor, training: bool = False, seeds: Tensor | None = None) -> Tensor:
        if training and seeds is not None:
            # The random layers are seeded from the batch, so a checkpoint need not store their state.
            for index, state in enumerate(each for each in self.model.variables if "seed_generator" in each.path):
                state.assign(ops.cast(ops.stack([seeds[0], ops.full((), index * 2**16, "int32")]), state.dtype))
        return self.model(x, training=training)

    def export_model(self) -> Any:
        """Return a new Keras model with the current weights, from standardised pixels to feature maps."""
        model = build_keras_model(self.spec, self.size, "")
        model.set_weights(self.model.get_weights())
        return model
