"""Dermoscopy artefacts drawn onto packed images: hair, and the instrument's round frame."""

import math

import numpy as np

from tfmel.augmentation.array_ops import Array, ArrayOps
from tfmel.augmentation.batching import expand_scalars, store_if_single, unstack_scalars
from tfmel.augmentation.geometry import get_pixel_centres
from tfmel.augmentation.packing import merge_channels, split_channels
from tfmel.augmentation.philox import sample_uniform

MAX_STRAND_COUNT = 5
HAIR_TINT = (1.0, 0.75, 0.6)  # a brown, multiplied by the shade
MIN_FRAME_RADIUS, FRAME_RADIUS_RANGE = 0.49, 0.07


def sample_hair(seeds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the `strands` and `shades` of `draw_hair`, for one to five strands an image."""
    uniform = sample_uniform(seeds, (MAX_STRAND_COUNT + 1) * 7).reshape(len(seeds), MAX_STRAND_COUNT + 1, 7)
    strand_counts, shades = np.floor(1 + MAX_STRAND_COUNT * uniform[:, -1, :1]), 10 + 50 * uniform[:, -1, 1]
    centre_x, centre_y, angle, quadratic, cubic, length, width = np.moveaxis(uniform[:, :-1], 2, 0)
    thickness = np.where(np.arange(MAX_STRAND_COUNT) < strand_counts, 0.004 + 0.006 * width, 0)
    direction = np.cos(math.pi * angle), np.sin(math.pi * angle)
    curve = 1.6 * (quadratic - 0.5), 2 * (cubic - 0.5)
    return np.stack([centre_x, centre_y, *direction, *curve, 0.25 + 0.45 * length, thickness], axis=2), shades


def draw_hair(xp: ArrayOps, images: Array, strands: Array, shades: Array) -> Array:
    """Draw dark strands, each a segment of a cubic curve. A strand of thickness 0 is invisible."""
    side = images.shape[1]
    positions = get_pixel_centres(xp, side) / side
    alpha = 0.0
    for index in range(MAX_STRAND_COUNT):
        centre_x, centre_y, cos, sin, quadratic, cubic, half_length, thickness = unstack_scalars(strands[:, index])
        x, y = positions - centre_x, positions[:, None] - centre_y
        along, across = cos * x + sin * y, cos * y - sin * x
        slope = along * (2 * quadratic + 3 * cubic * along)
        distance = side * xp.abs(across - along * along * (quadratic + cubic * along)) * xp.rsqrt(1 + slope * slope)
        # A strand thinner than a pixel is fainter, and each fades out towards its ends.
        opacity = xp.clip(side * thickness / 2 + 0.5 - distance, 0.0, xp.minimum(side * thickness, 0.9))
        alpha = xp.maximum(opacity * xp.clip((half_length - xp.abs(along)) * 10, 0.0, 1.0), alpha)
    alpha, shades = store_if_single(xp, alpha), expand_scalars(shades)
    channels = zip(split_channels(xp, images), HAIR_TINT, strict=True)
    return merge_channels(xp, (value + alpha * (shades * tint - value) + 0.5 for value, tint in channels))


def draw_frame(xp: ArrayOps, images: Array, radii: Array) -> Array:
    """Blacken the pixels outside a centred disc. `radii` are fractions of the side, so 1 changes nothing."""
    offsets = get_pixel_centres(xp, images.shape[1]) / images.shape[1] - 0.5
    squares = offsets * offsets
    return xp.where(squares + squares[:, None] <= expand_scalars(radii * radii), images, 0)
