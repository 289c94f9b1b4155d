"""Platt scaling: a linear map of logits with a positive slope, which preserves the ranking. Exports ship it."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tfmel.metrics.probabilities import logit, sigmoid

if TYPE_CHECKING:
    import pandas as pd

MIN_SLOPE = 1e-3  # scores worse than chance still keep their order
MIN_PROBABILITY = 1e-15
FALLBACK_FOLD_COUNT, MAX_FOLD_COUNT, BIN_COUNT = 5, 20, 10


def compute_class_logits(scores: np.ndarray) -> np.ndarray:
    """Return logits of shape (classes, images) whose softmax is `scores`."""
    if scores.ndim == 2:
        return np.log(np.ascontiguousarray(scores.T).clip(MIN_PROBABILITY))
    return np.stack([np.zeros(len(scores)), logit(scores)])


def compute_softmax(logits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the softmax of `logits` along axis 0, and the logarithm of its denominator."""
    maxima = logits.max(axis=0)
    totals = (exponentials := np.exp(logits - maxima)).sum(axis=0)
    return exponentials / totals, maxima + np.log(totals)


def fit_coefficients(logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return the slope of `logits`, then an intercept for each class, fitted to soft `labels` by Newton's method."""
    observed = np.append(np.sum(labels * logits), labels.sum(axis=1))

    def evaluate(coefficients: np.ndarray) -> tuple[np.ndarray, float]:
        probabilities, log_totals = compute_softmax(coefficients[0] * logits + coefficients[1:, None])
        return probabilities, float(log_totals.sum() - coefficients @ observed)

    coefficients = np.append(0, np.log(labels.mean(axis=1)))
    probabilities, loss = evaluate(coefficients)
    for _ in range(100):
        deviations, counts = logits - (probabilities * logits).sum(axis=0), probabilities.sum(axis=1)
        weighted, hessian = probabilities * deviations, np.empty((len(observed), len(observed)))
        hessian[0] = hessian[:, 0] = np.append(np.sum(weighted * deviations), weighted.sum(axis=1))
        hessian[1:, 1:] = np.diag(counts) - np.einsum("in,jn->ij", probabilities, probabilities)
        gradient = np.append(np.sum(probabilities * logits), counts) - observed
        # Only differences between intercepts matter, so the Hessian is singular.
        step = np.linalg.lstsq(hessian, gradient, rcond=1e-12)[0]
        if step @ gradient < 1e-10 * logits.shape[1]:
            return coefficients - step
        while (result := evaluate(coefficients - step))[1] > loss and np.abs(step).max() > 1e-9:
            step /= 2
        coefficients, (probabilities, loss) = coefficients - step, result
    return coefficients


class Calibration(NamedTuple):
    """The slope and intercept of Platt scaling. Calling it maps scores to calibrated probabilities.

    For multiclass, the slope multiplies the logarithm of each probability, and each class has an intercept.
    """

    slope: float
    intercept: float | list[float]

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any]) -> "Calibration":
        """Return the calibration whose fields are among the entries of `stored`."""
        return cls(stored["slope"], stored["intercept"])

    @classmethod
    def fit(cls, targets: np.ndarray, scores: np.ndarray) -> "Calibration":
        """Fit `scores` to `targets`. Platt's label smoothing keeps a separable fit finite."""
        targets, scores = np.asarray(targets, int), np.asarray(scores, float)
        logits = compute_class_logits(scores)
        smoothing = 1 / (np.bincount(targets)[targets] + 2)
        labels = np.where(np.arange(len(logits))[:, None] == targets, 1 - smoothing, smoothing / (len(logits) - 1))
        slope, *intercepts = fit_coefficients(logits, labels).tolist()
        if slope < MIN_SLOPE:
            slope, intercepts = MIN_SLOPE, (np.log(labels.mean(axis=1)) - MIN_SLOPE * logits.mean(axis=1)).tolist()
        return cls(slope, intercepts if scores.ndim == 2 else intercepts[1] - intercepts[0])

    def __call__(self, scores: np.ndarray) -> np.ndarray:
        if isinstance(self.intercept, list):
            return compute_softmax(self.slope * compute_class_logits(scores) + np.array(self.intercept)[:, None])[0].T
        return sigmoid(self.slope * logit(scores) + self.intercept)


def iterate_held_out_masks(oof: "pd.DataFrame") -> Iterator[np.ndarray]:
    """Yield a row mask for each fold of `oof`. A single fold is split into five by `group`, and many are merged."""
    folds = np.unique(oof.fold.to_numpy(), return_inverse=True)[1] % MAX_FOLD_COUNT
    if not folds.any():
        # Round-robin in order of class and count, which stratifies the folds.
        groups = oof.groupby("group").target.agg(["max", "sum"]).sort_values(["max", "sum"], kind="stable")
        folds = groups.index.get_indexer(oof.group) % FALLBACK_FOLD_COUNT
    for fold in np.unique(folds):
        yield folds == fold


def calibrate_out_of_fold(oof: "pd.DataFrame", scores: np.ndarray) -> np.ndarray:
    """Return the `scores` of the rows of `oof`, each calibrated by a fit on the other folds."""
    calibrated, targets = scores.copy(), oof.target.to_numpy()
    for held_out in iterate_held_out_masks(oof):
        if not held_out.all():
            calibrated[held_out] = Calibration.fit(targets[~held_out], scores[~held_out])(scores[held_out])
    return calibrated


def compute_calibration_curve(targets: np.ndarray, probabilities: np.ndarray) -> dict[str, np.ndarray]:
    """Return the `count` of each of ten quantile bins, and its mean `predicted` and `observed` probabilities.

    For multiclass, those are the probability of the likeliest class and how often it is the target.
    """
    if probabilities.ndim == 2:
        targets, probabilities = probabilities.argmax(axis=1) == targets, probabilities.max(axis=1)
    bin_indices = np.searchsorted(np.quantile(probabilities, np.linspace(0, 1, BIN_COUNT + 1)[1:-1]), probabilities)
    counts, predicted, observed = (np.bincount(bin_indices, weights) for weights in (None, probabilities, targets))
    counts, predicted, observed = (totals[counts > 0] for totals in (counts, predicted, observed))
    return {"count": counts, "predicted": predicted / counts, "observed": observed / counts}


def compute_calibration_metrics(targets: np.ndarray, probabilities: np.ndarray) -> dict[str, float]:
    """Return the Brier score, log loss and expected calibration error of `probabilities`, at the data's prevalence."""
    bins, logits = compute_calibration_curve(targets, probabilities), compute_class_logits(probabilities)
    labels = np.eye(len(logits))[targets] if probabilities.ndim == 2 else targets
    return {
        "brier": float(np.sum((probabilities - labels) ** 2) / len(targets)),
        "log_loss": float(np.mean(compute_softmax(logits)[1] - logits[targets, np.arange(len(targets))])),
        "calibration_error": float(np.average(np.abs(bins["predicted"] - bins["observed"]), weights=bins["count"])),
    }
