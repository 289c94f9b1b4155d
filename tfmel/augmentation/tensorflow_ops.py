"""`ArrayOps` on TensorFlow, for use inside `tf.function(jit_compile=True)`."""

from collections.abc import Callable

from tfmel.augmentation.array_ops import Array, ArrayOps
from tfmel.utils.tensorflow_loader import tf


def _add_row_offsets(indices: Array, row_length: int) -> Array:
    offsets = tf.range(indices.shape[0]) * row_length
    return indices + tf.reshape(offsets, [-1] + [1] * (len(indices.shape) - 1))


def _gather(values: Array, indices: Array) -> Array:
    # With `batch_dims`, XLA would build a second index for every element.
    return tf.gather(tf.reshape(values, [-1]), _add_row_offsets(indices, values.shape[1]))


def _compute_histogram(bins: Array, bin_count: int) -> Array:
    segments = tf.where(bins < 0, -1, _add_row_offsets(bins, bin_count))
    counts = tf.math.unsorted_segment_sum(tf.ones_like(bins), segments, bins.shape[0] * bin_count)
    return tf.reshape(counts, (-1, bin_count))


def _multiply_wide(values: Array, constant: int) -> tuple[Array, Array]:
    product = tf.cast(values, tf.uint64) * constant
    return tf.cast(tf.bitwise.right_shift(product, 32), tf.uint32), tf.cast(product, tf.uint32)


def _add_optimization_barrier(values: Array) -> Array:
    # TensorFlow has no public name for this op.
    from tensorflow.compiler.tf2xla.python.xla import optimization_barrier

    return optimization_barrier(values)[0]


def _run_loop(count: int, body: Callable[[Array, Array], Array], initial: Array) -> Array:
    return tf.while_loop(
        lambda index, _: index < count, lambda index, state: (index + 1, body(index, state)), (0, initial)
    )[1]


TENSORFLOW_OPS = ArrayOps(
    abs=tf.abs,
    arange=lambda count, dtype: tf.cast(tf.range(count), dtype),
    broadcast_to=tf.broadcast_to,
    cast=tf.cast,
    concatenate=tf.concat,
    cumsum=tf.cumsum,
    exp=tf.exp,
    floor=tf.floor,
    left_shift=tf.bitwise.left_shift,
    log=tf.math.log,
    max=tf.reduce_max,
    maximum=tf.maximum,
    min=tf.reduce_min,
    minimum=tf.minimum,
    pad=tf.pad,
    reshape=tf.reshape,
    right_shift=tf.bitwise.right_shift,
    round=tf.round,
    rsqrt=tf.math.rsqrt,
    stack=tf.stack,
    sum=tf.reduce_sum,
    transpose=tf.transpose,
    where=tf.where,
    zeros_like=tf.zeros_like,
    take=lambda values, indices, axis: tf.gather(values, indices, axis=axis),
    gather=_gather,
    histogram=_compute_histogram,
    multiply_wide=_multiply_wide,
    optimization_barrier=_add_optimization_barrier,
    switch=tf.switch_case,
    loop=_run_loop,
)
