"""The `winner` policy: the training transform of the contest's winners (arXiv 2010.05351)."""

import math
from collections.abc import Callable, Mapping

import numpy as np

from tfmel.augmentation import blur, colour, colour_spaces, geometry, warps
from tfmel.augmentation.array_ops import Array, ArrayOps
from tfmel.augmentation.batching import apply_where, expand_scalars, select_branch
from tfmel.augmentation.packing import map_channels, store_images
from tfmel.augmentation.philox import derive_states, sample_uniform

# Seeds depend on the order.
STEP_PROBABILITIES = {
    "brightness": 0.75,
    "contrast": 0.75,
    "blur": 0.7,
    "distortion": 0.7,
    "clahe": 0.7,
    "hsv": 0.5,
    "shift_scale_rotate": 0.85,
    "cutout": 0.7,
}
CUTOUT_SIZE, MAX_ELASTIC_SHIFT = 0.375, 0.08
MAX_HSV_SHIFTS = np.array([10, 20, 10], "float32")


def build_shift_scale_rotate_matrices(shifts: np.ndarray, scales: np.ndarray, degrees: np.ndarray) -> np.ndarray:
    """Return the inverse of rotating and scaling about the centre, then shifting by fractions of the side."""
    inverse_scales = np.stack([1 / scales] * 2, axis=1)
    matrices = geometry.build_affine_matrices(degrees * (math.pi / 180), inverse_scales, np.zeros_like(shifts))
    matrices[:, :, 2] = -(matrices[:, :, 0] * shifts[:, :1] + matrices[:, :, 1] * shifts[:, 1:])
    return matrices


def _build_blur_parameters(levels: np.ndarray, seeds: np.ndarray) -> dict[str, np.ndarray]:
    # Motion blur, Gaussian blur, noise and median blur are equally likely.
    kinds, is_wide = (4 * levels[:, 0]).astype("int32"), levels[:, 1] < 0.5
    kernels, is_motion = blur.build_gaussian_kernels(is_wide), kinds == 0
    kernels[is_motion] = blur.build_motion_kernels(is_wide[is_motion], math.pi * levels[is_motion, 2])
    return {
        "blur_branch": np.maximum(kinds - 1, 0) + ((kinds == 3) & is_wide),
        "blur_kernel": kernels,
        "noise_deviation": np.sqrt(5 + 25 * levels[:, 2]),
        "noise_state": derive_states(seeds + 1),
    }


def sample_winner(seeds: np.ndarray) -> dict[str, np.ndarray]:
    """Sample the parameters of `apply_winner`."""
    uniform = sample_uniform(seeds, len(STEP_PROBABILITIES) + 64)
    enabled = {
        f"{step}_enabled": uniform[:, index] < probability
        for index, (step, probability) in enumerate(STEP_PROBABILITIES.items())
    }
    levels = uniform[:, len(STEP_PROBABILITIES) :]
    signed = 2 * levels - 1
    parameters = {
        # Independent transpose and flips, each with probability 0.5, are a uniform choice of eight views.
        "view": (8 * levels[:, 0]).astype("int32"),
        "brightness": 0.2 * signed[:, 1] * enabled.pop("brightness_enabled"),
        "contrast": 0.2 * signed[:, 2] * enabled.pop("contrast_enabled"),
        "distortion_branch": (3 * levels[:, 6]).astype("int32"),
        "distortion": signed[:, 32:],
        "clahe_limit": 1 + 3 * levels[:, 7],
        "hsv_shift": MAX_HSV_SHIFTS * signed[:, 8:11],
        "matrix": build_shift_scale_rotate_matrices(
            0.1 * signed[:, 11:13], 1 + 0.1 * signed[:, 13], 15 * signed[:, 14]
        ),
        "cutout_size": np.full(len(seeds), CUTOUT_SIZE, "float32"),
        "cutout_centre": levels[:, 15:17],
    }
    return parameters | enabled | _build_blur_parameters(levels[:, 3:6], seeds)


def adjust_brightness_contrast(xp: ArrayOps, images: Array, brightness: Array, contrast: Array) -> Array:
    """Add a fraction `brightness` of white, then multiply by 1 + `contrast`, as albumentations does."""
    offset, gain = expand_scalars(255 * brightness), expand_scalars(1 + contrast)
    return map_channels(xp, lambda value: xp.clip(value + offset, 0.0, 255.0) * gain, images)


def _apply_blur(xp: ArrayOps, images: Array, parameters: Mapping[str, Array]) -> Array:
    branches = [
        lambda: blur.convolve_images(xp, images, parameters["blur_kernel"]),
        lambda: blur.add_noise(xp, images, parameters["noise_deviation"], parameters["noise_state"]),
        lambda: blur.apply_median_blur(xp, images, 3),
        lambda: blur.apply_median_blur(xp, images, 5),
    ]
    return select_branch(xp, parameters["blur_branch"], branches)


def _apply_distortion(xp: ArrayOps, images: Array, parameters: Mapping[str, Array]) -> Array:
    side, signed = images.shape[1], parameters["distortion"]
    stretches = 1 + xp.reshape(signed[:, : 2 * warps.GRID_CELL_COUNT], (-1, 2, warps.GRID_CELL_COUNT))
    shifts = MAX_ELASTIC_SHIFT * xp.reshape(signed, (-1, 2, warps.ELASTIC_KNOT_COUNT, warps.ELASTIC_KNOT_COUNT))
    branches = [
        lambda: warps.compute_optical_coordinates(xp, side, signed[:, 0]),
        lambda: warps.compute_grid_coordinates(xp, side, stretches),
        lambda: warps.compute_elastic_coordinates(xp, side, shifts),
    ]
    return warps.remap_images(xp, images, select_branch(xp, parameters["distortion_branch"], branches), mirror=True)


def apply_winner(xp: ArrayOps, images: Array, parameters: Mapping[str, Array]) -> Array:
    """Flip and transpose, adjust brightness and contrast, then apply each enabled step."""
    side = images.shape[1]
    images = geometry.orient_images(xp, images, parameters["view"])
    images = store_images(xp, adjust_brightness_contrast(xp, images, parameters["brightness"], parameters["contrast"]))
    steps: dict[str, Callable[[Array], Array]] = {
        "blur": lambda x: _apply_blur(xp, x, parameters),
        "distortion": lambda x: _apply_distortion(xp, x, parameters),
        "clahe": lambda x: colour_spaces.apply_clahe(xp, x, parameters["clahe_limit"], parameters["clahe_enabled"]),
        "hsv": lambda x: colour_spaces.shift_hsv(xp, x, parameters["hsv_shift"]),
        "shift_scale_rotate": lambda x: warps.remap_images(
            xp, x, geometry.compute_affine_coordinates(xp, side, parameters["matrix"]), mirror=False
        ),
        "cutout": lambda x: colour.apply_cutout(xp, x, parameters["cutout_size"], parameters["cutout_centre"], fill=0),
    }
    for name, step in steps.items():
        images = apply_where(xp, parameters[f"{name}_enabled"], step, images)
    return images
