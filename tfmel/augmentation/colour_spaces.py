"""Ops in HSV and CIELAB on packed images, each equal to OpenCV's."""

import numpy as np

from tfmel.augmentation.array_ops import Array, ArrayOps
from tfmel.augmentation.batching import expand_scalars, store_if_single, unstack_scalars
from tfmel.augmentation.colour import compute_histograms
from tfmel.augmentation.packing import merge_channels, split_channels

CLAHE_TILE_COUNT = 8  # along each axis
# Linear sRGB to XYZ, with each row divided by the D65 white.
RGB_TO_XYZ = np.array([[0.412453, 0.357580, 0.180423], [0.212671, 0.715160, 0.072169], [0.019334, 0.119193, 0.950227]])
RGB_TO_XYZ /= RGB_TO_XYZ.sum(1, keepdims=True)
_LEVELS = np.arange(256) / 255
SRGB_TO_LINEAR = np.where(_LEVELS > 0.04045, ((_LEVELS + 0.055) / 1.055) ** 2.4, _LEVELS / 12.92).astype("float32")


def shift_hsv(xp: ArrayOps, images: Array, shifts: Array) -> Array:
    """Add `shifts` (batch, 3) to hue, saturation and value, in OpenCV's units: hue runs to 180, the others to 255."""
    hue_shift, saturation_shift, value_shift = unstack_scalars(shifts)
    red, green, blue = split_channels(xp, images)
    value = xp.maximum(xp.maximum(red, green), blue)
    chroma = value - xp.minimum(xp.minimum(red, green), blue)
    sextant = xp.where(
        value == red, green - blue, xp.where(value == green, blue - red + 2 * chroma, red - green + 4 * chroma)
    )
    sextant = sextant / xp.maximum(chroma, 1.0) + hue_shift / 30
    # Grey has no hue, so it stays unsaturated.
    saturation = xp.where(chroma > 0, xp.clip(chroma / xp.maximum(value, 1.0) + saturation_shift / 255, 0.0, 1.0), 0.0)
    value = xp.clip(value + value_shift, 0.0, 255.0)

    def compute_channel(offset: int) -> Array:
        phase = sextant + offset - 6 * xp.floor((sextant + offset) / 6)
        return value * (1 - saturation * xp.clip(xp.minimum(phase, 4 - phase), 0.0, 1.0)) + 0.5

    return merge_channels(xp, map(compute_channel, (5, 3, 1)))


def _multiply_matrix(matrix: np.ndarray, channels: list[Array]) -> list[Array]:
    return [sum(float(weight) * channel for weight, channel in zip(row, channels, strict=True)) for row in matrix]


def _compute_power(xp: ArrayOps, base: Array, exponent: float) -> Array:
    return xp.exp(exponent * xp.log(xp.maximum(base, 1e-6)))  # unlike `pow`, these two vectorise on a CPU


def apply_clahe(xp: ArrayOps, images: Array, clip_limits: Array, enabled: Array) -> Array:
    """Equalise CIELAB's lightness tile by tile, keeping a and b. The result is valid for the `enabled` images alone."""
    linear = [xp.take(SRGB_TO_LINEAR, channel, 0) for channel in split_channels(xp, images, "int32")]
    roots = [
        store_if_single(xp, xp.where(x > 0.008856, _compute_power(xp, x, 1 / 3), 7.787 * x + 16 / 116))
        for x in _multiply_matrix(RGB_TO_XYZ, linear)
    ]
    lightness = xp.optimization_barrier(xp.clip(xp.cast((116 * roots[1] - 16) * 2.55 + 0.5, "int32"), 0, 255))
    change = store_if_single(xp, (equalize_tiles(xp, lightness, clip_limits, enabled) / 2.55 + 16) / 116 - roots[1])
    xyz = [xp.where((f := root + change) > 0.206893, f * f * f, (f - 16 / 116) / 7.787) for root in roots]
    linear = _multiply_matrix(np.linalg.inv(RGB_TO_XYZ), xyz)
    srgb = (xp.where(x > 0.0031308, 1.055 * _compute_power(xp, x, 1 / 2.4) - 0.055, 12.92 * x) for x in linear)
    return merge_channels(xp, (255 * channel + 0.5 for channel in srgb))


def _build_tile_tables(xp: ArrayOps, counts: Array, clip_limits: Array, tile_area: int) -> Array:
    """Turn (batch, tiles, 256) histograms into lookup tables of shape (batch, tiles * 256)."""
    # Counts above the limit are redistributed evenly, and the remainder at regular steps from level 0.
    max_count = expand_scalars(xp.maximum(xp.cast(clip_limits * tile_area / 256, "int32"), 1))
    excess = xp.sum(xp.maximum(counts - max_count, 0), axis=2, keepdims=True)
    levels, remainder = xp.arange(256, "int32"), excess % 256
    step = 256 // xp.maximum(remainder, 1)
    extra = xp.cast((levels % step == 0) & (levels // step < remainder), "int32")
    counts = xp.minimum(counts, max_count) + excess // 256 + extra
    tables = xp.round(xp.cast(xp.cumsum(counts, axis=2), "float32") * (255 / tile_area))
    return xp.optimization_barrier(xp.reshape(tables, (counts.shape[0], -1)))


def equalize_tiles(xp: ArrayOps, levels: Array, clip_limits: Array, enabled: Array) -> Array:
    """Apply CLAHE to int32 grey `levels` of shape (batch, side, side), returning unrounded float32."""
    batch_size, side = levels.shape[:2]
    tile_size = -(-side // CLAHE_TILE_COUNT)
    padding = tile_size * CLAHE_TILE_COUNT - side
    tiles = np.arange(side + padding, dtype="int32") // tile_size

    def compute_bins(values: Array, tile_rows: np.ndarray, tile_columns: np.ndarray) -> Array:
        return values + tile_rows[:, None] * (CLAHE_TILE_COUNT * 256) + tile_columns * 256

    bins = compute_bins(xp.pad(levels, [[0, 0], [0, padding], [0, padding]], "reflect"), tiles, tiles)
    counts = compute_histograms(xp, bins, CLAHE_TILE_COUNT**2 * 256, enabled)
    tables = _build_tile_tables(xp, xp.reshape(counts, (batch_size, -1, 256)), clip_limits, tile_size**2)

    position = np.arange(side) / tile_size - 0.5
    fraction = (position % 1).astype("float32")
    neighbours = [
        (np.clip(np.floor(position) + offset, 0, CLAHE_TILE_COUNT - 1).astype("int32"), weight)
        for offset, weight in enumerate((1 - fraction, fraction))
    ]
    return sum(
        xp.gather(tables, compute_bins(levels, rows, columns)) * row_weight[:, None] * column_weight
        for rows, row_weight in neighbours
        for columns, column_weight in neighbours
    )
