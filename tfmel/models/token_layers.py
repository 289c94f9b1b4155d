"""The layers of a transformer that are not per-token. Tokens have the shape (batch, tokens, 1, channels)."""

import math

from keras import ops

from tfmel.models.kernels import Kernels, Tensor
from tfmel.models.named_weights import NamedWeightsLayer
from tfmel.models.specs import AttentionSpec, GridSpec, TokenSpec


class TokenEmbedding(NamedWeightsLayer):
    """The position embedding keeps the checkpoint's grid and is resized in the step, so the weights suit any size."""

    def __init__(self, spec: TokenSpec, kernels: Kernels) -> None:
        super().__init__("tokens")
        self.spec = spec
        self.embeddings = [self.add_named_weight(key, shape) for key, shape in spec.weight_shapes.items()]

    def call(self, x: Tensor) -> Tensor:
        side, spec = x.shape[1], self.spec
        weights = {key: ops.convert_to_tensor(weight) for key, weight in zip(self.keys, self.embeddings, strict=True)}
        tokens = ops.pad(ops.reshape(x, (-1, side * side, spec.channels)), ((0, 0), (spec.prefix_count, 0), (0, 0)))
        return ops.expand_dims(tokens + ops.cast(spec.build_embedding(weights, side, ops), x.dtype), 2)


class Attention(NamedWeightsLayer):
    def __init__(self, spec: AttentionSpec, kernels: Kernels) -> None:
        super().__init__("attention")
        self.spec, self.kernels = spec, kernels

    def call(self, x: Tensor) -> Tensor:
        token_count, channels, head_count = x.shape[1], x.shape[-1] // 3, self.spec.head_count
        heads = ops.transpose(ops.reshape(x, (-1, token_count, 3, head_count, channels // head_count)), (2, 0, 3, 1, 4))
        y = self.kernels.apply_attention(*ops.unstack(heads, 3))
        return ops.reshape(ops.transpose(y, (0, 2, 1, 3)), (-1, token_count, 1, channels))


class PatchGrid(NamedWeightsLayer):
    def __init__(self, spec: GridSpec, kernels: Kernels) -> None:
        super().__init__("grid")
        self.spec = spec

    def call(self, x: Tensor) -> Tensor:
        side = math.isqrt(x.shape[1] - self.spec.prefix_count)
        return ops.reshape(x[:, self.spec.prefix_count :], (-1, side, side, x.shape[-1]))
