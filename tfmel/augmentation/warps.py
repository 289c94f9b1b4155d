"""Smooth warps of packed images. Each is a map from every pixel to its source point, as in OpenCV's `remap`."""

import numpy as np

from tfmel.augmentation.array_ops import Array, ArrayOps
from tfmel.augmentation.batching import expand_scalars, store_if_single
from tfmel.augmentation.geometry import Coordinates, gather_pixels
from tfmel.augmentation.packing import merge_channels, split_channels

GRID_CELL_COUNT = 5
ELASTIC_KNOT_COUNT = 4


def sample_bilinear(xp: ArrayOps, images: Array, coordinates: Coordinates, mirror: bool) -> list[Array]:
    """Return unrounded red, green and blue at `coordinates`. Outside, the image is mirrored, or else black."""
    last = images.shape[1] - 1
    if mirror:
        x, y = (last - xp.abs(last - xp.abs(axis - 2 * last * xp.round(axis / (2 * last)))) for axis in coordinates)
    else:
        images, (x, y) = xp.pad(images, [[0, 0], [1, 1], [1, 1]]), (axis + 1 for axis in coordinates)
    side = images.shape[1]
    x, y = (store_if_single(xp, xp.clip(axis, 0.0, side - 1.0)) for axis in (x, y))
    left, top = (xp.minimum(xp.floor(axis), side - 2.0) for axis in (x, y))
    weight_x, weight_y = x - left, y - top
    # Stored, since a CPU does not vectorise a loop that contains a gather.
    top_left = store_if_single(xp, xp.cast(top, "int32") * side + xp.cast(left, "int32"))

    def interpolate(a: Array, b: Array, c: Array, d: Array) -> Array:
        upper, lower = a + weight_x * (b - a), c + weight_x * (d - c)
        return upper + weight_y * (lower - upper)

    corners = (gather_pixels(xp, images, top_left + offset) for offset in (0, 1, side, side + 1))
    return list(map(interpolate, *(split_channels(xp, corner) for corner in corners)))


def remap_images(xp: ArrayOps, images: Array, coordinates: Coordinates, mirror: bool) -> Array:
    """Return `sample_bilinear` rounded and packed."""
    return merge_channels(xp, (channel + 0.5 for channel in sample_bilinear(xp, images, coordinates, mirror)))


def compute_optical_coordinates(xp: ArrayOps, side: int, strengths: Array) -> Coordinates:
    """Model a lens whose first two radial coefficients are `strengths`, and whose focal length is `side`."""
    x = xp.arange(side, "float32") - side / 2
    y = x[:, None]
    squared_radius = (x * x + y * y) / side**2
    gain = 1 + expand_scalars(strengths) * squared_radius * (1 + squared_radius)
    return x * gain + side / 2, y * gain + side / 2


# The two functions below multiply and add, since an accelerator's matrix product has too little precision by default.


def compute_grid_coordinates(xp: ArrayOps, side: int, stretches: Array) -> Coordinates:
    """Stretch each band of columns, then of rows, by its factor in `stretches` of shape (batch, 2, cells)."""
    cell_size = side / GRID_CELL_COUNT
    overlaps = np.clip(np.arange(side)[:, None] - cell_size * np.arange(GRID_CELL_COUNT), 0, cell_size)
    positions = xp.sum(stretches[:, :, None] * overlaps.astype("float32"), axis=3)
    shape = (stretches.shape[0], side, side)
    return xp.broadcast_to(positions[:, 0, None], shape), xp.broadcast_to(positions[:, 1, :, None], shape)


def compute_elastic_coordinates(xp: ArrayOps, side: int, shifts: Array) -> Coordinates:
    """Interpolate a smooth field from `shifts` of shape (batch, 2, knots, knots), in fractions of the side."""
    distances = np.linspace(0, ELASTIC_KNOT_COUNT - 1, side) - np.arange(ELASTIC_KNOT_COUNT)[:, None]
    weights = np.exp(-2 * distances**2)
    weights = (weights / weights.sum(0)).astype("float32")
    rows = xp.sum(shifts[:, :, :, None] * weights[:, :, None], axis=2)
    shift_x, shift_y = (
        side * sum(rows[:, axis, :, knot, None] * weights[knot] for knot in range(ELASTIC_KNOT_COUNT))
        for axis in range(2)
    )
    positions = xp.arange(side, "float32")
    return positions + shift_x, positions[:, None] + shift_y
