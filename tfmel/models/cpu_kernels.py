"""Faster kernels for TensorFlow on one CPU.

oneDNN has the best convolutions and batch norm; XLA is best at fusing the pointwise work between them.
"""

import math
from collections.abc import Callable
from functools import partial

from tfmel.models.kernels import Kernels, Tensor, compute_squeeze_excite
from tfmel.utils.tensorflow_loader import tf

compile_with_xla = partial(tf.function, jit_compile=True, autograph=False)


def sigmoid(x: Tensor) -> Tensor:
    return 0.5 + 0.5 * tf.tanh(0.5 * x)  # XLA's tanh is cheaper than its exponential


@compile_with_xla
def compute_swish(x: Tensor) -> Tensor:
    return x * sigmoid(x)


@compile_with_xla
def backpropagate_swish(x: Tensor, upstream: Tensor, scale: Tensor = 1.0, shift: Tensor = 0.0) -> Tensor:
    sigmoid_value = sigmoid(x)
    return (upstream * scale + shift) * sigmoid_value * (1 + x * (1 - sigmoid_value))


@tf.custom_gradient
def swish(x: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
    return compute_swish(x), partial(backpropagate_swish, x)


@compile_with_xla
def compute_gelu(rows: Tensor, bias: Tensor) -> Tensor:
    x = rows + bias
    return x * (0.5 + 0.5 * tf.math.erf(x * 0.5**0.5))


@compile_with_xla
def backpropagate_gelu(rows: Tensor, bias: Tensor, upstream: Tensor) -> Tensor:
    x = rows + bias
    return upstream * (0.5 + 0.5 * tf.math.erf(x * 0.5**0.5) + x * tf.exp(-0.5 * x * x) * (2 * math.pi) ** -0.5)


add_compiled = compile_with_xla(tf.add)


compute_layer_norm = compile_with_xla(Kernels().apply_layer_norm)


@compile_with_xla
def backpropagate_layer_norm(x: Tensor, gamma: Tensor, epsilon: float, upstream: Tensor) -> tuple[Tensor, ...]:
    """Recomputes the statistics, so that only `x` is stored."""
    beta = tf.zeros_like(gamma)
    with tf.GradientTape() as tape:
        tape.watch((x, gamma, beta))
        y = Kernels().apply_layer_norm(x, gamma, beta, epsilon)
    return tape.gradient(y, (x, gamma, beta), upstream)


compute_channel_dots = compile_with_xla(lambda a, b: tf.reduce_sum(a * b, (1, 2), keepdims=True))
multiply_compiled = compile_with_xla(tf.multiply)


@tf.custom_gradient
def apply_swish_and_excite(x: Tensor, *weights: Tensor) -> tuple[Tensor, Callable[[Tensor], tuple[Tensor, ...]]]:
    """Both steps with one gradient, which passes over the activations only twice."""
    activations = compute_swish(x)
    means = tf.reduce_mean(activations, (1, 2))
    with tf.GradientTape() as tape:
        tape.watch((means, weights))
        scale = compute_squeeze_excite(means, *weights)

    def backpropagate(upstream: Tensor) -> tuple[Tensor, ...]:
        means_gradient, *weight_gradients = tape.gradient(
            scale, (means, *weights), compute_channel_dots(upstream, activations)
        )
        shift = tf.reshape(means_gradient, tf.shape(scale)) / (x.shape[1] * x.shape[2])
        return backpropagate_swish(x, upstream, scale, shift), *weight_gradients

    return multiply_compiled(activations, scale), backpropagate


def convolve_depthwise_with_native_gradient(x: Tensor, kernel: Tensor, stride: int) -> Tensor:
    """A depthwise convolution whose kernel's gradient avoids oneDNN.

    oneDNN's is up to ten times slower when the kernel is wider than three, or the input narrower.
    """
    strides = (1, stride, stride, 1)
    total_padding = [max(0, (side - 1) // stride * stride + kernel.shape[0] - side) for side in x.shape[1:3]]
    # Explicit padding selects TensorFlow's own kernel.
    explicit_padding = [[0, 0], *([total // 2, total - total // 2] for total in total_padding), [0, 0]]

    @tf.custom_gradient
    def convolve(x: Tensor, kernel: Tensor) -> tuple[Tensor, Callable[[Tensor], tuple[Tensor, Tensor]]]:
        return tf.nn.depthwise_conv2d(x, kernel, strides, "SAME"), lambda upstream: (
            tf.nn.depthwise_conv2d_backprop_input(tf.shape(x), kernel, upstream, strides, "SAME"),
            tf.nn.depthwise_conv2d_backprop_filter(x, kernel.shape, upstream, strides, explicit_padding),
        )

    return convolve(x, kernel)


@compile_with_xla
def standardize_rows(x: Tensor, mean: Tensor, scale: Tensor) -> Tensor:
    """Standardise whole rows of pixels, since a last axis of 3 does not vectorise."""
    rows, repeats = tf.reshape(x, (-1, x.shape[2] * 3)), [x.shape[2]]
    return tf.reshape(Kernels().standardize(rows, tf.tile(mean, repeats), tf.tile(scale, repeats)), tf.shape(x))


def compute_column_means(rows: Tensor) -> Tensor:
    """Return the mean of `rows`, of shape (1, columns), as a matrix product."""
    count = tf.shape(rows)[0]
    return tf.matmul(tf.ones((1, count)), rows) / tf.cast(count, tf.float32)


subtract_compiled = compile_with_xla(tf.subtract)
add_and_subtract_compiled = compile_with_xla(lambda first, second, means: first + second - means)


@tf.custom_gradient
def compute_row_moments(rows: Tensor) -> tuple[tuple[Tensor, ...], Callable[..., Tensor]]:
    """The gradient takes three passes over the rows, where the automatic one takes ten."""
    mean, count = compute_column_means(rows), tf.cast(tf.shape(rows)[0], tf.float32)
    centred = subtract_compiled(rows, mean)

    def backpropagate(centred_gradient: Tensor, _: Tensor, covariance_gradient: Tensor) -> Tensor:
        indirect_gradient = tf.matmul(centred, (covariance_gradient + tf.transpose(covariance_gradient)) / count)
        return add_and_subtract_compiled(centred_gradient, indirect_gradient, compute_column_means(centred_gradient))

    return (centred, mean, tf.matmul(centred, centred, transpose_a=True) / count), backpropagate


def add_bias(x: Tensor, bias: Tensor | None) -> Tensor:
    """Add `bias` with the op that TensorFlow fuses into the preceding convolution and any following activation."""
    return x if bias is None else tf.nn.bias_add(x, bias)


class CpuInferenceKernels(Kernels):
    """Without a gradient to keep them separate, oneDNN fuses a convolution, its bias and an unmodified swish."""

    def convolve(self, x: Tensor, kernel: Tensor, bias: Tensor | None, stride: int, padding: str) -> Tensor:
        return add_bias(tf.nn.conv2d(x, kernel, stride, padding.upper()), bias)

    def convolve_depthwise(self, x: Tensor, kernel: Tensor, bias: Tensor | None, stride: int, padding: str) -> Tensor:
        return add_bias(tf.nn.depthwise_conv2d(x, kernel, (1, stride, stride, 1), padding.upper()), bias)


class CpuKernels(CpuInferenceKernels):
    """The training kernels, with hand-written gradients."""

    def get_inference_kernels(self) -> Kernels:
        return CpuInferenceKernels()

    def standardize(self, x: Tensor, mean: Tensor, scale: Tensor) -> Tensor:
        return standardize_rows(x, tf.convert_to_tensor(mean), tf.convert_to_tensor(scale))

    def compute_row_moments(self, rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return compute_row_moments(rows)

    def convolve(self, x: Tensor, kernel: Tensor, bias: Tensor | None, stride: int, padding: str) -> Tensor:
        if kernel.shape[0] == stride == 1:
            rows = tf.matmul(tf.reshape(x, (-1, x.shape[-1])), tf.reshape(kernel, kernel.shape[2:]))
            return tf.reshape(add_bias(rows, bias), (-1, *x.shape[1:3], kernel.shape[-1]))
        return super().convolve(x, kernel, bias, stride, padding)

    def convolve_depthwise(self, x: Tensor, kernel: Tensor, bias: Tensor | None, stride: int, padding: str) -> Tensor:
        if (kernel.shape[0] > 3 or x.shape[1] < 3) and padding == "same":
            return add_bias(convolve_depthwise_with_native_gradient(x, kernel, stride), bias)
        return super().convolve_depthwise(x, kernel, bias, stride, padding)

    def apply_batch_norm(self, x: Tensor, gamma: Tensor, beta: Tensor, epsilon: float) -> tuple[Tensor, Tensor, Tensor]:
        return tf.compat.v1.nn.fused_batch_norm(x, gamma, beta, epsilon=epsilon)

    def add_bias_and_activate(self, rows: Tensor, bias: Tensor, activation: str | None) -> Tensor:
        """In XLA, since oneDNN's matrix product with a fused bias is up to a third slower than its plain one."""

        @tf.custom_gradient
        def activate(rows: Tensor, bias: Tensor) -> tuple[Tensor, Callable[[Tensor], tuple[Tensor, Tensor]]]:
            def backpropagate(upstream: Tensor) -> tuple[Tensor, Tensor]:
                gradient = backpropagate_gelu(rows, bias, upstream) if activation else upstream
                return gradient, tf.raw_ops.BiasAddGrad(out_backprop=gradient)

            return (compute_gelu if activation else add_compiled)(rows, bias), backpropagate

        return activate(rows, tf.convert_to_tensor(bias))

    def apply_layer_norm(self, x: Tensor, gamma: Tensor, beta: Tensor, epsilon: float) -> Tensor:
        @tf.custom_gradient
        def normalize(x: Tensor, gamma: Tensor, beta: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
            return compute_layer_norm(x, gamma, beta, epsilon), partial(backpropagate_layer_norm, x, gamma, epsilon)

        return normalize(x, tf.convert_to_tensor(gamma), tf.convert_to_tensor(beta))

    def activate_and_excite(self, x: Tensor, activation: str | None, se_weights: list[Tensor]) -> Tensor:
        if activation == "swish":
            return apply_swish_and_excite(x, *se_weights) if se_weights else swish(x)
        return super().activate_and_excite(x, activation, se_weights)
