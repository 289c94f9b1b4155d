"""Kernels for JAX. On an accelerator the step is bound by memory bandwidth, so each saves passes over activations."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from tfmel.models.kernels import Kernels, Tensor, apply_activation, compute_squeeze_excite

# Per-image kernels must be this many times smaller than the feature maps to be worth writing.
MIN_PIXELS_PER_OUTPUT_CHANNEL = 4


class GatedMaps(NamedTuple):
    """Feature maps and their squeeze-and-excite gate, which the next convolution applies."""

    maps: Tensor
    gate: Tensor

    @property
    def shape(self) -> tuple[int, ...]:
        return self.maps.shape

    @property
    def dtype(self) -> Any:
        return self.maps.dtype


class JaxKernels(Kernels):
    """Squeeze-and-excite returns `GatedMaps`, so a 1x1 convolution must follow it, as in every MBConv block."""

    def compute_moments(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        # float16 lacks the range for the gradient of a Gram matrix.
        if x.dtype != jnp.bfloat16:
            return super().compute_moments(x)
        rows = x.reshape(-1, x.shape[-1])
        mean = jnp.mean(rows, 0, "float32", keepdims=True)
        centred = (rows - mean).astype(x.dtype)
        return centred.reshape(x.shape), mean, compute_gram_matrix(centred) / len(rows)

    def convolve(self, x: Tensor, kernel: Tensor, bias: Tensor | None, stride: int, padding: str) -> Tensor:
        if isinstance(x, GatedMaps):
            maps, gate = x
            if maps.shape[1] * maps.shape[2] >= MIN_PIXELS_PER_OUTPUT_CHANNEL * kernel.shape[-1]:
                # Gating the kernel saves a pass forwards, and the gate's gradient then needs none.
                y = jnp.einsum("bhwi,bio->bhwo", maps, gate[:, 0, 0, :, None] * kernel[0, 0])
                return y if bias is None else y + bias
            x = maps * gate
        if kernel.shape[0] == stride == 1:
            y = x @ kernel[0, 0]
            return y if bias is None else y + bias
        return super().convolve(x, kernel, bias, stride, padding)

    def convolve_depthwise(self, x: Tensor, kernel: Tensor, bias: Tensor | None, stride: int, padding: str) -> Tensor:
        if stride == 2 and padding == "same":
            y = convolve_strided_depthwise(x, kernel)
            return y if bias is None else y + bias
        return super().convolve_depthwise(x, kernel, bias, stride, padding)

    def activate_and_excite(self, x: Tensor, activation: str | None, se_weights: list[Tensor]) -> Tensor:
        x = swish(x) if activation == "swish" else gelu(x) if activation == "gelu" else apply_activation(x, activation)
        if not se_weights:
            return x
        scale = compute_squeeze_excite(jnp.mean(x, (1, 2)), *se_weights)
        return GatedMaps(x, scale)


@jax.custom_vjp
def swish(x: Tensor) -> Tensor:
    """Computed in float32, and recomputed for the gradient, so that only `x` is stored."""
    values = x.astype("float32")
    return (values * jax.nn.sigmoid(values)).astype(x.dtype)


def backpropagate_swish(x: Tensor, upstream: Tensor) -> tuple[Tensor]:
    values = x.astype("float32")
    sigmoid = jax.nn.sigmoid(values)
    return ((upstream.astype("float32") * sigmoid * (1 + values * (1 - sigmoid))).astype(x.dtype),)


swish.defvjp(lambda x: (swish(x), x), backpropagate_swish)


@jax.custom_vjp
def gelu(x: Tensor) -> Tensor:
    """Like `swish`, computed in float32 and storing only `x`."""
    values = x.astype("float32")
    return (values * (0.5 + 0.5 * jax.lax.erf(values * 0.5**0.5))).astype(x.dtype)


def backpropagate_gelu(x: Tensor, upstream: Tensor) -> tuple[Tensor]:
    values = x.astype("float32")
    slope = 0.5 + 0.5 * jax.lax.erf(values * 0.5**0.5) + values * jnp.exp(-0.5 * values**2) * (2 * np.pi) ** -0.5
    return ((upstream.astype("float32") * slope).astype(x.dtype),)


gelu.defvjp(lambda x: (gelu(x), x), backpropagate_gelu)


@jax.custom_vjp
def compute_gram_matrix(rows: Tensor) -> Tensor:
    """`rows.T @ rows` accumulated in float32, whose gradient is one product in the precision of `rows`."""
    return jnp.matmul(rows.T, rows, preferred_element_type="float32")


compute_gram_matrix.defvjp(
    lambda rows: (compute_gram_matrix(rows), rows),
    lambda rows, upstream: (rows @ (upstream + upstream.T).astype(rows.dtype),),
)

stock_depthwise = partial(Kernels().convolve_depthwise, bias=None, stride=2, padding="same")


@jax.custom_vjp
def convolve_strided_depthwise(x: Tensor, kernel: Tensor) -> Tensor:
    """A depthwise convolution with stride 2 and "same" padding."""
    return stock_depthwise(x, kernel)


def backpropagate_strided_depthwise(inputs: tuple[Tensor, Tensor], upstream: Tensor) -> tuple[Tensor, Tensor]:
    """XLA would interleave `upstream` with zeros and convolve that, writing and reading the input's size twice.

    Each of the input's 2x2 phases depends on a few taps alone, so its gradient is a short sum of shifted products,
    which fuses with the activation's gradient.
    """
    x, kernel = inputs
    upstream = jax.lax.optimization_barrier(upstream)  # else XLA stores a float32 copy too
    (kernel_gradient,) = jax.linear_transpose(partial(stock_depthwise, x), kernel)(upstream)
    (batch_size, side, _, channels), output_side, kernel_side = x.shape, upstream.shape[1], kernel.shape[0]
    padding = ((output_side - 1) * 2 + kernel_side - side) // 2
    # Input 2i + phase receives output i + shift through tap phase + padding - 2 * shift.
    shifts = range((padding - kernel_side + 2) // 2, (padding + 1) // 2 + 1)
    taps = jnp.pad(kernel[..., 0].astype("float32"), ((1, 1), (1, 1), (0, 0)))
    padded = jnp.pad(upstream, ((0, 0), *[(-shifts[0], shifts[-1])] * 2, (0, 0)))
    gradient = jnp.float32(0)
    for row, column in np.ndindex(len(shifts), len(shifts)):
        top, left = (padding - 2 * shifts[index] + 1 for index in (row, column))
        shifted = padded[:, row : row + output_side, None, column : column + output_side, None]
        gradient += shifted.astype("float32") * taps[top : top + 2, None, left : left + 2]
    gradient = gradient.astype(x.dtype).reshape(batch_size, 2 * output_side, 2 * output_side, channels)
    return gradient[:, :side, :side], kernel_gradient


convolve_strided_depthwise.defvjp(lambda *inputs: (stock_depthwise(*inputs), inputs), backpropagate_strided_depthwise)
