"""Applying a plan's augmentation columns to decoded pixels, in either array library."""

from collections.abc import Mapping

from tfmel.augmentation.array_ops import Array, ArrayOps
from tfmel.augmentation.policies import AugmentationPolicy, apply_dihedral, blend_images
from tfmel.pipeline.plans import AUGMENT_PREFIX, STEP_COLUMNS

Batch = dict[str, Array]


def augment_images(xp: ArrayOps, policy: AugmentationPolicy, batch: Mapping[str, Array]) -> Batch:
    """Replace the columns of the policy and of dihedral views by their effect on `pixels`, image by image."""
    result = dict(batch)
    names = [name for name in batch if name.startswith(AUGMENT_PREFIX)]
    if parameters := {name.removeprefix(AUGMENT_PREFIX): result.pop(name) for name in names}:
        result["pixels"] = policy.apply(xp, result["pixels"], parameters)
    if "views" in result:
        result["pixels"] = apply_dihedral(xp, result["pixels"], result.pop("views"))
    return result


def apply_mixup(xp: ArrayOps, batch: Mapping[str, Array]) -> Batch:
    """Replace the mixup columns by their effect on `pixels`. The batch may be one shard of the planned batch."""
    result = dict(batch)
    if "mixup_partners" in result:
        pixels = result["pixels"]
        partners = xp.take(pixels, result.pop("mixup_partners") % pixels.shape[0], 0)
        result["pixels"] = blend_images(xp, pixels, partners, result.pop("mixup_shares"))
    return result


def transform_batch(xp: ArrayOps, policy: AugmentationPolicy, batch: Mapping[str, Array]) -> Batch:
    """Augment and mix a batch, and return the inputs of a step."""
    result = apply_mixup(xp, augment_images(xp, policy, batch))
    return {name: values for name, values in result.items() if name in ("pixels", *STEP_COLUMNS)}
