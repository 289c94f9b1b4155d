"""Asserts that `JaxKernels` computes the values and gradients of the portable `Kernels`. Needs the JAX backend."""

from functools import partial

import numpy as np

from tfmel.distribute.devices import select_devices

_ = select_devices("cpu", "jax").strategy

import jax  # noqa: E402 - after the backend is chosen
import keras  # noqa: E402

from tfmel.models.efficientnet import build_inverted_residual  # noqa: E402
from tfmel.models.jax_kernels import JaxKernels  # noqa: E402
from tfmel.models.kernels import Kernels  # noqa: E402
from tfmel.models.layers import Block  # noqa: E402


def differentiate(function, *arguments):
    """Return the output of `function`, and its gradients under fixed random cotangents, as one float32 list."""

    def compute(*arguments):
        output, backpropagate = jax.vjp(function, *arguments)
        cotangent = np.random.default_rng(1).normal(size=output.shape).astype(output.dtype)
        return output, backpropagate(cotangent)

    return [np.asarray(leaf, "float32") for leaf in jax.tree.leaves(jax.jit(compute)(*arguments))]


def compute_error(actual, expected):
    return max(np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in zip(actual, expected, strict=True))


def differentiate_block(kernels, dtype):
    block, rng = Block(build_inverted_residual("block", 8, 8, 4, 3, 1), kernels), np.random.default_rng(0)
    x = rng.normal(1, 1, (4, 12, 12, 8)).astype("float32")
    weights = [rng.normal(0.2, 0.4, weight.shape).astype("float32") for weight in block.trainable_weights]

    def call_block(x, weights):
        with keras.StatelessScope(list(zip(block.trainable_weights, weights, strict=True))):
            return block(x.astype(dtype), training=True)

    return differentiate(call_block, x, weights)


def differentiate_strided_depthwise(kernels, side, kernel_side):
    rng, shapes = np.random.default_rng(0), ((2, side, side, 4), (kernel_side, kernel_side, 4, 1))
    convolve = partial(kernels.convolve_depthwise, bias=None, stride=2, padding="same")
    return differentiate(convolve, *(rng.normal(size=shape).astype("float32") for shape in shapes))


for sides in ((8, 3), (7, 3), (8, 5), (9, 5), (1, 5)):
    actual, expected = (differentiate_strided_depthwise(kernels, *sides) for kernels in (JaxKernels(), Kernels()))
    assert compute_error(actual, expected) < 1e-5, sides

expected = differentiate_block(Kernels(), "float32")
assert compute_error(differentiate_block(JaxKernels(), "float32"), expected) < 1e-3
errors = [compute_error(differentiate_block(kernels, "bfloat16"), expected) for kernels in (JaxKernels(), Kernels())]
assert errors[0] < 2 * errors[1] < 0.5, errors
