"""The array operations that the image ops use, so that each op is written once for TensorFlow and JAX."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, Literal

Array = Any
ArrayLibrary = Literal["jax", "tensorflow"]


@dataclass(frozen=True, eq=False)
class ArrayOps:
    """A namespace over one array library, conventionally named `xp`.

    Arithmetic, comparisons, `&`, `|`, `^` and slicing use the arrays' own operators. Functions without a comment follow
    NumPy's semantics for positional arguments and `axis`. A dtype is given by its name.
    """

    abs: Callable[..., Array]
    arange: Callable[[int, str], Array]
    broadcast_to: Callable[..., Array]
    cast: Callable[[Array, str], Array]
    concatenate: Callable[..., Array]
    cumsum: Callable[..., Array]
    exp: Callable[..., Array]
    floor: Callable[..., Array]
    left_shift: Callable[..., Array]
    log: Callable[..., Array]
    max: Callable[..., Array]
    maximum: Callable[..., Array]
    min: Callable[..., Array]
    minimum: Callable[..., Array]
    pad: Callable[..., Array]
    reshape: Callable[..., Array]
    right_shift: Callable[..., Array]
    round: Callable[..., Array]
    rsqrt: Callable[..., Array]
    stack: Callable[..., Array]
    sum: Callable[..., Array]
    transpose: Callable[..., Array]
    where: Callable[..., Array]
    zeros_like: Callable[..., Array]
    # (values, indices, axis): `np.take`, for indices in range.
    take: Callable[[Array, Array, int], Array]
    # (values, indices): `values[i][indices[i]]` for each row i of a 2-D `values`, for indices in range.
    gather: Callable[[Array, Array], Array]
    # (bins, bin_count): int32 counts of shape (batch, bin_count). Negative bins are not counted.
    histogram: Callable[[Array, int], Array]
    # (uint32 array, constant): the high and low 32 bits of the 64-bit product.
    multiply_wide: Callable[[Array, int], tuple[Array, Array]]
    # Makes XLA store an array, instead of recomputing it inside each fusion that reads it.
    optimization_barrier: Callable[[Array], Array]
    # (scalar index, branches): runs that branch alone.
    switch: Callable[[Array, Sequence[Callable[[], Any]]], Any]
    # (count, body, initial): `state = body(index, state)` for each index below count, tracing body once.
    loop: Callable[[int, Callable[[Array, Array], Array], Array], Array]

    def clip(self, values: Array, low: Array, high: Array) -> Array:
        """Limit `values` to the range from `low` to `high`."""
        return self.minimum(self.maximum(values, low), high)


@cache
def get_array_ops(library: ArrayLibrary) -> ArrayOps:
    """Return the namespace for `library`, importing that library alone."""
    if library == "jax":
        from tfmel.augmentation.jax_ops import JAX_OPS

        return JAX_OPS
    if library == "tensorflow":
        from tfmel.augmentation.tensorflow_ops import TENSORFLOW_OPS

        return TENSORFLOW_OPS
    raise ValueError(f"library must be 'jax' or 'tensorflow', got {library!r}")
