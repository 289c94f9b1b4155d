"""The `affine` and `strong` policies: one bilinear warp and one linear colour transform, with no per-image branch.

Only `sample_affine` reads the ranges, so changing them does not change the compiled program.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from tfmel.augmentation.array_ops import Array, ArrayOps
from tfmel.augmentation.batching import expand_scalars, unstack_scalars
from tfmel.augmentation.colour import LUMINANCE_WEIGHTS, compute_mean
from tfmel.augmentation.crop_policies import compute_crop_extents
from tfmel.augmentation.geometry import build_affine_matrices, compute_affine_coordinates
from tfmel.augmentation.packing import merge_channels, split_channels
from tfmel.augmentation.philox import sample_uniform
from tfmel.augmentation.warps import sample_bilinear

MAX_ROTATION_DEGREES = 180.0
FLIP_PROBABILITY = 0.5


class AffineRanges(NamedTuple):
    """The limits of a policy. Each colour factor is uniform within its distance of 1."""

    min_area: float
    max_area: float  # above 1 the image shrinks, within its mirrored borders
    log_aspect: float
    brightness: float
    channel_gain: float
    contrast: float
    saturation: float


RANGES = {
    "affine": AffineRanges(0.7, 1.0, 0.1, 0.15, 0.04, 0.15, 0.15),
    # Clinics differ in magnification, white balance and exposure by far more than one clinic's images do.
    "strong": AffineRanges(0.4, 1.6, 0.2, 0.25, 0.15, 0.35, 0.35),
}


def build_colour_parameters(gains: np.ndarray, contrast: np.ndarray, saturation: np.ndarray) -> dict[str, np.ndarray]:
    """Compose per-channel `gains` (n, 3), then `contrast` and `saturation` factors (n,), into one linear map.

    An output colour is `colour_matrix @ rgb + mean_weights @ mean_rgb`.
    """
    luminance = np.array(LUMINANCE_WEIGHTS, "float32") / 2**16
    saturation = expand_scalars(saturation)
    saturation_matrices = saturation * np.eye(3, dtype="float32") + (1 - saturation) * luminance
    return {
        "colour_matrix": saturation_matrices * (contrast[:, None] * gains)[:, None],
        "mean_weights": (1 - contrast[:, None]) * luminance * gains,
    }


def sample_affine(seeds: np.ndarray, ranges: AffineRanges = RANGES["affine"]) -> dict[str, np.ndarray]:
    """Sample the parameters of `apply_affine`."""
    uniform = sample_uniform(seeds, 12)
    signed = 2 * uniform - 1
    extents = compute_crop_extents(uniform[:, :2], ranges.min_area / ranges.max_area, ranges.log_aspect)
    extents *= math.sqrt(ranges.max_area)
    translations = signed[:, 2:4] * (1 - extents) / 2
    extents[uniform[:, 4] < FLIP_PROBABILITY, 0] *= -1
    matrices = build_affine_matrices(math.radians(MAX_ROTATION_DEGREES) * signed[:, 5], extents, translations)
    gains = (1 + ranges.brightness * signed[:, 6:7]) * (1 + ranges.channel_gain * signed[:, 7:10])
    contrast, saturation = 1 + ranges.contrast * signed[:, 10], 1 + ranges.saturation * signed[:, 11]
    return {"matrix": matrices} | build_colour_parameters(gains, contrast, saturation)


def _combine_channels(weights: Array, channels: list[Array]) -> Array:
    return sum(weight * channel for weight, channel in zip(unstack_scalars(weights), channels, strict=True))


def apply_affine(xp: ArrayOps, images: Array, parameters: Mapping[str, Array]) -> Array:
    """Warp with mirrored borders, then transform the colours, rounding once."""
    # Contrast is about the mean before the warp, so that the warp and the colour transform fuse into one pass.
    means = [compute_mean(xp, channel) for channel in split_channels(xp, images, "int32")]
    offset = _combine_channels(parameters["mean_weights"], means) + 0.5
    coordinates = compute_affine_coordinates(xp, images.shape[1], parameters["matrix"])
    channels = sample_bilinear(xp, images, coordinates, mirror=True)
    rows = (parameters["colour_matrix"][:, index] for index in range(3))
    return merge_channels(xp, (_combine_channels(row, channels) + offset for row in rows))
