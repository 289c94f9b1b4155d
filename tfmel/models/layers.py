"""The layers that backbones are built from.

They compute in the dtype of their input and keep float32 weights, so one network serves any precision. Weights have
timm's names.
"""

from typing import Any

import keras
import numpy as np
from keras import ops

from tfmel.models.keras_backbone import KerasBackbone
from tfmel.models.kernels import Kernels, Tensor, apply_activation, unbias_variance
from tfmel.models.named_weights import NamedWeightsLayer
from tfmel.models.norm_layers import LayerNorm, LayerScale, ResponseNorm
from tfmel.models.resampling import build_adaptive_pool_matrix
from tfmel.models.specs import (
    BATCH_NORM_MOMENTUM,
    AttentionSpec,
    BlockSpec,
    ConvSpec,
    GridSpec,
    KerasModelSpec,
    LayerNormSpec,
    ResponseNormSpec,
    ScaleSpec,
    TokenSpec,
)
from tfmel.models.token_layers import Attention, PatchGrid, TokenEmbedding


class ConvNormAct(NamedWeightsLayer):
    """A convolution with the batch norm, activation and squeeze-and-excite of its `spec`."""

    def __init__(self, spec: ConvSpec, kernels: Kernels) -> None:
        super().__init__(spec.conv_name)
        self.spec, self.kernels = spec, kernels
        vector_shape = (spec.out_channels,)
        shape = (spec.kernel_size, spec.kernel_size, spec.in_channels, 1 if spec.depthwise else spec.out_channels)
        self.kernel = self.add_named_weight(f"{spec.conv_name}.weight", shape)
        if spec.norm_name:
            self.gamma = self.add_named_weight(f"{spec.norm_name}.weight", vector_shape, initial_value=1.0)
        self.beta = self.add_named_weight(f"{spec.norm_name or spec.conv_name}.bias", vector_shape)
        if spec.norm_name:
            self.mean = self.add_named_weight(f"{spec.norm_name}.running_mean", vector_shape, trainable=False)
            self.variance = self.add_named_weight(
                f"{spec.norm_name}.running_var", vector_shape, trainable=False, initial_value=1.0
            )
        self.se_weights = []
        if spec.se_name:
            self.se_weights = [
                self.add_named_weight(f"{spec.se_name}.conv_reduce.weight", (spec.out_channels, spec.se_channels)),
                self.add_named_weight(f"{spec.se_name}.conv_reduce.bias", (spec.se_channels,)),
                self.add_named_weight(f"{spec.se_name}.conv_expand.weight", (spec.se_channels, spec.out_channels)),
                self.add_named_weight(f"{spec.se_name}.conv_expand.bias", vector_shape),
            ]

    def call(self, x: Tensor, training: bool = False) -> Tensor:
        if self.spec.is_dense:
            x = extract_patches(x, self.spec.stride) if self.spec.stride > 1 else x
            kernel, bias = (ops.cast(ops.convert_to_tensor(weight), x.dtype) for weight in (self.kernel, self.beta))
            return self.kernels.apply_dense(x, ops.reshape(kernel, (x.shape[-1], -1)), bias, self.spec.activation)
        is_folded = not training and (self.spec.norm_name or self.spec.activation == "relu")
        spec, kernels = self.spec, self.kernels.get_inference_kernels() if is_folded else self.kernels
        if training and spec.norm_name:
            kernel, gamma, beta = (ops.convert_to_tensor(weight) for weight in (self.kernel, self.gamma, self.beta))
            if self.is_expansion(x):
                x, mean, variance = self.apply_expansion(x, kernel, gamma, beta)
            else:
                x, mean, variance = kernels.apply_batch_norm(
                    self.convolve(kernels, x, kernel), gamma, beta, spec.epsilon
                )
            # As in PyTorch, and unlike Keras's own layer, the statistics adapt while the layer is frozen.
            self.mean.assign(self.mean + BATCH_NORM_MOMENTUM * (mean - self.mean))
            self.variance.assign(self.variance + BATCH_NORM_MOMENTUM * (variance - self.variance))
        else:
            x = self.convolve(kernels, x, *self.fold_batch_norm())
        se_weights = [ops.cast(ops.convert_to_tensor(weight), x.dtype) for weight in self.se_weights]
        return kernels.activate_and_excite(x, spec.activation, se_weights)

    def convolve(self, kernels: Kernels, x: Tensor, kernel: Tensor, bias: Tensor | None = None) -> Tensor:
        spec, padding = self.spec, "same"
        if spec.padding is not None and spec.stride > 1:
            x, padding = pad_spatial(x, spec.padding), "valid"
        convolve = kernels.convolve_depthwise if spec.depthwise else kernels.convolve
        bias = None if bias is None else ops.cast(bias, x.dtype)
        return convolve(x, ops.cast(kernel, x.dtype), bias, spec.stride, padding)

    def fold_batch_norm(self) -> tuple[Tensor, Tensor]:
        """Return the inference kernel and bias, with batch norm folded in so that it costs no pass over activations."""
        kernel, beta = ops.convert_to_tensor(self.kernel), ops.convert_to_tensor(self.beta)
        if not self.spec.norm_name:
            return kernel, beta
        scale = ops.convert_to_tensor(self.gamma) * ops.rsqrt(self.variance + self.spec.epsilon)
        return kernel * (ops.expand_dims(scale, -1) if self.spec.depthwise else scale), beta - self.mean * scale

    def is_expansion(self, x: Tensor) -> bool:
        """Return whether `apply_expansion` is valid and faster: its cost grows with channels, its gain with pixels."""
        spec = self.spec
        pointwise = spec.kernel_size == spec.stride == 1 and spec.out_channels > spec.in_channels
        return pointwise and 2 * x.shape[1] * x.shape[2] >= spec.in_channels and self.kernels.replicas == 1

    def apply_expansion(self, x: Tensor, kernel: Tensor, gamma: Tensor, beta: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return a 1x1 convolution's output after training-mode batch norm, and the batch mean and variance.

        The convolution is linear, so the moments of its output follow from those of its input, which has six times
        fewer channels in an EfficientNet.
        """
        matrix = ops.reshape(kernel, kernel.shape[2:])
        centred, input_mean, covariance = self.kernels.compute_moments(x)
        variance = ops.relu(ops.sum(ops.matmul(covariance, matrix) * matrix, 0))
        output = self.convolve(self.kernels, centred, kernel * (gamma * ops.rsqrt(variance + self.spec.epsilon)), beta)
        return output, ops.matmul(input_mean, matrix)[0], unbias_variance(variance, x)


LAYER_CLASSES: dict[type, Any] = {
    ConvSpec: ConvNormAct,
    LayerNormSpec: LayerNorm,
    ScaleSpec: LayerScale,
    ResponseNormSpec: ResponseNorm,
    AttentionSpec: Attention,
    TokenSpec: TokenEmbedding,
    GridSpec: PatchGrid,
}


class Block(keras.layers.Layer):
    """The layers of a `BlockSpec`, with its dropout, residual connection and pooling.

    `drop_path` is the probability that an example skips the residual branch. `size` and `seed` are for a plugin.
    """

    def __init__(
        self, spec: BlockSpec, kernels: Kernels, drop_path: float = 0.0, size: int | None = None, seed: str = ""
    ) -> None:
        super().__init__(dtype="float32", autocast=False)
        self.spec, self.drop_path = spec, drop_path
        self.layers = [
            KerasBackbone(layer, size, seed)
            if isinstance(layer, KerasModelSpec)
            else LAYER_CLASSES[type(layer)](layer, kernels)
            for layer in spec.layers
        ]
        self.shortcut = ConvNormAct(spec.shortcut, kernels) if spec.shortcut else None
        self.built = True

    @property
    def convs(self) -> list[ConvNormAct]:
        return [layer for layer in self.layers if isinstance(layer, ConvNormAct)]

    def list_layers(self) -> list[NamedWeightsLayer]:
        return [layer for layer in (*self.layers, self.shortcut) if layer is not None]

    def call(self, x: Tensor, training: bool = False, seeds: Tensor | None = None) -> Tensor:
        if side := self.spec.flatten:
            pool_matrix = ops.cast(build_adaptive_pool_matrix(x.shape[1], side), x.dtype)
            x = ops.reshape(
                ops.einsum("bhwc,ih,jw->bcij", x, pool_matrix, pool_matrix), (-1, 1, 1, x.shape[-1] * side**2)
            )
        y = apply_dropout(x, self.spec.dropout, seeds)
        for layer in self.layers:
            if isinstance(layer, KerasBackbone):
                y = layer(y, training=training, seeds=seeds)
            else:
                y = layer(y, training=training) if isinstance(layer, ConvNormAct) else layer(y)
        if self.spec.residual:
            if self.drop_path and seeds is not None:
                y = y * apply_dropout(ops.ones_like(y[:, :1, :1, :1]), self.drop_path, seeds)
            y = apply_activation(
                y + (self.shortcut(x, training=training) if self.shortcut else x), self.spec.activation
            )
        if self.spec.max_pool is not None:
            # The input comes from a ReLU, so padding with zeros is padding with the minimum.
            y = ops.max_pool(pad_spatial(y, self.spec.max_pool), 3, 2, data_format="channels_last")
        return y


class InputNormalization(NamedWeightsLayer):
    """Standardises an input. The mean and scale are weights, so they are saved and exported with the network."""

    def __init__(self, name: str, channel_count: int, kernels: Kernels) -> None:
        super().__init__(name)
        self.kernels = kernels
        self.mean = self.add_named_weight(f"{name}.mean", (channel_count,), trainable=False)
        self.scale = self.add_named_weight(f"{name}.scale", (channel_count,), trainable=False)

    def call(self, x: Tensor) -> Tensor:
        return self.kernels.standardize(x, self.mean, self.scale)


class Head(NamedWeightsLayer):
    """The dense classification layer."""

    def __init__(self, name: str, feature_count: int, num_classes: int) -> None:
        super().__init__(name)
        self.kernel = self.add_named_weight(f"{name}.weight", (feature_count, num_classes))
        self.bias = self.add_named_weight(f"{name}.bias", (num_classes,))

    def call(self, x: Tensor) -> Tensor:
        return ops.matmul(x, self.kernel) + self.bias


def apply_dropout(x: Tensor, rate: float, seeds: Tensor | None, sample_count: int = 1) -> Tensor:
    """Apply dropout whose mask is a hash of each example's seed, and so identical on any backend and after a resume.

    The masks of `sample_count` samples are averaged, which before a linear layer equals averaging its outputs.
    """
    if not rate or seeds is None:
        return x
    keys = np.random.default_rng(0).integers(2**31, size=(sample_count, 1, *x.shape[1:]), dtype="int32")
    bits = ops.bitwise_xor(ops.reshape(seeds, (-1, *[1] * (len(x.shape) - 1))), keys)
    for _ in range(2):
        bits = ops.bitwise_xor(bits, ops.right_shift(bits, 16)) * 0x45D9F3B
    mask = ops.cast(ops.greater_equal(bits, round((rate - 0.5) * (2**32 - 2))), "float32")
    return x * ops.cast(ops.mean(mask, 0) / (1 - rate), x.dtype)


def extract_patches(x: Tensor, patch_size: int) -> Tensor:
    """Return each whole square patch of `x` as one pixel, in the order of a convolution kernel's first three axes."""
    side, row_length = x.shape[1] // patch_size, patch_size * x.shape[-1]
    if x.shape[1] % patch_size:
        x = x[:, : side * patch_size, : side * patch_size]
    rows = ops.transpose(ops.reshape(x, (-1, patch_size, side, row_length)), (0, 2, 1, 3))
    return ops.reshape(rows, (-1, side, side, patch_size * row_length))


def pad_spatial(x: Tensor, padding: int) -> Tensor:
    """Zero-pad the height and width by `padding` on each side."""
    return ops.pad(x, ((0, 0), (padding, padding), (padding, padding), (0, 0))) if padding else x
