"""The per-channel layers of ConvNeXts and transformers."""

from keras import ops

from tfmel.models.kernels import Kernels, Tensor
from tfmel.models.named_weights import NamedWeightsLayer
from tfmel.models.specs import LayerNormSpec, ResponseNormSpec, ScaleSpec


class LayerNorm(NamedWeightsLayer):
    def __init__(self, spec: LayerNormSpec, kernels: Kernels) -> None:
        super().__init__(spec.name)
        self.spec, self.kernels = spec, kernels
        self.gamma = self.add_named_weight(f"{spec.name}.weight", (spec.channels,), initial_value=1.0)
        self.beta = self.add_named_weight(f"{spec.name}.bias", (spec.channels,))

    def call(self, x: Tensor) -> Tensor:
        gamma, beta = ops.convert_to_tensor(self.gamma), ops.convert_to_tensor(self.beta)
        return self.kernels.apply_layer_norm(x, gamma, beta, self.spec.epsilon)


class LayerScale(NamedWeightsLayer):
    """It is not folded into the preceding kernel, since the product would underflow in float16."""

    def __init__(self, spec: ScaleSpec, kernels: Kernels) -> None:
        super().__init__(spec.key)
        self.spec = spec
        self.gamma = self.add_named_weight(spec.key, (spec.channels,), initial_value=spec.initial_value)

    def call(self, x: Tensor) -> Tensor:
        return ops.cast(ops.cast(x, "float32") * self.gamma, x.dtype)


class ResponseNorm(NamedWeightsLayer):
    def __init__(self, spec: ResponseNormSpec, kernels: Kernels) -> None:
        super().__init__(spec.name)
        self.spec = spec
        self.gamma = self.add_named_weight(f"{spec.name}.weight", (spec.channels,))
        self.beta = self.add_named_weight(f"{spec.name}.bias", (spec.channels,))

    def call(self, x: Tensor) -> Tensor:
        values = ops.cast(x, "float32")
        # The constant keeps the gradient finite for a channel of zeros.
        norms = ops.sqrt(ops.sum(ops.square(values), (1, 2), keepdims=True) + 1e-20)
        gains = 1 + norms / (ops.mean(norms, -1, keepdims=True) + self.spec.epsilon) * self.gamma
        return ops.cast(values * gains + self.beta, x.dtype)
