"""The ops' image format: int32 of shape (batch, side, side), with a pixel's three bytes in one word.

With a last axis of three, compiled loops do not vectorise. Packed, a geometric op moves a pixel with one gather, and a
colour op works on whole rows of each channel. Throughout the package `images` is packed and `pixels` is uint8 RGB.
"""

from collections.abc import Callable, Iterable

import numpy as np

from tfmel.augmentation.array_ops import Array, ArrayOps
from tfmel.augmentation.batching import is_single_image, store_if_single

GREY = 0x808080
CHANNEL_SHIFTS = (0, 8, 16)


def pack_pixels(xp: ArrayOps, pixels: Array) -> Array:
    """Convert uint8 of shape (batch, side, side, 3) to packed images."""
    return store_images(xp, merge_channels(xp, (pixels[..., channel] for channel in range(3))))


def unpack_pixels(xp: ArrayOps, images: Array) -> Array:
    """Convert packed images to uint8 of shape (batch, side, side, 3)."""
    words = xp.optimization_barrier(images)[..., None]
    return xp.cast(xp.right_shift(words, np.array(CHANNEL_SHIFTS, "int32")) & 255, "uint8")


def split_channels(xp: ArrayOps, images: Array, dtype: str = "float32") -> list[Array]:
    """Return red, green and blue, each from 0 to 255."""
    return [xp.cast(xp.right_shift(images, shift) & 255, dtype) for shift in CHANNEL_SHIFTS]


def merge_channels(xp: ArrayOps, channels: Iterable[Array]) -> Array:
    """Pack red, green and blue, each truncated and clipped to a byte."""
    red, green, blue = (xp.clip(xp.cast(channel, "int32"), 0, 255) for channel in channels)
    return store_if_single(xp, red + green * 0x100 + blue * 0x10000)


def map_channels(xp: ArrayOps, function: Callable[..., Array], *images: Array, dtype: str = "float32") -> Array:
    """Call `function` once a channel, with that channel of each of `images`, and pack the results."""
    return merge_channels(xp, map(function, *(split_channels(xp, words, dtype) for words in images)))


def store_images(xp: ArrayOps, images: Array) -> Array:
    """End the fusion after `merge_channels` at any batch size, before an op that reads each pixel several times."""
    return images if is_single_image(images) else xp.optimization_barrier(images)
