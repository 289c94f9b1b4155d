"""The `winner` policy's ops, the `affine` policy and the frame against OpenCV."""

import numpy as np
import pytest
from augmentation_helpers import compile_function, for_each_library, make_noise, make_seeds, repeat_image, run_op
from helpers import generate_image
from PIL import Image, ImageEnhance
from scipy import stats

from tfmel.augmentation import affine_policy, artefacts, blur, colour_spaces, geometry, warps, winner_policy
from tfmel.augmentation.philox import derive_states

cv2 = pytest.importorskip("cv2")
pytestmark = for_each_library
SIDE = 61
LESION, NOISE = np.asarray(generate_image(0, SIDE)), make_noise(SIDE, SIDE)


def remap_with_opencv(x, y):
    return cv2.remap(LESION, x, y, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REFLECT_101)


def run_warp(library, compute_coordinates, parameters, mirror=True):
    def warp(xp, images, values):
        return warps.remap_images(xp, images, compute_coordinates(xp, SIDE, values), mirror)

    return run_op(library, warp, repeat_image(LESION, len(parameters)), parameters)


def get_coordinates(library, compute_coordinates, parameters):
    return compile_function(library, lambda xp, values: xp.stack(compute_coordinates(xp, SIDE, values), 1))(parameters)


@pytest.mark.parametrize("size", [3, 5])
def test_apply_median_blur_matches_opencv(library, size):
    actual = run_op(library, lambda xp, images: blur.apply_median_blur(xp, images, size), [NOISE, LESION])
    np.testing.assert_array_equal(actual, [cv2.medianBlur(image, size) for image in (NOISE, LESION)])


def test_convolve_images_matches_gaussian_and_motion_blur(library):
    kernels, expected = [], []
    for size in (3, 5):
        kernels.append(blur.build_gaussian_kernels(np.array([size == 5])))
        expected.append(cv2.GaussianBlur(NOISE, (size, size), 0))
        for angle, ends in ((0.0, (0, size // 2, size - 1, size // 2)), (np.pi / 4, (0, 0, size - 1, size - 1))):
            kernels.append(blur.build_motion_kernels(np.array([size == 5]), np.float32([angle])))
            line = cv2.line(np.zeros((size, size), "uint8"), ends[:2], ends[2:], 1) / size
            expected.append(cv2.filter2D(NOISE, -1, line))
    actual = run_op(library, blur.convolve_images, repeat_image(NOISE, 6), np.concatenate(kernels))
    assert abs(actual - expected).max() <= 1


def test_add_noise_has_its_deviation_and_independent_channels(library):
    deviations, grey = np.float32([5, 3]), np.full((2, 128, 128, 3), 100, "uint8")
    noises = run_op(library, blur.add_noise, grey, deviations, derive_states(make_seeds(2))) - 100
    for noise, deviation in zip(noises, deviations, strict=True):
        assert abs(noise.mean()) < 0.1 and noise.std() == pytest.approx(deviation, abs=0.1)
        assert abs(np.corrcoef(noise.reshape(-1, 3).T)[0, 1]) < 0.03 and abs(stats.kurtosis(noise, None)) < 0.4


def test_adjust_brightness_contrast_matches_opencv(library):
    cases = [(0.1, -0.15), (-0.05, 0.2)]
    expected = [cv2.multiply(cv2.add(NOISE, (offset * 255,) * 3), (1 + gain,) * 3) for offset, gain in cases]
    actual = run_op(library, winner_policy.adjust_brightness_contrast, [NOISE] * 2, *np.float32(cases).T)
    assert abs(actual - expected).max() <= 1


def test_optical_distortion_matches_opencv(library):
    strengths = np.float32([-1.0, 0.6])
    camera = np.array([[SIDE, 0, SIDE / 2], [0, SIDE, SIDE / 2], [0, 0, 1]])
    for actual, strength in zip(
        run_warp(library, warps.compute_optical_coordinates, strengths), strengths, strict=True
    ):
        lens = np.array([strength, strength, 0, 0, 0])
        maps = cv2.initUndistortRectifyMap(camera, lens, None, camera, (SIDE, SIDE), cv2.CV_32FC1)
        assert abs(actual - remap_with_opencv(*maps)).max() <= 2


def test_grid_distortion_stretches_each_band(library):
    stretches = np.random.default_rng(0).uniform(0.2, 2, (2, 2, 5)).astype("float32")
    coordinates = get_coordinates(library, warps.compute_grid_coordinates, stretches)
    for (x, y), factors in zip(coordinates, stretches, strict=True):
        for actual, axis_factors in zip((x[0], y[:, 0]), factors, strict=True):
            knots = np.cumsum([0, *axis_factors]) * SIDE / 5
            np.testing.assert_allclose(actual, np.interp(np.arange(SIDE), np.linspace(0, SIDE, 6), knots), atol=1e-4)
    expected = [remap_with_opencv(*maps) for maps in coordinates]
    assert abs(run_warp(library, warps.compute_grid_coordinates, stretches) - expected).max() <= 2


def test_elastic_distortion_is_bounded_and_monotonic(library):
    shifts = np.random.default_rng(0).uniform(-0.08, 0.08, (2, 2, 4, 4)).astype("float32")
    coordinates = get_coordinates(library, warps.compute_elastic_coordinates, shifts)
    for x, _ in coordinates:
        assert 1 < abs(x - np.arange(SIDE)).max() < 0.08 * SIDE and np.diff(x).min() > 0
    expected = [remap_with_opencv(*maps) for maps in coordinates]
    assert abs(run_warp(library, warps.compute_elastic_coordinates, shifts) - expected).max() <= 2


def test_shift_scale_rotate_matches_opencv(library):
    cases = [((0.08, -0.05), 0.93, 12), ((-0.03, 0.1), 1.07, -9)]
    matrices = winner_policy.build_shift_scale_rotate_matrices(*map(np.float32, zip(*cases, strict=True)))
    warped = run_warp(library, geometry.compute_affine_coordinates, matrices, mirror=False)
    for actual, (shift, scale, degrees) in zip(warped, cases, strict=True):
        matrix = cv2.getRotationMatrix2D(((SIDE - 1) / 2,) * 2, degrees, scale)
        matrix[:, 2] += np.multiply(shift, SIDE)
        errors = abs(actual - cv2.warpAffine(LESION, matrix, (SIDE, SIDE)))
        # OpenCV may round positions to a 32nd of a pixel, which shows at the black edge.
        assert errors.max() <= 8 and errors.mean() < 0.3


def test_shift_hsv_matches_opencv(library):
    shifts = np.float32([(7, -15, 9), (-10, 20, -10)])
    for actual, shift in zip(run_op(library, colour_spaces.shift_hsv, [NOISE] * 2, shifts), shifts, strict=True):
        hsv = cv2.cvtColor(NOISE.astype("float32") / 255, cv2.COLOR_RGB2HSV) + shift * (2, 1 / 255, 1 / 255)
        hsv = np.dstack([hsv[..., 0] % 360, hsv[..., 1:].clip(0, 1)]).astype("float32")
        assert abs(actual - np.rint(255 * cv2.cvtColor(hsv, cv2.COLOR_HSV2RGB))).max() <= 1


@pytest.mark.parametrize("side", [256, 125])
def test_apply_clahe_matches_opencv(library, side):
    image, limits, enabled = np.asarray(generate_image(1, side)), np.float32([4, 2.5]), np.ones(2, bool)
    lab = cv2.cvtColor(image, cv2.COLOR_RGB2LAB)
    lightness = lab[..., 0].copy()
    levels = compile_function(library, colour_spaces.equalize_tiles)(np.int32([lightness] * 2), limits, enabled)
    pixels = run_op(library, colour_spaces.apply_clahe, [image] * 2, limits, enabled)
    for actual_levels, actual, limit in zip(levels, pixels, limits.tolist(), strict=True):
        expected_levels = cv2.createCLAHE(limit, (8, 8)).apply(lightness)
        assert abs(actual_levels - expected_levels).max() <= 0.51
        # OpenCV's conversion to CIELAB uses tables, with errors of one level that equalising multiplies by the limit.
        expected = cv2.cvtColor(np.dstack([expected_levels, lab[..., 1:]]), cv2.COLOR_LAB2RGB)
        assert abs(actual - expected).mean() < limit / 2
        assert abs(expected - image.astype(int)).mean() > 2 * limit


def test_draw_frame_keeps_a_disc(library):
    white, radii = np.full((201, 201, 3), 255, "uint8"), [0.49, 0.56]
    for actual, radius in zip(
        run_op(library, artefacts.draw_frame, [white] * 2, np.float32(radii)), radii, strict=True
    ):
        expected = cv2.circle(np.zeros_like(white), (1600, 1600), round(radius * 201 * 16), (255,) * 3, -1, shift=4)
        assert (actual != expected).mean() < 0.01


def test_apply_affine_warps_as_opencv(library):
    matrices, ones = affine_policy.sample_affine(make_seeds(12))["matrix"], np.ones((12, 3), "float32")
    parameters = {"matrix": matrices} | affine_policy.build_colour_parameters(ones, ones[:, 0], ones[:, 0])
    centre, flags = np.full(2, (SIDE - 1) / 2), cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    warped = run_op(library, affine_policy.apply_affine, repeat_image(LESION, 12), parameters)
    for actual, matrix in zip(warped, matrices, strict=True):
        in_pixels = np.column_stack([matrix[:, :2], centre + SIDE * matrix[:, 2] - matrix[:, :2] @ centre])
        expected = cv2.warpAffine(LESION, in_pixels, (SIDE, SIDE), flags=flags, borderMode=cv2.BORDER_REFLECT_101)
        assert abs(actual - expected).max() <= 2


def test_apply_affine_adjusts_colours_as_pillow(library):
    # Pillow clips after each step, so the levels stay clear of 0 and 255.
    images = [NOISE // 3 + 70, LESION // 2 + 40]
    cases = [((1.19, 1.1, 1.15), 0.85, 1.15), ((0.82, 0.88, 0.85), 1.15, 0.85)]
    parameters = affine_policy.build_colour_parameters(*map(np.float32, zip(*cases, strict=True)))
    parameters["matrix"] = np.float32([np.eye(2, 3)] * 2)
    adjusted = run_op(library, affine_policy.apply_affine, images, parameters)
    for actual, image, (gains, contrast, saturation) in zip(adjusted, images, cases, strict=True):
        expected = ImageEnhance.Contrast(Image.fromarray(np.rint(image * gains).astype("uint8"))).enhance(contrast)
        # Pillow truncates twice, where the op rounds once.
        assert abs(actual - np.asarray(ImageEnhance.Color(expected).enhance(saturation))).max() <= 2
