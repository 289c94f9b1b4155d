"""Compiling the ops with either array library."""

from functools import cache

import numpy as np
import pytest

from tfmel.augmentation.array_ops import get_array_ops
from tfmel.augmentation.packing import pack_pixels, unpack_pixels

for_each_library = pytest.mark.parametrize("library", ["tensorflow", "jax"])


def import_jax():
    jax = pytest.importorskip("jax")
    jax.config.update("jax_platforms", "cpu")
    return jax


def import_tensorflow():
    pytest.importorskip("tensorflow")
    from tfmel.utils.tensorflow_loader import tf

    return tf


@cache
def compile_function(library, function):
    """Compile `function(xp, *arrays)` into a function of NumPy arrays."""
    if library == "jax":
        compiled = import_jax().jit(lambda *arrays: function(get_array_ops(library), *arrays))
    else:
        compiled = import_tensorflow().function(
            lambda *arrays: function(get_array_ops(library), *arrays), jit_compile=True, autograph=False
        )
    return lambda *arrays: np.asarray(compiled(*arrays))


def run_op(library, op, pixels, *parameters):
    """Run an op on packed images over uint8 `pixels`. The result is int, so that differences do not wrap."""
    compiled = compile_function(library, lambda xp, x, *rest: unpack_pixels(xp, op(xp, pack_pixels(xp, x), *rest)))
    result = compiled(np.asarray(pixels), *parameters)
    assert result.dtype == np.uint8
    return result.astype(int)


def run_policy(library, policy, pixels, seeds):
    return compile_function(library, policy.apply)(pixels, policy.sample_parameters(seeds))


def make_seeds(count):
    # RandomState's streams are frozen across NumPy releases.
    return np.random.RandomState(0).randint(2**62, size=(count, 2), dtype="int64")


def make_noise(*shape):
    return np.random.RandomState(0).randint(256, size=(*shape, 3), dtype="uint8")


def repeat_image(image, count):
    return np.repeat(np.asarray(image)[None], count, axis=0)
