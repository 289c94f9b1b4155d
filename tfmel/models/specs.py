"""The declarative description of a backbone, from which every runtime builds it. Imports no framework."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from tfmel.models.resampling import build_bicubic_matrix

# PyTorch's default. With Keras's 0.01 the statistics lag a short run by hundreds of steps.
BATCH_NORM_MOMENTUM = 0.1
GEM_EXPONENT, GEM_EPSILON = 3.0, 1e-6
# An estimate for a plugin's model, whose layers are not described. ResNet50 has 210.
KERAS_MODEL_ACTIVATIONS_PER_PIXEL = 250


@dataclass(frozen=True)
class ConvSpec:
    """A convolution, then an optional batch norm, activation and squeeze-and-excite. Names are timm's."""

    conv_name: str
    norm_name: str | None  # without a batch norm, the convolution has a bias
    in_channels: int
    out_channels: int
    kernel_size: int = 1
    stride: int = 1
    activation: str | None = None
    depthwise: bool = False
    se_name: str | None = None
    se_channels: int = 0
    epsilon: float = 1e-3
    padding: int | None = None  # on every side, as in PyTorch; None for TensorFlow's "same"

    @property
    def is_dense(self) -> bool:
        """Whether it is one matrix product over pixels or disjoint patches, with a bias and at most a GELU."""
        is_disjoint = self.kernel_size == self.stride and (self.stride == 1 or self.padding == 0)
        return (
            is_disjoint and not (self.norm_name or self.depthwise or self.se_name) and self.activation in (None, "gelu")
        )


@dataclass(frozen=True)
class LayerNormSpec:
    """Normalisation over the channels of each position, with the weights `name.weight` and `name.bias`."""

    name: str
    channels: int
    epsilon: float = 1e-6


@dataclass(frozen=True)
class ScaleSpec:
    """Layer scale: multiplication of each channel by the weight `key`."""

    key: str
    channels: int
    initial_value: float = 1.0


@dataclass(frozen=True)
class ResponseNormSpec:
    """Global response normalisation: `x + bias + weight * x * g / (mean(g) + epsilon)`, for each channel's norm `g`."""

    name: str
    channels: int
    epsilon: float = 1e-6


@dataclass(frozen=True)
class AttentionSpec:
    """Self-attention over tokens whose channels are ordered as (query, key or value; head; feature)."""

    head_count: int


@dataclass(frozen=True)
class TokenSpec:
    """Flattens feature maps to (batch, tokens, 1, channels) after `prefix_count` zero tokens, and adds an embedding."""

    channels: int
    grid_size: int  # the side of the stored position embedding
    register_count: int = 0

    @property
    def prefix_count(self) -> int:
        return 1 + self.register_count

    @property
    def weight_shapes(self) -> dict[str, tuple[int, int, int]]:
        # In timm's checkpoints the class token has a position only if there are no registers.
        counts = {"cls_token": 1, "reg_token": self.register_count, "pos_embed": self.grid_size**2}
        counts["pos_embed"] += not self.register_count
        return {key: (1, count, self.channels) for key, count in counts.items() if count}

    def build_embedding(self, weights: Mapping[str, Any], side: int, xp: Any = np) -> Any:
        """Return the class token, the registers and the positions of a grid of `side`, of shape (tokens, channels)."""
        prefix, positions = weights["cls_token"][0], weights["pos_embed"][0]
        if self.register_count:
            prefix = xp.concatenate([prefix, weights["reg_token"][0]])
        else:
            prefix, positions = prefix + positions[:1], positions[1:]
        if side != self.grid_size:
            matrix = build_bicubic_matrix(self.grid_size, side)
            rows = xp.matmul(matrix, xp.reshape(positions, (self.grid_size, -1)))
            positions = xp.matmul(matrix, xp.reshape(rows, (side, self.grid_size, self.channels)))
        return xp.concatenate([prefix, xp.reshape(positions, (-1, self.channels))])


@dataclass(frozen=True)
class GridSpec:
    """Drops the first `prefix_count` tokens, and reshapes the others to square feature maps."""

    prefix_count: int


@dataclass(frozen=True)
class KerasModelSpec:
    """A plugin's Keras model, or the function that builds it."""

    name: str
    build: Any


type LayerSpec = (
    ConvSpec | LayerNormSpec | ScaleSpec | ResponseNormSpec | AttentionSpec | TokenSpec | GridSpec | KerasModelSpec
)


@dataclass(frozen=True)
class BlockSpec:
    """A sequence of layers with an optional residual connection."""

    layers: tuple[LayerSpec, ...]
    residual: bool = False
    shortcut: ConvSpec | None = None
    activation: str | None = None  # after the residual sum
    max_pool: int | None = None  # the padding of a 3x3 max pooling with stride 2
    stage: int = 0  # the stem belongs to stage 0
    flatten: int = 0  # if above 0, the input is first average-pooled to this side and flattened to one pixel
    dropout: float = 0.0  # of the input
    starts_layer: bool = True  # if false, `layer_decay` gives it the learning rate of the block before it

    @property
    def convs(self) -> tuple[ConvSpec, ...]:
        return tuple(layer for layer in self.layers if isinstance(layer, ConvSpec))


@dataclass(frozen=True)
class BackboneSpec:
    """A backbone's blocks, timm's name for its classification layer, and the blocks that follow the global pooling."""

    blocks: list[BlockSpec]
    head_name: str
    pooled_blocks: tuple[BlockSpec, ...] = ()

    @property
    def is_keras_model(self) -> bool:
        return isinstance(self.blocks[0].layers[0], KerasModelSpec)

    @property
    def is_stochastic(self) -> bool:
        """Whether training needs seeds, whatever the config."""
        return self.is_keras_model or any(block.dropout for block in self.blocks)

    @property
    def first_dense(self) -> int:
        """The index of the first block that is not spatial."""
        return next((index for index, block in enumerate(self.blocks) if block.flatten), len(self.blocks))

    def count_activations(self, size: int) -> int:
        """Return the number of values that the convolutions, norms and attention output for an image of side `size`."""
        if self.is_keras_model:
            return KERAS_MODEL_ACTIVATIONS_PER_PIXEL * size**2
        activation_count = 0
        for block in self.blocks[: self.first_dense]:
            for layer in block.layers:
                if isinstance(layer, ConvSpec):
                    size = math.ceil(size / layer.stride)
                    activation_count += size**2 * layer.out_channels
                elif isinstance(layer, LayerNormSpec | ResponseNormSpec):
                    activation_count += size**2 * layer.channels
                elif isinstance(layer, AttentionSpec):
                    activation_count += size**4 * layer.head_count
            size = size if block.max_pool is None else math.ceil(size / 2)
        return activation_count
