"""ROC and precision-recall curves, partial AUC and operating points.

Importing scikit-learn's would add a second to every training run. The tests compare the two.
"""

from dataclasses import dataclass

import numpy as np

PARTIAL_AUC_SENSITIVITY = 0.8  # as in ISIC 2024


@dataclass(frozen=True)
class ThresholdCurve:
    """Cumulative true and false positive counts at each distinct score."""

    thresholds: np.ndarray  # descending; a score at or above a threshold is predicted positive
    true_positives: np.ndarray
    false_positives: np.ndarray

    @classmethod
    def from_scores(cls, targets: np.ndarray, scores: np.ndarray) -> "ThresholdCurve":
        """Build the curve of `scores` for binary `targets`."""
        negated_thresholds, indices = np.unique(-np.asarray(scores), return_inverse=True)
        positive = np.asarray(targets) == 1
        return cls(
            -negated_thresholds,
            *(
                np.cumsum(np.bincount(indices[rows], minlength=len(negated_thresholds)))
                for rows in (positive, ~positive)
            ),
        )

    @property
    def sensitivity(self) -> np.ndarray:
        return self.true_positives / self.true_positives[-1]

    @property
    def specificity(self) -> np.ndarray:
        return 1 - self.false_positives / self.false_positives[-1]

    @property
    def precision(self) -> np.ndarray:
        return self.true_positives / (self.true_positives + self.false_positives)

    def compute_average_precision(self) -> float:
        """Return the mean precision, weighted by the increments of recall."""
        return float(np.diff(self.sensitivity, prepend=0) @ self.precision)

    def compute_partial_auc(self, min_sensitivity: float = PARTIAL_AUC_SENSITIVITY) -> float:
        """Return the ROC area above `min_sensitivity`. Above 0.8, the maximum is 0.2 and chance is 0.02."""
        x, y = np.append(0, self.sensitivity), np.append(1, self.specificity)
        first = int(np.searchsorted(x, min_sensitivity, "right"))
        start = np.interp(min_sensitivity, x[first - 1 : first + 1], y[first - 1 : first + 1])
        return float(np.trapezoid(np.append(start, y[first:]), np.append(min_sensitivity, x[first:])))

    def find_threshold(self, sensitivity: float) -> float:
        """Return the highest threshold that reaches `sensitivity`."""
        return float(self.thresholds[np.searchsorted(self.sensitivity, sensitivity - 1e-12)])
