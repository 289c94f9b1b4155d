"""Whole policies: their parameters' distributions, their reference outputs, and how they compile."""

from functools import cache, partial

import numpy as np
import pytest
from augmentation_helpers import for_each_library, import_jax, make_noise, make_seeds, run_policy
from helpers import start_python, wait_for_output
from scipy import stats

import tfmel
from tfmel.augmentation import crop_policies
from tfmel.augmentation.affine_policy import MAX_ROTATION_DEGREES, RANGES
from tfmel.augmentation.array_ops import get_array_ops
from tfmel.augmentation.policies import AugmentationPolicy

SEEDS = make_seeds(96)
PIXELS = make_noise(len(SEEDS), 32, 32) // 2 + np.arange(0, 128, 4, dtype="uint8")[:, None]
# `compute_checksums` of tfmel 0.2's output. Stored runs predict and resume correctly only while these hold.
REFERENCE_CHECKSUMS = {
    AugmentationPolicy("uniform"): [-37920, 96372, -57390],
    AugmentationPolicy("winner"): [-25767, 152533, -130117],
    AugmentationPolicy("mild"): [-48941, 123213, -121627],
    AugmentationPolicy("crop", hair=0.5, frame=0.5): [-42568, 72276, -58718],
}
for_each_policy = partial(pytest.mark.parametrize, "policy", ids=lambda policy: policy.name)


def compute_checksums(pixels):
    """Project on random signs, so that a rounding tie changes a checksum by 1 and another image by hundreds."""
    signs = 2 * np.random.RandomState(1).randint(2, size=(3, pixels.size)) - 1
    return (signs @ pixels.ravel()).tolist()


@cache
def run_batched(library, policy):
    return run_policy(library, policy, PIXELS, SEEDS)


def sample_parameters(name, **options):
    return AugmentationPolicy(name, **options).sample_parameters(make_seeds(20_000))


def assert_uniform(values, low, high):
    assert stats.kstest(values, "uniform", (low, high - low)).pvalue > 1e-3


@for_each_library
@for_each_policy(REFERENCE_CHECKSUMS)
def test_apply_gives_the_reference_images(library, policy):
    assert compute_checksums(run_batched(library, policy)) == pytest.approx(REFERENCE_CHECKSUMS[policy], abs=30)


@for_each_library
@for_each_policy([*REFERENCE_CHECKSUMS, AugmentationPolicy("affine")])
def test_apply_gives_a_single_image_the_batched_result(library, policy):
    singles = [
        run_policy(library, policy, image[None], seed[None])[0] for image, seed in zip(PIXELS, SEEDS, strict=True)
    ]
    # Fused multiply-adds differ between the two programs, which decides rare rounding ties.
    assert (np.stack(singles) != run_batched(library, policy)).mean() < 2e-4


@pytest.mark.parametrize("name", ["uniform", "winner", "mild", "crop", "affine", "none"])
@pytest.mark.parametrize("count", [0, 5])
def test_sample_parameters_gives_32_bit_rows_that_depend_on_their_seeds_alone(name, count):
    policy = AugmentationPolicy(name, hair=0.5, frame=0.5)
    parameters, subset = policy.sample_parameters(SEEDS), policy.sample_parameters(SEEDS[3 : 3 + count])
    for key, values in parameters.items():
        assert values.dtype in (np.float32, np.int32, np.uint32, bool) and len(values) == len(SEEDS)
        np.testing.assert_array_equal(subset[key], values[3 : 3 + count], strict=True)


def test_none_policy_has_no_parameters_and_returns_its_input():
    assert AugmentationPolicy("none").sample_parameters(SEEDS) == {}
    assert AugmentationPolicy("none").apply(None, PIXELS, {}) is PIXELS


def test_invalid_arguments_are_rejected():
    with pytest.raises(tfmel.UserError, match="plugin that defines augment=absent is missing"):
        AugmentationPolicy("absent").sample_parameters(SEEDS)
    with pytest.raises(ValueError, match="got int32 of shape"):
        AugmentationPolicy("crop").sample_parameters(SEEDS.astype("int32"))
    with pytest.raises(ValueError, match="got 'torch'"):
        get_array_ops("torch")


def test_uniform_policy_samples_two_distinct_ops_each_applied_half_the_time():
    parameters = sample_parameters("uniform")
    ops = parameters["op"]
    is_applied = ops != crop_policies.IDENTITY
    assert stats.chisquare(np.bincount(is_applied @ [1, 2])).pvalue > 1e-3
    pairs = np.bincount(ops[is_applied.all(axis=1)] @ [15, 1], minlength=225).reshape(15, 15)
    assert pairs.trace() == 0
    assert stats.chisquare(pairs[~np.eye(15, dtype=bool)]).pvalue > 1e-3
    for index, (low, high) in enumerate(crop_policies.OP_RANGES.values()):
        if low < high:
            assert_uniform(parameters["magnitude"][ops == index], low, high)


def test_mild_policy_samples_crops_flips_and_factors_in_their_ranges():
    parameters = sample_parameters("mild")
    corners, extents = parameters["crop_corner"], parameters["crop_extent"]
    assert_uniform(extents.prod(axis=1), 0.7, 1)
    aspects = extents[:, 0] / extents[:, 1]
    assert 0.7499 < aspects.min() < 0.76 and 1.32 < aspects.max() < 1.3334
    assert corners.min() >= 0 and (corners + extents).max() <= 1 + 1e-6
    assert stats.chisquare(np.bincount(parameters["flips"] @ [1, 2] + 4 * parameters["transpose"])).pvalue > 1e-3
    for factors in parameters["colour_factors"].T:
        assert_uniform(factors, 0.8, 1.2)


def test_winner_policy_enables_each_step_at_its_published_rate():
    parameters = sample_parameters("winner")
    expected = {"brightness": 0.75, "contrast": 0.75, "blur_enabled": 0.7, "distortion_enabled": 0.7}
    expected |= {"clahe_enabled": 0.7, "hsv_enabled": 0.5, "shift_scale_rotate_enabled": 0.85, "cutout_enabled": 0.7}
    assert {key: (parameters[key] != 0).mean() for key in expected} == pytest.approx(expected, abs=0.02)


@pytest.mark.parametrize("name", RANGES)
def test_affine_policy_samples_rotations_flips_and_crops_in_their_ranges(name):
    matrices, ranges = sample_parameters(name)["matrix"], RANGES[name]
    determinants, extents = np.linalg.det(matrices[:, :, :2]), np.linalg.norm(matrices[:, :, :2], axis=1)
    assert_uniform(abs(determinants), ranges.min_area, ranges.max_area)
    assert (determinants < 0).mean() == pytest.approx(0.5, abs=0.02)
    degrees = np.degrees(np.arctan2(-matrices[:, 0, 1], matrices[:, 1, 1]))
    assert_uniform(degrees, -MAX_ROTATION_DEGREES, MAX_ROTATION_DEGREES)
    assert abs(np.log(extents[:, 0] / extents[:, 1])).max() == pytest.approx(ranges.log_aspect, abs=1e-3)
    assert_uniform((matrices[:, :, 2] / np.maximum(abs(1 - extents), 1e-6)).ravel(), -0.5, 0.5)


def test_hair_is_thin_dark_and_drawn_at_its_rate():
    skin = np.full((200, 96, 96, 3), 200, "uint8")
    coverage = (run_policy("jax", AugmentationPolicy("none", 0.5), skin, make_seeds(200)) < 170).all(-1).mean((1, 2))
    assert (coverage > 0).mean() == pytest.approx(0.5, abs=0.1) and coverage.max() < 0.1


@pytest.mark.parametrize("name", ["uniform", "winner", "affine"])
def test_apply_lowers_for_accelerators_without_custom_calls(name):
    jax, policy = import_jax(), AugmentationPolicy(name, hair=0.5, frame=0.5)
    traced = jax.jit(partial(policy.apply, get_array_ops("jax"))).trace(PIXELS, policy.sample_parameters(SEEDS))
    for platform in ("cuda", "tpu"):
        program = traced.lower(lowering_platforms=(platform,)).as_text()
        assert "stablehlo.gather" in program and "custom_call" not in program and "stablehlo.case" not in program


SHARDED_PROGRAM = """
import functools, re, sys
import numpy as np
from tfmel.augmentation.array_ops import get_array_ops
from tfmel.augmentation.policies import AugmentationPolicy
print(sorted({"jax", "keras", "tensorflow"} & set(sys.modules)))
import jax
mesh = jax.sharding.Mesh(np.array(jax.devices()), ("batch",))
sharding = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec("batch"))
policy = AugmentationPolicy("uniform", 0.5, 0.5)
inputs = np.zeros((8, 16, 16, 3), "uint8"), policy.sample_parameters(np.zeros((8, 2), "int64"))
apply = jax.jit(functools.partial(policy.apply, get_array_ops("jax")), in_shardings=sharding, out_shardings=sharding)
program = apply.lower(*inputs).compile().as_text()
print("u8[2,16,16,3]" in program, re.findall("all-gather|all-reduce|all-to-all|collective-permute", program))
print(sorted({"jax", "keras", "tensorflow"} & set(sys.modules)))
"""


def test_apply_shards_without_collectives_and_imports_jax_alone():
    import_jax()
    output = wait_for_output(start_python("-c", SHARDED_PROGRAM, JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES=4))
    assert output.splitlines()[-3:] == ["[]", "True []", "['jax']"]


@pytest.mark.parametrize("library", ["tensorflow", "jax"])
def test_register_augmentation_applies_the_base_then_rounds_and_clips(library):
    def shift_channels(xp, pixels, variates):
        return pixels + (400 * variates[:, None, None] - 200)

    tfmel.register_augmentation("test-shift", shift_channels, variate_count=3, base="crop")
    policy = AugmentationPolicy("test-shift")
    shifts = 400 * policy.sample_parameters(SEEDS)["test-shift_variates"][:, None, None] - 200
    expected = np.clip(run_policy(library, AugmentationPolicy("crop"), PIXELS, SEEDS) + shifts, 0, 255)
    assert np.abs(run_policy(library, policy, PIXELS, SEEDS) - expected).max() <= 0.501
