"""The statistics of a diagnostic accuracy study, each with its interval."""

from typing import Any

import numpy as np

from tfmel.metrics.intervals import (
    ClusterBootstrap,
    Estimate,
    average_class_samples,
    build_estimate,
    count_limiting_clusters,
    estimate_auc,
)
from tfmel.metrics.selection import compute_balanced_accuracy, compute_brier_score

DECISION_METRICS = ("sensitivity", "specificity", "ppv", "npv")


def summarize_decisions(is_positive: np.ndarray, is_flagged: np.ndarray, bootstrap: ClusterBootstrap) -> dict[str, Any]:
    """Return the 2x2 counts of `is_flagged` against `is_positive`, and estimates of the DECISION_METRICS."""
    cells = np.bincount(2 * is_positive + is_flagged, minlength=4).tolist()
    counts = {"tp": cells[3], "fp": cells[1], "fn": cells[2], "tn": cells[0]}
    is_correct, denominators = is_positive == is_flagged, (is_positive, ~is_positive, is_flagged, ~is_flagged)
    return counts | {
        name: bootstrap[rows].estimate_proportion(is_correct[rows])
        for name, rows in zip(DECISION_METRICS, denominators, strict=True)
    }


def estimate_brier_score(targets: np.ndarray, probabilities: np.ndarray, bootstrap: ClusterBootstrap) -> Estimate:
    """Return the Brier score of two-class `probabilities` for `targets`, with an interval from `bootstrap`."""
    return build_estimate(
        compute_brier_score(targets, probabilities),
        bootstrap.resample_mean((probabilities - targets) ** 2),
        bootstrap.count_class_clusters(targets)[0],
    )


def estimate_multiclass_metrics(
    targets: np.ndarray, scores: np.ndarray, bootstrap: ClusterBootstrap
) -> dict[str, Estimate]:
    """Return the balanced accuracy, macro AUC and accuracy of `scores`, over the classes in `targets`."""
    is_correct = scores.argmax(axis=1) == targets
    class_masks = [targets == target for target in np.unique(targets)]
    recalls = average_class_samples([bootstrap[rows].resample_mean(is_correct[rows]) for rows in class_masks])
    cluster_count = count_limiting_clusters(targets, bootstrap)
    return {
        "balanced_accuracy": build_estimate(compute_balanced_accuracy(targets, scores), recalls, cluster_count),
        "macro_auc": estimate_auc(targets, scores, bootstrap),
        "accuracy": bootstrap.estimate_proportion(is_correct),
    }


def compute_confusion_matrix(targets: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """Return the count of each of the `targets` (rows) by the likeliest class of `scores` (columns)."""
    class_count = scores.shape[1]
    return np.bincount(targets * class_count + scores.argmax(axis=1), minlength=class_count**2).reshape(class_count, -1)


def compute_net_benefit(is_positive: np.ndarray, probabilities: np.ndarray, risks: np.ndarray) -> np.ndarray:
    """Return, for each of `risks`, the true positives less the false positives weighted by its odds, for each row."""
    true_positives, false_positives = (
        rows.sum() - np.searchsorted(np.sort(probabilities[rows]), risks) for rows in (is_positive, ~is_positive)
    )
    return (true_positives - false_positives * risks / (1 - risks)) / len(is_positive)
