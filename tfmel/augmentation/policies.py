"""The package's interface: a policy samples parameters on the host, and applies them to a batch on any device."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tfmel.augmentation import affine_policy, artefacts, crop_policies, winner_policy
from tfmel.augmentation.array_ops import Array, ArrayOps
from tfmel.augmentation.batching import apply_where
from tfmel.augmentation.geometry import orient_images
from tfmel.augmentation.packing import pack_pixels, unpack_pixels
from tfmel.augmentation.philox import sample_uniform
from tfmel.config.registries import AUGMENTATIONS
from tfmel.utils.errors import UserError

type Sampler = Callable[[np.ndarray], dict[str, np.ndarray]]
VARIATE_SEED_OFFSET = 4  # 2 and 3 are those of the frame and the hair


class _Transform(NamedTuple):
    sample: Sampler
    apply: Callable[[ArrayOps, Array, Mapping[str, Array]], Array]


def register_augmentation(
    name: str,
    function: Callable[..., Array] | None = None,
    *,
    variate_count: int = 8,
    base: str = "none",
    sample: Sampler | None = None,
) -> Any:
    """Make `augment=name` available. Without `function`, return a decorator.

    Args:
        name: The value of the `augment` setting.
        function: Maps `(xp, pixels, variates)` to pixels of the same shape, which are then rounded and clipped. `xp`
            is an `ArrayOps`, `pixels` are float32 from 0 to 255 of shape (batch, side, side, 3), and `variates` are
            uniform from 0 to 1 of shape (batch, variate_count). It is compiled, and has no other source of randomness.
        variate_count: The random numbers per image.
        base: The policy that is applied before `function`.
        sample: For the form of the built-in policies: maps seeds to named parameters with a row per image. `function`
            then maps `(xp, images, parameters)` to images, both packed as in `packing.py`.

    Example:
        >>> tfmel.register_augmentation("gain", lambda xp, pixels, u: pixels * (0.8 + 0.4 * u[:, None, None, :3]))
    """
    if function is None:
        return partial(register_augmentation, name, variate_count=variate_count, base=base, sample=sample)
    if not callable(function) or variate_count < 1:
        raise UserError(f"The augmentation {name} needs a function of (xp, pixels, variates), and variate_count >= 1")
    transform = _Transform(sample, function) if sample else _extend_policy(base, name, function, variate_count)
    AUGMENTATIONS.register(name, transform)
    return function


def _extend_policy(base_name: str, name: str, function: Callable[..., Array], variate_count: int) -> _Transform:
    """Return the policy `base_name`, followed by `function` of float pixels."""
    base, key = AUGMENTATIONS[AUGMENTATIONS.check_name(base_name)], f"{name}_variates"

    def sample(seeds: np.ndarray) -> dict[str, np.ndarray]:
        parameters = base.sample(seeds)  # their count differs along a chain of plugins, and so does each one's stream
        return parameters | {key: sample_uniform(seeds + VARIATE_SEED_OFFSET + len(parameters), variate_count)}

    def apply(xp: ArrayOps, images: Array, parameters: Mapping[str, Array]) -> Array:
        pixels = xp.cast(unpack_pixels(xp, base.apply(xp, images, parameters)), "float32")
        result = function(xp, pixels, parameters[key])
        if tuple(shape := getattr(result, "shape", ())) != tuple(pixels.shape):
            raise UserError(f"The augmentation {name} must return the shape {tuple(pixels.shape)}, not {tuple(shape)}")
        return pack_pixels(xp, xp.cast(result, "float32") + 0.5)

    return _Transform(sample, apply)


def register_builtin_policies() -> None:
    register_augmentation("uniform", crop_policies.apply_uniform_augment, sample=crop_policies.sample_uniform_augment)
    register_augmentation("winner", winner_policy.apply_winner, sample=winner_policy.sample_winner)
    register_augmentation("mild", crop_policies.apply_mild, sample=crop_policies.sample_mild)
    register_augmentation("crop", crop_policies.apply_crop, sample=crop_policies.sample_crop)
    for name, ranges in affine_policy.RANGES.items():
        register_augmentation(
            name, affine_policy.apply_affine, sample=partial(affine_policy.sample_affine, ranges=ranges)
        )
    register_augmentation("none", lambda xp, images, parameters: images, sample=lambda seeds: {})


@dataclass(frozen=True)
class AugmentationPolicy:
    """A named transform, followed by hair and a round frame, each with its own probability.

    Example:
        policy = AugmentationPolicy("uniform", hair=0.5)
        augment = jax.jit(functools.partial(policy.apply, get_array_ops("jax")))
        pixels = augment(pixels, policy.sample_parameters(seeds))
    """

    name: str
    hair: float = 0.0
    frame: float = 0.0

    def sample_parameters(self, seeds: np.ndarray) -> dict[str, np.ndarray]:
        """Map int64 `seeds` of shape (n, 2) to 32-bit or bool arrays of n rows. Each row depends on its seed alone."""
        if seeds.shape[1:] != (2,) or seeds.dtype != np.int64:
            raise ValueError(f"seeds must be int64 of shape (n, 2), got {seeds.dtype} of shape {seeds.shape}")
        parameters = AUGMENTATIONS[self.name].sample(seeds)
        if self.hair or self.frame:
            hair_variates, frame_variates, radius_levels = sample_uniform(seeds + 2, 3).T
            if self.hair:
                parameters["hair_enabled"] = hair_variates < self.hair
                parameters["hair_strands"], parameters["hair_shade"] = artefacts.sample_hair(seeds + 3)
            if self.frame:
                radii = artefacts.MIN_FRAME_RADIUS + artefacts.FRAME_RADIUS_RANGE * radius_levels
                parameters["frame_radius"] = np.where(frame_variates < self.frame, radii, 1)
        return {name: np.ascontiguousarray(values) for name, values in parameters.items()}

    def apply(self, xp: ArrayOps, pixels: Array, parameters: Mapping[str, Array]) -> Array:
        """Augment uint8 `pixels` of static shape (batch, side, side, 3), with a row of `parameters` for each image.

        Call it inside `jax.jit` or `tf.function(jit_compile=True)`. No image affects another.
        """
        if self.name == "none" and not (self.hair or self.frame):
            return pixels
        images = AUGMENTATIONS[self.name].apply(xp, pack_pixels(xp, pixels), parameters)
        if self.hair:
            strands, shades = parameters["hair_strands"], parameters["hair_shade"]
            images = apply_where(
                xp, parameters["hair_enabled"], lambda batch: artefacts.draw_hair(xp, batch, strands, shades), images
            )
        if self.frame:
            images = artefacts.draw_frame(xp, images, parameters["frame_radius"])
        return unpack_pixels(xp, images)


def apply_dihedral(xp: ArrayOps, pixels: Array, views: Array) -> Array:
    """Flip and transpose uint8 `pixels` by int32 `views` from 0 to 7, of shape (batch,). View 0 is the identity."""
    return unpack_pixels(xp, orient_images(xp, pack_pixels(xp, pixels), views))


def blend_images(xp: ArrayOps, first: Array, second: Array, shares: Array) -> Array:
    """Interpolate two uint8 batches. The float32 `shares`, of shape (batch,), are the weights of `second`."""
    first, second = xp.cast(first, "float32"), xp.cast(second, "float32")
    return xp.cast(first + shares[:, None, None, None] * (second - first) + 0.5, "uint8")
