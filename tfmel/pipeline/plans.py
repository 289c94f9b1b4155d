"""Batch plans: everything about a pass over the data except the pixels.

All sampling happens here, in NumPy, so every pipeline and backend sees the same examples and augmentations.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from tfmel.augmentation.policies import AugmentationPolicy
from tfmel.pipeline.mixing import MixingPlan

Columns = dict[str, np.ndarray]
AUGMENT_PREFIX = "augment/"
# These columns reach the train or scoring step unchanged. The pipeline consumes the others.
STEP_COLUMNS = ("targets", "metadata", "seeds", "slots", "explain")
PADDING_SLOT = -1
NO_AUGMENTATION = AugmentationPolicy("none")


@dataclass(frozen=True)
class BatchPlan:
    """A table with one row per example, in order, whose length is a multiple of `batch_size`.

    The column `rows` holds the index of each example's image.
    """

    columns: Columns
    batch_size: int
    policy: AugmentationPolicy = NO_AUGMENTATION

    @property
    def step_count(self) -> int:
        return len(self.columns["rows"]) // self.batch_size

    def select_steps(self, start: int, stop: int | None = None) -> "BatchPlan":
        """Return the plan of the batches from `start` up to `stop`."""
        examples = slice(start * self.batch_size, None if stop is None else stop * self.batch_size)
        return replace(self, columns={name: values[examples] for name, values in self.columns.items()})

    def select_shard(self, shard_index: int, shard_count: int) -> "BatchPlan":
        """Return the plan of one of `shard_count` contiguous parts of every batch."""
        examples = np.arange(len(self.columns["rows"])).reshape(self.step_count, shard_count, -1)[:, shard_index]
        columns = {name: values[examples.ravel()] for name, values in self.columns.items()}
        return BatchPlan(columns, self.batch_size // shard_count, self.policy)


def plan_training(
    rows: np.ndarray,
    targets: np.ndarray,
    seeds: np.ndarray,
    batch_size: int,
    policy: AugmentationPolicy,
    *,
    metadata: np.ndarray | None = None,
    dropout: bool = False,
    smote: MixingPlan | None = None,
    mixup: MixingPlan | None = None,
) -> BatchPlan:
    """Plan training batches.

    Args:
        rows: The image index of each example.
        targets: The class weights of each example, of shape (examples, classes).
        seeds: int64 of shape (examples, 2), which determine augmentation and dropout.
        batch_size: Examples per step, over all devices.
        policy: The augmentation.
        metadata: One row per image, not per example.
        dropout: Whether the network takes dropout seeds.
        smote: `pair_indices` are image indices.
        mixup: `pair_indices` are example indices within the same batch.
    """
    columns = {"rows": rows.astype("int32"), "targets": targets} | prefix_parameters(policy.sample_parameters(seeds))
    if metadata is not None:
        columns["metadata"] = metadata[rows]
    if dropout:
        columns["seeds"] = (seeds[:, 0] % 2**30).astype("int32")
    if smote:
        columns |= {"smote_rows": smote.pair_indices.astype("int32"), "smote_shares": smote.mixing_weights}
    if mixup:
        columns |= {
            "mixup_partners": (mixup.pair_indices % batch_size).astype("int32"),
            "mixup_shares": mixup.mixing_weights,
        }
        columns["targets"] = targets + mixup.mixing_weights[:, None] * (targets[mixup.pair_indices] - targets)
    return BatchPlan(columns, batch_size, policy)


def plan_scoring(
    rows: np.ndarray,
    batch_size: int,
    view_count: int = 1,
    *,
    policy: AugmentationPolicy | None = None,
    seeds: np.ndarray | None = None,
    metadata: np.ndarray | None = None,
    explain: bool = False,
) -> BatchPlan:
    """Plan scoring batches of one shape. An example's slot is `index in rows * view_count + view`.

    Args:
        rows: The image indices to score.
        batch_size: Examples per step. The last batch is padded with examples whose slot is `PADDING_SLOT`.
        view_count: Test-time views per image. With 1, the image is not augmented.
        policy: The augmentation of random views. Without one, the views are dihedral.
        seeds: For random views, int64 of shape (len(rows) * view_count, 2).
        metadata: One row per image.
        explain: Whether the step also computes Grad-CAM.
    """
    example_count = len(rows) * view_count
    slots = np.arange(-(-example_count // batch_size) * batch_size, dtype="int32")
    examples = np.minimum(slots, example_count - 1)
    columns = {
        "rows": rows[examples // view_count].astype("int32"),
        "slots": np.where(slots < example_count, slots, np.int32(PADDING_SLOT)),
        "explain": np.full(len(slots), explain),
    }
    if metadata is not None:
        columns["metadata"] = metadata[columns["rows"]]
    if policy is not None and seeds is not None:
        return BatchPlan(columns | prefix_parameters(policy.sample_parameters(seeds[examples])), batch_size, policy)
    if view_count > 1:
        columns["views"] = examples % np.int32(view_count)
    return BatchPlan(columns, batch_size)


def prefix_parameters(parameters: Mapping[str, np.ndarray]) -> Columns:
    """Return a policy's `parameters` as plan columns."""
    return {AUGMENT_PREFIX + name: values for name, values in parameters.items()}
