"""`ArrayOps` on JAX. Gathers and scatters go through `vmap`, so that they shard along the batch axis."""

import jax
import jax.numpy as jnp
import numpy as np

from tfmel.augmentation.array_ops import Array, ArrayOps


def _take(values: Array, indices: Array, axis: int = 0) -> Array:
    # XLA's gather clips by itself. The default mode adds a bounds check and a select.
    return jnp.take(values, indices, axis, mode="clip")


def _compute_histogram(bins: Array, bin_count: int) -> Array:
    count_row = jax.vmap(lambda row: jax.ops.segment_sum(jnp.ones_like(row), row, bin_count))
    return count_row(bins.reshape(len(bins), -1))


def _multiply_wide(values: Array, constant: int) -> tuple[Array, Array]:
    # JAX has no uint64 by default, so the high word is summed from 16-bit limbs.
    constant_high, constant_low = map(np.uint32, divmod(constant, 2**16))
    high, low = values >> 16, values & 0xFFFF
    first = high * constant_low + (low * constant_low >> 16)
    second = low * constant_high + (first & 0xFFFF)
    return high * constant_high + (first >> 16) + (second >> 16), values * np.uint32(constant)


JAX_OPS = ArrayOps(
    abs=jnp.abs,
    arange=lambda count, dtype: jnp.arange(count, dtype=dtype),
    broadcast_to=jnp.broadcast_to,
    cast=jnp.astype,
    concatenate=jnp.concatenate,
    cumsum=jnp.cumsum,
    exp=jnp.exp,
    floor=jnp.floor,
    left_shift=jnp.left_shift,
    log=jnp.log,
    max=jnp.max,
    maximum=jnp.maximum,
    min=jnp.min,
    minimum=jnp.minimum,
    pad=jnp.pad,
    reshape=jnp.reshape,
    right_shift=jnp.right_shift,
    round=jnp.round,
    rsqrt=jax.lax.rsqrt,
    stack=jnp.stack,
    sum=jnp.sum,
    transpose=jnp.transpose,
    where=jnp.where,
    zeros_like=jnp.zeros_like,
    take=_take,
    gather=jax.vmap(_take),
    histogram=_compute_histogram,
    multiply_wide=_multiply_wide,
    optimization_barrier=jax.lax.optimization_barrier,
    switch=jax.lax.switch,
    loop=lambda count, body, initial: jax.lax.fori_loop(0, count, body, initial),
)
