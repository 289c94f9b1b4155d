"""Blurs, each equal to OpenCV's, and noise, on packed images. Every kernel is 5x5: a 3x3 one is padded with zeros."""

import math

import numpy as np

from tfmel.augmentation.array_ops import Array, ArrayOps
from tfmel.augmentation.batching import expand_scalars, unstack_scalars
from tfmel.augmentation.packing import map_channels, merge_channels, split_channels
from tfmel.augmentation.philox import generate_blocks

KERNEL_OFFSETS = np.arange(-2, 3, dtype="float32")
GAUSSIAN_ROWS = np.array([[0, 4, 8, 4, 0], [1, 4, 6, 4, 1]], "float32") / 16  # OpenCV's, for sizes 3 and 5
LANE_SHIFTS = (0, 10, 20)
LANE_ONES = sum(1 << shift for shift in LANE_SHIFTS)
BYTE_SUM_MEAN = 510
BYTE_SUM_DEVIATION = math.sqrt(4 * (256**2 - 1) / 12)


def build_gaussian_kernels(is_wide: np.ndarray) -> np.ndarray:
    """Return (n, 5, 5) kernels, of size 5 where `is_wide` and 3 elsewhere."""
    rows = GAUSSIAN_ROWS[is_wide.astype("int32")]
    return rows[:, :, None] * rows[:, None]


def build_motion_kernels(is_wide: np.ndarray, radians: np.ndarray) -> np.ndarray:
    """Return (n, 5, 5) kernels, each a line through the centre that is one pixel thick."""
    x, y = KERNEL_OFFSETS, KERNEL_OFFSETS[:, None]
    cos, sin = expand_scalars(np.cos(radians)), expand_scalars(np.sin(radians))
    on_line = abs(x * sin - y * cos) <= np.maximum(abs(cos), abs(sin)) / 2
    kernels = (on_line & (expand_scalars(is_wide) | (np.maximum(abs(x), abs(y)) < 2))).astype("float32")
    return kernels / kernels.sum((1, 2), keepdims=True)


def _slice_window(padded: Array, size: int) -> list[Array]:
    side = padded.shape[1] - size + 1
    return [padded[:, y : y + side, x : x + side] for y in range(size) for x in range(size)]


def convolve_images(xp: ArrayOps, images: Array, kernels: Array) -> Array:
    """Filter each image with its own 5x5 kernel, mirroring the borders."""
    weights = unstack_scalars(xp.reshape(kernels, (-1, 25)))
    window = _slice_window(xp.pad(images, [[0, 0], [2, 2], [2, 2]], "reflect"), 5)
    return map_channels(xp, lambda *values: sum(v * w for v, w in zip(values, weights, strict=True)) + 0.5, *window)


def apply_median_blur(xp: ArrayOps, images: Array, size: int) -> Array:
    """Take each channel's median over a window of odd `size`, replicating the borders.

    The median is found bit by bit, for the three channels at once, each in its own 10-bit lane of a word.
    """
    radius = size // 2
    padded = xp.concatenate([images[:, :1]] * radius + [images] + [images[:, -1:]] * radius, 1)
    padded = xp.concatenate([padded[:, :, :1]] * radius + [padded] + [padded[:, :, -1:]] * radius, 2)
    lanes = (padded & 0xFF) + (padded & 0xFF00) * 4 + (padded & 0xFF0000) * 16 + 256 * LANE_ONES

    def resolve_bit(iteration: Array, median: Array) -> Array:
        # Subtracting leaves a lane's ninth bit set exactly where the neighbour is at least the candidate.
        bit = 7 - iteration
        candidate = median | xp.left_shift(LANE_ONES, bit)
        counts = sum(xp.right_shift(words - candidate, 8) & LANE_ONES for words in _slice_window(lanes, size))
        is_majority = xp.right_shift(counts + (255 - size**2 // 2) * LANE_ONES, 8) & LANE_ONES
        return median | xp.left_shift(is_majority, bit)

    median = xp.loop(8, resolve_bit, xp.zeros_like(images))
    return merge_channels(xp, (xp.right_shift(median, shift) & 255 for shift in LANE_SHIFTS))


def add_noise(xp: ArrayOps, images: Array, deviations: Array, states: Array) -> Array:
    """Add nearly normal noise to each channel. `states` is from `philox.derive_states`."""
    batch_size, side = images.shape[:2]
    value_count = 3 * side * side
    state_words = [states[:, index, None] for index in range(4)]
    blocks = generate_blocks(state_words, xp.arange(-(-value_count // 4), "uint32"), xp.multiply_wide)
    words = xp.reshape(xp.optimization_barrier(xp.stack(blocks, 2)), (batch_size, -1))[:, :value_count]
    words = xp.reshape(words, (batch_size, 3, side, side))
    scale = expand_scalars(deviations / BYTE_SUM_DEVIATION)

    def compute_noise(channel: int) -> Array:
        # The sum of four random bytes is close to normal, at a fraction of the cost of a normal variate.
        total = sum(xp.right_shift(words[:, channel], shift) & 255 for shift in (0, 8, 16, 24))
        return xp.cast(xp.cast(total, "int32") - BYTE_SUM_MEAN, "float32") * scale

    channels = split_channels(xp, images)
    return merge_channels(xp, (value + compute_noise(index) + 0.5 for index, value in enumerate(channels)))
