"""The arithmetic of a network, in Keras ops that run on any backend and device."""

from typing import Any

from keras import ops

Tensor = Any  # the backend's tensor type


def apply_activation(x: Tensor, activation: str | None) -> Tensor:
    """Apply "swish", "gelu", "relu" or, for None, nothing."""
    if activation == "gelu":
        return ops.gelu(x, approximate=False)
    if activation == "swish":
        return x * ops.sigmoid(x)
    return ops.relu(x) if activation == "relu" else x


def compute_squeeze_excite(
    means: Tensor, reduce_kernel: Tensor, reduce_bias: Tensor, expand_kernel: Tensor, expand_bias: Tensor
) -> Tensor:
    """Return squeeze-and-excite's scale for each image and channel, from the channel `means`."""
    squeezed = apply_activation(ops.matmul(means, reduce_kernel) + reduce_bias, "swish")
    return ops.reshape(ops.sigmoid(ops.matmul(squeezed, expand_kernel) + expand_bias), (-1, 1, 1, means.shape[-1]))


class Kernels:
    """The operations that a device may implement differently. This class is the portable implementation."""

    def __init__(self, replicas: int = 1) -> None:
        # A tf.distribute replica sees only its part of a batch. JAX programs see the global batch, so there it is 1.
        self.replicas = replicas

    def get_inference_kernels(self) -> "Kernels":
        """Return the kernels for a convolution whose batch norm is folded."""
        return self

    def standardize(self, x: Tensor, mean: Tensor, scale: Tensor) -> Tensor:
        return (ops.cast(x, "float32") - mean) * scale

    def compute_moments(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return `x` centred over the batch and pixels, and its float32 mean (1, channels) and covariance."""
        rows, mean, covariance = self.compute_row_moments(ops.cast(ops.reshape(x, (-1, x.shape[-1])), "float32"))
        return ops.cast(ops.reshape(rows, (-1, *x.shape[1:])), x.dtype), mean, covariance

    def compute_row_moments(self, rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the centred rows, their mean and their covariance. The mean needs no gradient."""
        mean = ops.mean(rows, 0, keepdims=True)
        rows = rows - mean
        return rows, mean, ops.matmul(ops.transpose(rows), rows) / ops.cast(ops.shape(rows)[0], "float32")

    def convolve(self, x: Tensor, kernel: Tensor, bias: Tensor | None, stride: int, padding: str) -> Tensor:
        x = ops.conv(x, kernel, stride, padding, data_format="channels_last")
        return x if bias is None else x + bias

    def convolve_depthwise(self, x: Tensor, kernel: Tensor, bias: Tensor | None, stride: int, padding: str) -> Tensor:
        x = ops.depthwise_conv(x, kernel, stride, padding, data_format="channels_last")
        return x if bias is None else x + bias

    def apply_batch_norm(self, x: Tensor, gamma: Tensor, beta: Tensor, epsilon: float) -> tuple[Tensor, Tensor, Tensor]:
        """Batch norm in training. Returns the result, and the batch's mean and unbiased variance."""
        values = ops.cast(x, "float32")
        if self.replicas > 1:
            mean, variance = ops.moments(values, (0, 1, 2), synchronized=True)
        else:
            # Both sums come from one pass over the activations.
            mean = ops.mean(values, (0, 1, 2))
            variance = ops.relu(ops.mean(values * values, (0, 1, 2)) - mean * mean)
        scale = gamma * ops.rsqrt(variance + epsilon)
        return (
            ops.cast(values * scale + (beta - mean * scale), x.dtype),
            mean,
            unbias_variance(variance, x, self.replicas),
        )

    def apply_dense(self, x: Tensor, kernel: Tensor, bias: Tensor, activation: str | None) -> Tensor:
        """Multiply the channels of `x` by the matrix `kernel`, add `bias`, and apply "gelu" or nothing."""
        rows = ops.matmul(ops.reshape(x, (-1, x.shape[-1])), kernel)
        return ops.reshape(self.add_bias_and_activate(rows, bias, activation), (-1, *x.shape[1:3], kernel.shape[-1]))

    def add_bias_and_activate(self, rows: Tensor, bias: Tensor, activation: str | None) -> Tensor:
        return self.activate_and_excite(rows + bias, activation, [])

    def apply_layer_norm(self, x: Tensor, gamma: Tensor, beta: Tensor, epsilon: float) -> Tensor:
        values = ops.cast(x, "float32")
        centred = values - ops.mean(values, -1, keepdims=True)
        normalized = centred * ops.rsqrt(ops.mean(centred * centred, -1, keepdims=True) + epsilon)
        return ops.cast(normalized * gamma + beta, x.dtype)

    def apply_attention(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Scaled dot-product attention of tensors of shape (batch, heads, tokens, features)."""
        logits = ops.einsum("bhqd,bhkd->bhqk", query * query.shape[-1] ** -0.5, key)
        return ops.matmul(ops.cast(ops.softmax(ops.cast(logits, "float32")), value.dtype), value)

    def activate_and_excite(self, x: Tensor, activation: str | None, se_weights: list[Tensor]) -> Tensor:
        """Apply the activation, then squeeze-and-excite if `se_weights` holds its weights."""
        x = apply_activation(x, activation)
        return x * compute_squeeze_excite(ops.mean(x, (1, 2)), *se_weights) if se_weights else x


def unbias_variance(variance: Tensor, x: Tensor, replicas: int = 1) -> Tensor:
    """Apply Bessel's correction to a batch `variance` of `x`, as PyTorch does for its running variance."""
    count = ops.cast(ops.shape(x)[0] * x.shape[1] * x.shape[2], "float32") * replicas
    return variance * (count / ops.maximum(count - 1.0, 1.0))
