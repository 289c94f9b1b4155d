"""The exact area under the ROC curve. Keras's own metric bins the scores, which is too coarse for rare positives."""

import numpy as np


def compute_auc(targets: np.ndarray, scores: np.ndarray) -> float:
    """Return the ROC AUC of `scores` for binary `targets`. Tied scores count half.

    With a column of `scores` for each class, return the macro AUC: the mean over the classes in `targets` of each
    against the rest.

    Importing scikit-learn's would double the start-up time of `tfmel runs`.
    """
    targets, scores = np.asarray(targets, int), np.asarray(scores)
    if scores.ndim == 2:
        return float(np.mean([compute_auc(targets == target, scores[:, target]) for target in np.unique(targets)]))
    positive = targets == 1
    negatives, positives = np.sort(scores[~positive]), scores[positive]
    rank_sums = np.searchsorted(negatives, positives, "left") + np.searchsorted(negatives, positives, "right")
    return float(rank_sums.sum() / (2 * len(positives) * len(negatives)))


def compute_auc_if_defined(targets: np.ndarray, scores: np.ndarray) -> float | None:
    """Return `compute_auc`, or None if `targets` has fewer than two classes."""
    return compute_auc(targets, scores) if len(np.unique(targets)) > 1 else None
