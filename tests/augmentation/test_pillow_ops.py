"""UniformAugment's ops, the crop and the dihedral views against Pillow."""

import itertools
from functools import cache

import numpy as np
import pytest
from augmentation_helpers import (
    compile_function,
    for_each_library,
    make_noise,
    make_seeds,
    repeat_image,
    run_op,
    run_policy,
)
from helpers import generate_image
from PIL import Image, ImageEnhance, ImageOps

from tfmel.augmentation import crop_policies, geometry
from tfmel.augmentation.policies import AugmentationPolicy, apply_dihedral, blend_images

SIDE, GREY, CENTRE = 61, (128, 128, 128), (0.3, 0.95)


def warp_affine(image, matrix, resample):
    return image.transform(image.size, Image.AFFINE, matrix, resample, fillcolor=GREY)


def paste_cutout(image, size):
    left, top = (int(max(0, (centre - size / 2) * SIDE)) for centre in CENTRE)
    image = image.copy()
    image.paste(GREY, (left, top, int(left + size * SIDE), int(top + size * SIDE)))
    return image


# Pillow's op, its magnitude range, the tolerance in grey levels, and the fraction of values that may exceed it.
PILLOW_OPS = {
    "shear_x": (lambda i, m: warp_affine(i, (1, m, 0, 0, 1, 0), Image.BICUBIC), (-0.3, 0.3), 1, 0),
    "shear_y": (lambda i, m: warp_affine(i, (1, 0, 0, m, 1, 0), Image.BICUBIC), (-0.3, 0.3), 1, 0),
    "translate_x": (lambda i, m: warp_affine(i, (1, 0, m * SIDE, 0, 1, 0), Image.NEAREST), (-0.45, 0.45), 0, 0),
    "translate_y": (lambda i, m: warp_affine(i, (1, 0, 0, 0, 1, m * SIDE), Image.NEAREST), (-0.45, 0.45), 0, 0),
    # Pillow rotates in fixed point, so a point on a pixel's edge may fall to the other side.
    "rotate": (lambda i, m: i.rotate(m, fillcolor=GREY), (-30, 30), 0, 0.005),
    "autocontrast": (lambda i, _: ImageOps.autocontrast(i), (0, 0), 1, 0),
    "invert": (lambda i, _: ImageOps.invert(i), (0, 0), 0, 0),
    "equalize": (lambda i, _: ImageOps.equalize(i), (0, 0), 0, 0),
    "solarize": (lambda i, m: ImageOps.solarize(i, int(m)), (0, 256), 0, 0),
    "posterize": (lambda i, m: ImageOps.posterize(i, int(m)), (4, 8), 0, 0),
    "contrast": (lambda i, m: ImageEnhance.Contrast(i).enhance(m), (0.1, 1.9), 1, 0),
    "colour": (lambda i, m: ImageEnhance.Color(i).enhance(m), (0.1, 1.9), 1, 0),
    "brightness": (lambda i, m: ImageEnhance.Brightness(i).enhance(m), (0.1, 1.9), 1, 0),
    "sharpness": (lambda i, m: ImageEnhance.Sharpness(i).enhance(m), (0.1, 1.9), 1, 0),
    "cutout": (paste_cutout, (0, 0.2), 0, 0),
}
IMAGES = [
    generate_image(0, SIDE),
    Image.fromarray(make_noise(SIDE, SIDE)),
    Image.new("RGB", (SIDE, SIDE), (200, 0, 255)),
]
OP_CASES = list(itertools.product(IMAGES, (0.003, 0.217, 0.503, 0.771, 0.997), PILLOW_OPS))


@cache
def run_op_cases(library):
    """Run every op at every level on every image, in one batch."""
    images, levels, names = zip(*OP_CASES, strict=True)
    ops = np.int32([crop_policies.OP_INDICES[name] for name in names])
    parameters = crop_policies.build_op_parameters(ops, np.float32(levels))
    centres = np.float32([CENTRE] * len(ops))
    return run_op(
        library, crop_policies.apply_op, np.stack(images), ops, parameters["magnitude"], parameters["matrix"], centres
    )


def crop_with_pillow(image, corner, extent, flips):
    box = np.minimum([*corner, *(corner + extent)], 1) * SIDE
    image = image.resize(image.size, Image.BILINEAR, tuple(box))
    image = ImageOps.mirror(image) if flips[0] else image
    return np.asarray(ImageOps.flip(image) if flips[1] else image, int)


def test_uniform_augment_has_the_fifteen_ops():
    assert list(crop_policies.OP_RANGES) == [*PILLOW_OPS, "identity"]


@for_each_library
@pytest.mark.parametrize("name", PILLOW_OPS)
def test_apply_op_matches_pillow(library, name):
    pillow_op, (low, high), tolerance, outlier_fraction = PILLOW_OPS[name]
    for (image, level, case_name), actual in zip(OP_CASES, run_op_cases(library), strict=True):
        if case_name == name:
            expected = np.asarray(pillow_op(image, low + level * (high - low)))
            assert (abs(actual - expected) > tolerance).mean() <= outlier_fraction


@for_each_library
def test_crop_and_flip_matches_pillow(library):
    boxes = np.float32([[(3.3, 0), (50.2, 57.2)], [(0, 8.4), (61, 47.9)]]) / SIDE
    cases = [
        (image, *box, flips)
        for image in IMAGES
        for box in boxes
        for flips in itertools.product((False, True), repeat=2)
    ]
    actual = run_op(library, geometry.crop_and_flip, *map(np.stack, zip(*cases, strict=True)))
    assert abs(actual - [crop_with_pillow(*case) for case in cases]).max() <= 1


@for_each_library
def test_apply_dihedral_numbers_the_eight_symmetries(library):
    image = IMAGES[1]
    methods = "ROTATE_180", "FLIP_LEFT_RIGHT", "FLIP_TOP_BOTTOM", "TRANSPOSE", "TRANSVERSE", "ROTATE_90", "ROTATE_270"
    expected = np.stack([image, *(image.transpose(Image.Transpose[method]) for method in methods)])
    actual = compile_function(library, apply_dihedral)(repeat_image(image, 8), np.arange(8, dtype="int32"))
    np.testing.assert_array_equal(actual, expected, strict=True)


@for_each_library
def test_blend_images_rounds_the_weighted_mean(library):
    first, second = make_noise(2, 4, 8, 8)
    shares = np.float32([0, 0.25, 0.625, 1])
    expected = [np.floor((1 - share) * a + share * b + 0.5) for a, b, share in zip(first, second, shares, strict=True)]
    np.testing.assert_array_equal(
        compile_function(library, blend_images)(first, second, shares), np.uint8(expected), strict=True
    )


def test_uniform_policy_applies_the_sampled_ops_in_order():
    policy, seeds, names = AugmentationPolicy("uniform"), make_seeds(120), list(crop_policies.OP_RANGES)
    parameters, errors = policy.sample_parameters(seeds), []
    for index, actual in enumerate(run_policy("jax", policy, repeat_image(IMAGES[0], len(seeds)), seeds)):
        row, image = {key: values[index] for key, values in parameters.items()}, IMAGES[0]
        if names.index("cutout") in row["op"]:
            continue
        for op, magnitude in zip(row["op"], row["magnitude"], strict=True):
            if names[op] != "identity":
                image = PILLOW_OPS[names[op]][0](image, float(magnitude))
        errors.append(
            abs(actual - crop_with_pillow(image, row["crop_corner"], row["crop_extent"], row["flips"])).mean()
        )
    assert max(errors) < 3 and np.mean(errors) < 0.6
