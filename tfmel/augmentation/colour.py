"""Ops that change the values of packed images, each equal to Pillow's. Parameters have one row an image."""

from tfmel.augmentation.array_ops import Array, ArrayOps
from tfmel.augmentation.batching import expand_scalars, is_single_image, unstack_scalars
from tfmel.augmentation.packing import GREY, map_channels, split_channels

LUMINANCE_WEIGHTS = (19595, 38470, 7471)  # ITU-R 601, in units of 2**-16


def _interpolate(xp: ArrayOps, base: Array, images: Array, factors: Array) -> Array:
    """Go from the grey level `base` at factor 0, through the image at 1, and beyond."""
    factors = expand_scalars(factors)
    return map_channels(xp, lambda value: base + factors * (value - base) + 0.5, images)


def compute_luminance(xp: ArrayOps, images: Array) -> Array:
    """Return int32 grey levels."""
    channels = split_channels(xp, images, "int32")
    return xp.right_shift(sum(w * c for w, c in zip(LUMINANCE_WEIGHTS, channels, strict=True)) + 0x8000, 16)


def compute_mean(xp: ArrayOps, levels: Array) -> Array:
    """Return each image's mean int32 level, as float32 of shape (batch, 1, 1)."""
    # An integer sum does not depend on the order of reduction, which varies with the device and the batch size.
    total = xp.sum(xp.cast(levels, "uint32"), axis=(1, 2), keepdims=True)
    return xp.cast(total, "float32") / (levels.shape[1] * levels.shape[2])


def adjust_brightness(xp: ArrayOps, images: Array, factors: Array) -> Array:
    """Interpolate from black."""
    return _interpolate(xp, 0.0, images, factors)


def adjust_saturation(xp: ArrayOps, images: Array, factors: Array) -> Array:
    """Interpolate from each pixel's luminance, as `ImageEnhance.Color` does."""
    return _interpolate(xp, xp.cast(compute_luminance(xp, images), "float32"), images, factors)


def adjust_contrast(xp: ArrayOps, images: Array, factors: Array) -> Array:
    """Interpolate from the image's mean luminance."""
    return _interpolate(xp, xp.floor(compute_mean(xp, compute_luminance(xp, images)) + 0.5), images, factors)


def adjust_sharpness(xp: ArrayOps, images: Array, factors: Array) -> Array:
    """Interpolate from a 3x3 smoothing. The outermost pixels are unchanged."""
    side, factors = images.shape[1], expand_scalars(factors)

    def sharpen(*window: Array) -> Array:
        smooth = xp.floor((sum(window) + 4 * window[4]) / 13 + 0.5)
        return smooth + factors * (window[4] - smooth) + 0.5

    window = (images[:, y : y + side - 2, x : x + side - 2] for y in range(3) for x in range(3))
    sharpened = xp.pad(map_channels(xp, sharpen, *window), [[0, 0], [1, 1], [1, 1]])
    positions = xp.arange(side, "int32")
    is_inner = (positions > 0) & (positions < side - 1)
    return xp.where(is_inner[:, None] & is_inner, sharpened, images)


def invert_colours(images: Array) -> Array:
    """Subtract each level from 255."""
    return images ^ 0xFFFFFF


def solarize_colours(xp: ArrayOps, images: Array, thresholds: Array) -> Array:
    """Invert the levels from the threshold, rounded down, upwards."""
    thresholds = expand_scalars(xp.floor(thresholds))
    return map_channels(xp, lambda value: xp.where(value < thresholds, value, 255 - value), images)


def posterize_colours(xp: ArrayOps, images: Array, bit_counts: Array) -> Array:
    """Keep each level's highest bits. `bit_counts` is rounded down."""
    masks = 256 - xp.left_shift(1, 8 - xp.cast(bit_counts, "int32"))
    return images & expand_scalars(masks * 0x010101)


def apply_autocontrast(xp: ArrayOps, images: Array) -> Array:
    """Stretch each channel to the full range."""

    def stretch(value: Array) -> Array:
        low, high = xp.min(value, axis=(1, 2), keepdims=True), xp.max(value, axis=(1, 2), keepdims=True)
        return xp.where(high > low, (value - low) * (255 / xp.maximum(high - low, 1.0)) + 1e-3, value)

    return map_channels(xp, stretch, images)


def compute_histograms(xp: ArrayOps, bins: Array, bin_count: int, enabled: Array) -> Array:
    """Count each image's `bins`. An image that is not `enabled` may get zeros, which saves a GPU its atomic adds."""
    return xp.histogram(bins if is_single_image(bins) else xp.where(expand_scalars(enabled), bins, -1), bin_count)


def equalize_histogram(xp: ArrayOps, images: Array, enabled: Array) -> Array:
    """Equalise each channel. The result is valid for the `enabled` images alone."""

    def equalize(value: Array) -> Array:
        counts = compute_histograms(xp, value, 256, enabled)
        darker_counts = xp.cumsum(counts, axis=1) - counts
        # Pillow distributes all pixels but those of the brightest level present.
        step = xp.max(xp.where(counts > 0, darker_counts, 0), axis=1, keepdims=True) // 255
        table = xp.where(step > 0, (darker_counts + step // 2) // xp.maximum(step, 1), xp.arange(256, "int32"))
        return xp.gather(xp.optimization_barrier(table), value)

    return map_channels(xp, equalize, images, dtype="int32")


def apply_cutout(xp: ArrayOps, images: Array, sizes: Array, centres: Array, fill: int = GREY) -> Array:
    """Fill one square. `sizes` (batch,) and the (x, y) `centres` are fractions of the side."""
    side = images.shape[1]
    length, positions = expand_scalars(sizes * side), xp.arange(side, "float32")

    def compute_mask(position: Array, centre: Array) -> Array:
        start = xp.floor(xp.maximum(centre * side - length / 2, 0.0))
        return (position >= start) & (position < xp.floor(start + length))

    centre_x, centre_y = unstack_scalars(centres)
    return xp.where(compute_mask(positions[:, None], centre_y) & compute_mask(positions, centre_x), fill, images)
