"""The metrics that choose a checkpoint, a trial, blend weights or a run.

Two-class scores are probabilities at the data's prevalence. Multiclass scores are probabilities at an equal class
prior, so every multiclass metric weights the classes equally.
"""

from collections.abc import Callable

import numpy as np

from tfmel.metrics.auc import compute_auc
from tfmel.metrics.calibration import MIN_PROBABILITY
from tfmel.metrics.curves import ThresholdCurve
from tfmel.metrics.probabilities import logit
from tfmel.utils.errors import UserError

Metric = Callable[[np.ndarray, np.ndarray], float]


def build_curve_metric(summarize: Callable[[ThresholdCurve], float]) -> Metric:
    """Return a metric that applies `summarize` to the curve of the positive class, or averages it over classes."""

    def compute(targets: np.ndarray, scores: np.ndarray) -> float:
        if scores.ndim == 1:
            return summarize(ThresholdCurve.from_scores(targets, scores))
        return float(np.mean([compute(targets == target, scores[:, target]) for target in np.unique(targets)]))

    return compute


def average_over_classes(targets: np.ndarray, values: np.ndarray) -> float:
    """Return the mean, over the classes in `targets`, of each class's mean of `values`."""
    return float(np.mean([values[targets == target].mean() for target in np.unique(targets)]))


def compute_balanced_accuracy(targets: np.ndarray, scores: np.ndarray) -> float:
    """Return the mean recall of the likeliest class at an equal prior. For two classes, that is above prevalence."""
    predictions = scores.argmax(axis=1) if scores.ndim == 2 else scores >= targets.mean()
    return average_over_classes(targets, predictions == targets)


def compute_brier_score(targets: np.ndarray, scores: np.ndarray) -> float:
    """Return the mean squared error of `scores`, summed over the columns if there are several."""
    if scores.ndim == 1:
        return float(np.mean((scores - targets) ** 2))
    return average_over_classes(targets, ((scores - np.eye(scores.shape[1])[targets]) ** 2).sum(axis=1))


def compute_log_loss(targets: np.ndarray, scores: np.ndarray) -> float:
    """Return the mean cross-entropy of `scores`."""
    if scores.ndim == 1:
        return float(np.mean(np.logaddexp(0, logit(scores) * (1 - 2 * targets))))
    return average_over_classes(targets, -np.log(scores[np.arange(len(targets)), targets].clip(MIN_PROBABILITY)))


METRICS: dict[str, Metric] = {
    "auto": compute_auc,
    "auc": compute_auc,
    "macro_auc": compute_auc,
    "pauc": build_curve_metric(ThresholdCurve.compute_partial_auc),
    "average_precision": build_curve_metric(ThresholdCurve.compute_average_precision),
    "balanced_accuracy": compute_balanced_accuracy,
    "brier": compute_brier_score,
    "log_loss": compute_log_loss,
}
LOSS_METRICS = ("brier", "log_loss")  # lower is better


def check_metric(name: str) -> None:
    """Raise `UserError` unless `name` is one of `METRICS`."""
    if name not in METRICS:
        raise UserError(f"The metric must be one of {', '.join(METRICS)}, not {name!r}")


def get_metric_sign(name: str) -> int:
    """Return the factor, 1 or -1, between `compute_metric` and the usual value of the metric `name`."""
    return -1 if name in LOSS_METRICS else 1


def compute_metric_value(name: str, targets: np.ndarray, scores: np.ndarray) -> float:
    """Return the metric `name` of `scores` for `targets`, as it is reported."""
    check_metric(name)
    return METRICS[name](np.asarray(targets, int), np.asarray(scores, float))


def compute_metric(name: str, targets: np.ndarray, scores: np.ndarray) -> float:
    """Return the metric `name` of `scores` for `targets`, signed so that higher is better. It has no lower bound."""
    return get_metric_sign(name) * compute_metric_value(name, targets, scores)
