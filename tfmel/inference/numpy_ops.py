"""`ArrayOps` on NumPy, which builds test-time views without importing a framework."""

from functools import reduce

import numpy as np

from tfmel.augmentation.array_ops import ArrayOps


def _gather(values: np.ndarray, indices: np.ndarray) -> np.ndarray:
    return np.stack([row.take(row_indices) for row, row_indices in zip(values, indices, strict=True)])


def _compute_histogram(bins: np.ndarray, bin_count: int) -> np.ndarray:
    return np.array([np.bincount(row[row >= 0], minlength=bin_count) for row in bins], "int32")


def _multiply_wide(values: np.ndarray, constant: int) -> tuple[np.ndarray, np.ndarray]:
    product = values.astype("uint64") * constant
    return (product >> 32).astype("uint32"), product.astype("uint32")


NUMPY_OPS = ArrayOps(
    abs=np.abs,
    arange=lambda count, dtype: np.arange(count, dtype=dtype),
    broadcast_to=np.broadcast_to,
    cast=lambda values, dtype: np.asarray(values).astype(dtype, copy=False),
    concatenate=np.concatenate,
    cumsum=np.cumsum,
    exp=np.exp,
    floor=np.floor,
    left_shift=np.left_shift,
    log=np.log,
    max=np.max,
    maximum=np.maximum,
    min=np.min,
    minimum=np.minimum,
    pad=np.pad,
    reshape=np.reshape,
    right_shift=np.right_shift,
    round=np.round,
    rsqrt=lambda values: 1 / np.sqrt(values),
    stack=np.stack,
    sum=np.sum,
    transpose=np.transpose,
    where=np.where,
    zeros_like=np.zeros_like,
    take=np.take,
    gather=_gather,
    histogram=_compute_histogram,
    multiply_wide=_multiply_wide,
    optimization_barrier=lambda values: values,
    switch=lambda index, branches: branches[index](),
    loop=lambda count, body, initial: reduce(lambda state, index: body(index, state), range(count), initial),
)
