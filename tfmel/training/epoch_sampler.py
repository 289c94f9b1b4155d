"""A fold's training plans: which images each step samples, with what targets, and mixed with which others."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tfmel.augmentation.policies import AugmentationPolicy
from tfmel.config.task import POSITIVE
from tfmel.metrics.probabilities import compute_prior_odds_ratio
from tfmel.pipeline.mixing import find_nearest_images, sample_mixup, sample_smote
from tfmel.pipeline.plans import BatchPlan, plan_training
from tfmel.pipeline.sampling import allocate_balanced_examples, allocate_binary_examples, sample_epoch
from tfmel.splits.pool import FoldSplit, ImagePool
from tfmel.training.loss import build_class_targets
from tfmel.utils.errors import InfeasibleConfigError


@dataclass(frozen=True)
class EpochSampler:
    """Plans each epoch from the config's seed, the fold and the epoch alone, which makes resuming exact."""

    pool: ImagePool
    split: FoldSplit
    member_batch_size: int
    shard_count: int = 1  # parts of a batch that are augmented separately, so that no mixup pair spans two

    @property
    def batch_size(self) -> int:
        """Examples per step, for all ensemble members, which take them in turn."""
        return self.member_batch_size * self.pool.config.members

    @property
    def step_count(self) -> int:
        return max(1, self.pool.config.count_epoch_images(len(self.split.training)) // self.member_batch_size)

    @property
    def member_example_count(self) -> int:
        """Examples per member and epoch."""
        return self.step_count * self.member_batch_size

    @cached_property
    def class_frequencies(self) -> np.ndarray:
        """Each class's fraction of the training images."""
        return np.bincount(self.split.targets, minlength=len(self.pool.task.classes)) / len(self.split.targets)

    @cached_property
    def class_counts(self) -> np.ndarray | None:
        """Each class's examples per member and epoch, or None without oversampling."""
        share, max_factor = self.pool.config.positive_share, self.pool.config.max_oversampling
        if share is None:
            return None
        if self.pool.task.is_multiclass:
            if self.member_example_count < (class_count := len(self.class_frequencies)):
                raise InfeasibleConfigError(
                    f"An epoch has fewer examples than the {class_count} classes. Raise epoch_length"
                )
            return allocate_balanced_examples(self.class_frequencies, max_factor, self.member_example_count)
        if max_factor is not None:
            share = min(share, max_factor * float(self.class_frequencies[POSITIVE]))
        return allocate_binary_examples(share, self.member_example_count)

    @property
    def sampled_shares(self) -> np.ndarray:
        """Each class's fraction of an epoch's examples."""
        return self.class_frequencies if self.class_counts is None else self.class_counts / self.member_example_count

    @property
    def sampled_prevalence(self) -> float:
        return float(self.sampled_shares[POSITIVE])

    @property
    def balancing_weights(self) -> np.ndarray:
        """The factors that give the sampled classes an equal prior. A class with no image keeps 1."""
        shares = self.sampled_shares
        return 1 / np.where(shares > 0, shares * len(shares), 1)

    @property
    def class_weights(self) -> np.ndarray:
        """The loss weight of each logit's class."""
        weight, weights = self.pool.config.positive_weight, np.ones(self.pool.schema.count_logits(self.pool.config))
        if self.pool.task.is_multiclass:
            return self.balancing_weights if weight == "balanced" else weights
        weights[POSITIVE] = compute_prior_odds_ratio(0.5, self.sampled_prevalence) if weight == "balanced" else weight
        return weights

    @property
    def odds_ratio(self) -> float | list[float]:
        """The factor on the odds that undoes oversampling, class weights and external or pseudo-labelled images.

        Multiclass has a factor a class, which leads to an equal prior: the likeliest class then maximises balanced
        accuracy.
        """
        if self.pool.task.is_multiclass:
            return (self.balancing_weights / self.class_weights).tolist()
        prevalence = self.pool.compute_class_prior(self.split.training)[POSITIVE]
        return float(compute_prior_odds_ratio(prevalence, self.sampled_prevalence) / self.class_weights[POSITIVE])

    @cached_property
    def smote_neighbours(self) -> tuple[np.ndarray, np.ndarray]:
        positives = self.split.training[self.split.targets == POSITIVE]
        return positives, find_nearest_images(self.pool.images, positives)

    def plan_epoch(self, epoch: int) -> BatchPlan:
        """Return the batches of `epoch`, counted from 0."""
        config, split, count = self.pool.config, self.split, self.member_example_count
        seed = (config.seed, split.fold)
        member_seeds = [seed, *((*seed, 6, member) for member in range(1, config.members))]
        orders = [sample_epoch(split.targets, self.class_counts, count, each, epoch) for each in member_seeds]
        indices = np.stack(orders, axis=1).ravel()
        rows, labels, class_weights = split.training[indices], split.labels[indices], self.class_weights
        rng = np.random.default_rng((*seed, 4, epoch))
        return plan_training(
            rows,
            build_class_targets(labels, len(class_weights), config.label_smoothing)
            * class_weights[labels, None].astype("float32"),
            rng.integers(2**62, size=(len(rows), 2)),
            self.batch_size,
            AugmentationPolicy(config.augment, config.hair, config.frame),
            metadata=self.pool.metadata,
            dropout=config.uses_dropout,
            smote=sample_smote(rows, *self.smote_neighbours, config.smote, rng) if config.smote else None,
            mixup=sample_mixup(len(rows), self.batch_size // self.shard_count, config.mixup, rng)
            if config.mixup
            else None,
        )
