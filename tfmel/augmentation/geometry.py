"""Ops that move the pixels of packed square images, each equal to Pillow's. Uncovered pixels become grey."""

import numpy as np

from tfmel.augmentation.array_ops import Array, ArrayOps
from tfmel.augmentation.batching import expand_scalars, is_single_image, store_if_single, unstack_scalars
from tfmel.augmentation.packing import GREY, map_channels, store_images

Coordinates = tuple[Array, Array]


def get_pixel_centres(xp: ArrayOps, side: int) -> Array:
    """Return 0.5, 1.5 and so on."""
    return xp.arange(side, "float32") + 0.5


def gather_pixels(xp: ArrayOps, images: Array, indices: Array) -> Array:
    """Return each image's pixels at the row-major int32 `indices`, which must be in range."""
    return store_if_single(xp, xp.gather(xp.reshape(images, (images.shape[0], -1)), indices))


def _clip_to_index(xp: ArrayOps, position: Array, side: int) -> Array:
    return xp.cast(xp.clip(position, 0.0, side - 1.0), "int32")


def build_affine_matrices(radians: np.ndarray, scales: np.ndarray, translations: np.ndarray) -> np.ndarray:
    """Return float32 (..., 2, 3) matrices that scale an output point by (x, y), rotate it, then translate it.

    The result is the source point. Both are relative to the image's centre, in units of its side.
    """
    cos, sin, scale_x, scale_y = np.cos(radians), np.sin(radians), scales[..., 0], scales[..., 1]
    entries = [cos * scale_x, -sin * scale_y, translations[..., 0], sin * scale_x, cos * scale_y, translations[..., 1]]
    return np.stack(entries, axis=-1, dtype="float32").reshape(*radians.shape, 2, 3)


def compute_affine_coordinates(xp: ArrayOps, side: int, matrices: Array, first_centre: float = 0.0) -> Coordinates:
    """Return each pixel's source point. `first_centre` is pixel 0's coordinate: 0 in OpenCV and 0.5 in Pillow."""
    middle = (side - 1) / 2
    offsets = xp.arange(side, "float32") - middle
    rows = (unstack_scalars(matrices[:, axis]) for axis in range(2))
    x, y = (a * offsets + b * offsets[:, None] + (side * c + (middle + first_centre)) for a, b, c in rows)
    return x, y


def warp_affine_nearest(xp: ArrayOps, images: Array, matrices: Array) -> Array:
    """Translate or rotate by matrices from `build_affine_matrices`, with nearest-neighbour sampling."""
    side = images.shape[1]
    x, y = compute_affine_coordinates(xp, side, matrices, first_centre=0.5)
    warped = gather_pixels(xp, images, _clip_to_index(xp, y, side) * side + _clip_to_index(xp, x, side))
    return xp.where((x >= 0) & (x < side) & (y >= 0) & (y < side), warped, GREY)


def shear_images(xp: ArrayOps, images: Array, slopes: Array, vertical: Array) -> Array:
    """Shear about the top left corner, bicubically: along y where `vertical`, and along x elsewhere.

    Each line moves as a whole, so four taps along it are enough.
    """
    side, vertical = images.shape[1], expand_scalars(vertical)
    positions = xp.arange(side, "float32")
    along, line = xp.where(vertical, positions[:, None], positions), xp.where(vertical, positions, positions[:, None])
    shift = expand_scalars(slopes) * (line + 0.5)
    t = shift - xp.floor(shift)
    line_start, stride = xp.cast(line, "int32") * xp.where(vertical, 1, side), xp.where(vertical, side, 1)
    taps = (_clip_to_index(xp, along + xp.floor(shift) + offset, side) for offset in (-1, 0, 1, 2))

    def interpolate(a: Array, b: Array, c: Array, d: Array) -> Array:
        return b + t * (c - a + t * (2 * (a - b) + c - d + t * (b - a - c + d)))

    sheared = map_channels(xp, interpolate, *(gather_pixels(xp, images, line_start + tap * stride) for tap in taps))
    source = along + 0.5 + shift
    return xp.where((source >= 0) & (source < side), sheared, GREY)


def _resize_axis(xp: ArrayOps, images: Array, axis: int, start: Array, length: Array, flip: Array) -> Array:
    """Enlarge a band of rows (axis 1) or columns (axis 2) to the whole image, bilinearly."""
    side = images.shape[1]
    centres = get_pixel_centres(xp, side)
    position = xp.where(flip, side - centres, centres) * length + start * side - 0.5
    position = xp.reshape(xp.clip(position, 0.0, side - 1.0), (-1, side, 1) if axis == 1 else (-1, 1, side))
    weight, first_line = position - xp.floor(position), xp.cast(position, "int32")

    def gather_lines(lines: Array) -> Array:
        if is_single_image(images):  # a CPU copies whole lines faster than it gathers their pixels
            return xp.take(images, xp.reshape(lines, (side,)), axis)
        across = xp.arange(side, "int32")
        return gather_pixels(xp, images, lines * side + across if axis == 1 else across[:, None] * side + lines)

    neighbours = map(gather_lines, (first_line, xp.minimum(first_line + 1, side - 1)))
    return map_channels(xp, lambda first, second: first + weight * (second - first) + 0.5, *neighbours)


def crop_and_flip(xp: ArrayOps, images: Array, corners: Array, extents: Array, flips: Array) -> Array:
    """Enlarge a box, in fractions of the side, to the whole image. Each argument's columns are x, then y."""
    images = store_images(xp, _resize_axis(xp, images, 2, corners[:, :1], extents[:, :1], flips[:, :1]))
    return _resize_axis(xp, images, 1, corners[:, 1:], extents[:, 1:], flips[:, 1:])


def transpose_images(xp: ArrayOps, images: Array) -> Array:
    """Swap rows and columns."""
    return xp.transpose(images, (0, 2, 1))


def orient_images(xp: ArrayOps, images: Array, views: Array) -> Array:
    """Apply one of the eight flips and transposes. View 0 is the identity, and view 1 the rotation by 180 degrees."""
    views = expand_scalars(views)
    images = xp.where((views % 2 == 1) ^ (views // 2 % 2 == 1), images[:, :, ::-1], images)
    images = xp.where(views % 2 == 1, images[:, ::-1], images)
    return xp.where(views >= 4, transpose_images(xp, images), images)
