"""The result of scoring images with a run."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tfmel.inference.ood import OOD_THRESHOLD


@dataclass(frozen=True)
class RunScores:
    """The scores of n images. A score has the shape that `Task.score_shape` gives."""

    scores: np.ndarray
    fold_scores: np.ndarray  # (folds, n, ...). In a blend, entry i combines the i-th fold of each member
    ood_scores: np.ndarray | None = None  # None if the run has no feature statistics

    @property
    def is_ood(self) -> np.ndarray | None:
        return None if self.ood_scores is None else self.ood_scores > OOD_THRESHOLD

    @property
    def fold_std(self) -> np.ndarray:
        """The folds' standard deviation of each score. For multiclass, it is that of the likeliest class."""
        deviations = self.fold_scores.std(axis=0)
        return deviations if deviations.ndim == 1 else deviations[np.arange(len(deviations)), self.scores.argmax(1)]

    @classmethod
    def from_members(cls, scores: np.ndarray, fold_scores: np.ndarray, members: Sequence["RunScores"]) -> "RunScores":
        """Return `scores` and `fold_scores` with the mean `ood_scores` of those `members` that have any."""
        ood_scores = [member.ood_scores for member in members if member.ood_scores is not None]
        return cls(scores, fold_scores, np.mean(ood_scores, axis=0) if ood_scores else None)
