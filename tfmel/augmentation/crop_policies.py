"""The policies that end in a random resized crop and flips: `crop`, `mild` and `uniform`.

All three read the same 16 random numbers of a seed, so they give it the same crop.
"""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from tfmel.augmentation import colour, geometry
from tfmel.augmentation.array_ops import Array, ArrayOps
from tfmel.augmentation.batching import apply_where, select_branch
from tfmel.augmentation.philox import sample_uniform

MIN_CROP_AREA, MAX_LOG_ASPECT = 0.7, math.log(4 / 3)
# UniformAugment (arXiv 2003.14348), with the published solution's magnitude ranges. Seeds depend on the order.
OP_RANGES = {
    "shear_x": (-0.3, 0.3),
    "shear_y": (-0.3, 0.3),
    "translate_x": (-0.45, 0.45),
    "translate_y": (-0.45, 0.45),
    "rotate": (-30, 30),
    "autocontrast": (0, 0),
    "invert": (0, 0),
    "equalize": (0, 0),
    "solarize": (0, 256),
    "posterize": (4, 8),  # rounded down: 4 to 7 bits
    "contrast": (0.1, 1.9),
    "colour": (0.1, 1.9),
    "brightness": (0.1, 1.9),
    "sharpness": (0.1, 1.9),
    "cutout": (0, 0.2),
    "identity": (0, 0),
}
OP_INDICES = {name: index for index, name in enumerate(OP_RANGES)}
IDENTITY = OP_INDICES["identity"]
SHARED_BRANCHES = {"shear_y": "shear_x", "translate_x": "rotate", "translate_y": "rotate"}
SLOT_COUNT = 2


class _Variates(NamedTuple):
    """Numbers in [0, 1), one row a seed."""

    ops: np.ndarray
    enabled: np.ndarray
    levels: np.ndarray
    cutout_centre: np.ndarray
    crop_shape: np.ndarray
    crop_position: np.ndarray
    flips: np.ndarray  # horizontal, vertical, transpose


def _sample_variates(seeds: np.ndarray) -> _Variates:
    return _Variates(*np.split(sample_uniform(seeds, 16), np.cumsum([2, 2, 3, 2, 2, 2]), axis=1))


def compute_crop_extents(uniform: np.ndarray, min_area: float, max_log_aspect: float) -> np.ndarray:
    """Map (n, 2) numbers in [0, 1) to widths and heights, as fractions of the side, with a uniform area."""
    area = min_area + (1 - min_area) * uniform[:, 0]
    # Only aspect ratios at which the box fits: torchvision gets these by rejection sampling.
    aspect = np.exp((2 * uniform[:, 1] - 1) * np.minimum(max_log_aspect, -np.log(area)))
    return np.minimum(np.sqrt(np.stack([area * aspect, area / aspect], axis=1)), 1)


def _build_crop_parameters(variates: _Variates) -> dict[str, np.ndarray]:
    extents = compute_crop_extents(variates.crop_shape, MIN_CROP_AREA, MAX_LOG_ASPECT)
    corners = variates.crop_position * (1 - extents)
    return {"crop_corner": corners, "crop_extent": extents, "flips": variates.flips[:, :2] < 0.5}


def sample_crop(seeds: np.ndarray) -> dict[str, np.ndarray]:
    """Sample the parameters of `apply_crop`."""
    return _build_crop_parameters(_sample_variates(seeds))


def apply_crop(xp: ArrayOps, images: Array, parameters: Mapping[str, Array]) -> Array:
    """Crop, resize and flip."""
    return geometry.crop_and_flip(xp, images, parameters["crop_corner"], parameters["crop_extent"], parameters["flips"])


def sample_mild(seeds: np.ndarray) -> dict[str, np.ndarray]:
    """Sample the parameters of `apply_mild`."""
    variates = _sample_variates(seeds)
    return _build_crop_parameters(variates) | {
        "colour_factors": 0.8 + 0.4 * variates.levels,
        "transpose": variates.flips[:, 2] < 0.5,
    }


def apply_mild(xp: ArrayOps, images: Array, parameters: Mapping[str, Array]) -> Array:
    """Adjust brightness, contrast and saturation, transpose, then `apply_crop`."""
    for index, adjust in enumerate((colour.adjust_brightness, colour.adjust_contrast, colour.adjust_saturation)):
        images = adjust(xp, images, parameters["colour_factors"][:, index])
    images = apply_where(xp, parameters["transpose"], lambda batch: geometry.transpose_images(xp, batch), images)
    return apply_crop(xp, images, parameters)


def build_op_parameters(ops: np.ndarray, levels: np.ndarray) -> dict[str, np.ndarray]:
    """Return the parameters of `apply_op`, from indices into `OP_RANGES` and `levels` from 0 to 1 of each range."""
    low, span = np.array([(low, high - low) for low, high in OP_RANGES.values()], "float32").T
    magnitudes = low[ops] + levels * span[ops]
    shift_x, shift_y, degrees = (
        magnitudes * (ops == OP_INDICES[name]) for name in ("translate_x", "translate_y", "rotate")
    )
    matrices = geometry.build_affine_matrices(
        degrees * (math.pi / 180), np.ones(2, "float32"), np.stack([shift_x, shift_y], axis=-1)
    )
    return {"op": ops, "magnitude": magnitudes, "matrix": matrices}


def apply_op(xp: ArrayOps, images: Array, op: Array, magnitude: Array, matrix: Array, cutout_centre: Array) -> Array:
    """Apply one of UniformAugment's ops to each image."""
    branches: dict[str, Callable[[], Array]] = {
        "identity": lambda: images,
        "shear_x": lambda: geometry.shear_images(xp, images, magnitude, op == OP_INDICES["shear_y"]),
        "rotate": lambda: geometry.warp_affine_nearest(xp, images, matrix),
        "autocontrast": lambda: colour.apply_autocontrast(xp, images),
        "invert": lambda: colour.invert_colours(images),
        "equalize": lambda: colour.equalize_histogram(xp, images, op == OP_INDICES["equalize"]),
        "solarize": lambda: colour.solarize_colours(xp, images, magnitude),
        "posterize": lambda: colour.posterize_colours(xp, images, magnitude),
        "contrast": lambda: colour.adjust_contrast(xp, images, magnitude),
        "colour": lambda: colour.adjust_saturation(xp, images, magnitude),
        "brightness": lambda: colour.adjust_brightness(xp, images, magnitude),
        "sharpness": lambda: colour.adjust_sharpness(xp, images, magnitude),
        "cutout": lambda: colour.apply_cutout(xp, images, magnitude, cutout_centre),
    }
    branch_indices = np.array([list(branches).index(SHARED_BRANCHES.get(name, name)) for name in OP_RANGES], "int32")
    return select_branch(xp, xp.take(branch_indices, op, 0), list(branches.values()))


def sample_uniform_augment(seeds: np.ndarray) -> dict[str, np.ndarray]:
    """Sample the parameters of `apply_uniform_augment`: two distinct ops, each applied half the time."""
    variates, op_count = _sample_variates(seeds), len(OP_RANGES) - 1
    first = (variates.ops[:, 0] * op_count).astype("int32")
    second = (first + 1 + (variates.ops[:, 1] * (op_count - 1)).astype("int32")) % op_count
    # The paper's probability is itself uniform, which is the same as one half.
    ops = np.where(variates.enabled < 0.5, np.stack([first, second], axis=1), IDENTITY)
    op_parameters = build_op_parameters(ops, variates.levels[:, :SLOT_COUNT])
    return _build_crop_parameters(variates) | op_parameters | {"cutout_centre": variates.cutout_centre}


def apply_uniform_augment(xp: ArrayOps, images: Array, parameters: Mapping[str, Array]) -> Array:
    """Apply each slot's op, then `apply_crop`."""

    def apply_slot(slot: Array, batch: Array) -> Array:
        op, magnitude, matrix = (xp.take(parameters[name], slot, 1) for name in ("op", "magnitude", "matrix"))
        return apply_op(xp, batch, op, magnitude, matrix, parameters["cutout_centre"])

    # A loop, so that the branches are traced and compiled once.
    return apply_crop(xp, xp.loop(SLOT_COUNT, apply_slot, images), parameters)
