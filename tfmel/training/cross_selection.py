"""Out-of-fold scores that checkpoint selection cannot inflate.

The epoch with the best validation AUC is partly the luckiest one. So each half of the validation fold selects its own
best epoch, and is scored with the weights that the other half selected.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pandas as pd

from tfmel.artifacts.checkpoint import NO_SCORE, Checkpoint
from tfmel.metrics.auc import compute_auc
from tfmel.metrics.probabilities import logit, sigmoid
from tfmel.utils.arrays import Arrays

Metric = Callable[[np.ndarray, np.ndarray], float]  # of targets and scores


@dataclass(frozen=True)
class CrossSelector:
    """`targets` and `halves` (0 or 1) have one entry per validation image. A higher `metric` is better."""

    targets: np.ndarray
    halves: np.ndarray
    metric: Metric = compute_auc

    @classmethod
    def from_groups(cls, targets: np.ndarray, groups: np.ndarray, metric: Metric = compute_auc) -> "CrossSelector":
        """Split the images into halves that keep `groups` whole, alternating in order of their sums of targets."""
        target_sums = pd.Series(targets).groupby(groups).sum().sort_values(kind="stable")
        return cls(targets, target_sums.index.get_indexer(groups) % 2, metric)

    def update_checkpoint(
        self, checkpoint: Checkpoint, current: Arrays, previous_best: Arrays, scores: np.ndarray | None
    ) -> None:
        """Update each half's selection after an epoch whose result is already in `checkpoint.best` and its progress.

        Args:
            checkpoint: Its `half_best` entries are left empty where they would repeat `best`.
            current: The weights that the epoch validated.
            previous_best: The value of `checkpoint.best` before the epoch.
            scores: The epoch's validation scores, or None if the epoch is selected regardless of them.
        """
        progress = checkpoint.progress
        if progress.epoch == 1:
            progress.half_best_aucs, progress.half_best_epochs = [NO_SCORE, NO_SCORE], [-1, -1]
        if scores is not None:
            logits = logit(scores)
            progress.logit_moments[str(progress.epoch - 1)] = [
                logits.mean(axis=0).tolist(),
                logits.std(axis=0).tolist(),
            ]
        for half, best_value in enumerate(progress.half_best_aucs):
            is_in_half, value = self.halves == half, None
            if scores is not None and len(set(self.targets[is_in_half])) > 1:
                value = self.metric(self.targets[is_in_half], scores[is_in_half])
            weights = checkpoint.half_best[half] or previous_best
            if value is None or value > best_value:
                weights, progress.half_best_epochs[half] = current, progress.epoch - 1
                progress.half_best_aucs[half] = NO_SCORE if value is None else value
            entry = {} if progress.half_best_epochs[half] == progress.best_epoch else weights
            checkpoint.half_best = (entry, checkpoint.half_best[1]) if half == 0 else (checkpoint.half_best[0], entry)

    def assign_weights(self, checkpoint: Checkpoint, test_count: int) -> list[tuple[Arrays, np.ndarray]]:
        """Return each set of weights with a mask of the images that it scores, over validation and then test images.

        The test images get `checkpoint.best`, which comes last.
        """
        halves, assignments = np.concatenate([self.halves, np.full(test_count, -1)]), []
        uses_best = np.ones(len(halves), bool)
        for half, weights in enumerate(checkpoint.half_best):
            if weights and not checkpoint.average:
                assignments.append((weights, halves == 1 - half))
                uses_best &= halves != 1 - half
        return [*assignments, (checkpoint.best, uses_best)]

    def align_scores(self, checkpoint: Checkpoint, scores: np.ndarray) -> np.ndarray:
        """Map the validation `scores` of each half to the scale of `checkpoint.best`, using no label.

        Epochs differ in confidence, which would misrank the images of one half against those of the other.
        """
        progress, aligned = checkpoint.progress, scores.copy()
        for half, epoch in enumerate(progress.half_best_epochs):
            if checkpoint.half_best[half] and not checkpoint.average:
                mean, std = np.array(progress.logit_moments[str(epoch)])
                best_mean, best_std = np.array(progress.logit_moments[str(progress.best_epoch)])
                mask, has_spread = self.halves == 1 - half, std * best_std > 0
                factor = np.where(has_spread, best_std, 1) / np.where(has_spread, std, 1)
                aligned[mask] = sigmoid((logit(scores[mask]) - mean) * factor + best_mean)
        return aligned if aligned.ndim == 1 else aligned / aligned.sum(axis=1, keepdims=True)
