"""Per-image values and per-image choices in a batch.

A static batch of one image, which tf.data passes on a CPU, runs the chosen branch alone. A larger batch computes every
branch and selects, which fuses into few kernels on an accelerator and never makes the host wait for an index.
"""

from collections.abc import Callable, Sequence
from typing import Any

from tfmel.augmentation.array_ops import Array, ArrayOps


def is_single_image(batch: Array) -> bool:
    """Return whether the static batch size is 1."""
    return bool(batch.shape[0] == 1)


def expand_scalars(values: Array) -> Array:
    """Reshape (batch,) to (batch, 1, 1), to broadcast over packed images."""
    return values[:, None, None]


def unstack_scalars(values: Array) -> list[Array]:
    """Split (batch, k) into k arrays of shape (batch, 1, 1)."""
    return [values[:, index, None, None] for index in range(values.shape[1])]


def store_if_single(xp: ArrayOps, values: Array) -> Array:
    """End the fusion for a single image, which fits in a CPU's cache, where short loops vectorise best."""
    return xp.optimization_barrier(values) if is_single_image(values) else values


def select_branch(xp: ArrayOps, indices: Array, branches: Sequence[Callable[[], Any]]) -> Any:
    """Return, for each image, the result of the branch that the int32 `indices` of shape (batch,) names.

    Each branch returns an array of shape (batch, side, side), or a tuple of them.
    """
    if is_single_image(indices):
        return xp.switch(indices[0], branches)

    def select(candidates: Sequence[Array]) -> Array:
        selected = candidates[0]
        for index, candidate in enumerate(candidates[1:], 1):
            selected = xp.where(expand_scalars(indices) == index, candidate, selected)
        # The next op may read each pixel several times.
        return xp.optimization_barrier(selected)

    results = [branch() for branch in branches]
    return tuple(map(select, zip(*results, strict=True))) if isinstance(results[0], tuple) else select(results)


def apply_where(xp: ArrayOps, enabled: Array, op: Callable[[Array], Array], images: Array) -> Array:
    """Apply `op` to the images for which the bool `enabled` of shape (batch,) is true."""
    return select_branch(xp, xp.cast(enabled, "int32"), [lambda: images, lambda: op(images)])
