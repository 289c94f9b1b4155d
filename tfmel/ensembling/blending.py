"""Fitting the weights of a blend. Scores have the shapes that `Blend` takes."""

from collections.abc import Iterable
from itertools import combinations, permutations

import numpy as np
import pandas as pd

from tfmel.ensembling.blend import Blend, compute_logits, normalize_logits
from tfmel.metrics.calibration import iterate_held_out_masks
from tfmel.metrics.probabilities import logit, sigmoid
from tfmel.metrics.selection import compute_metric

BLEND_METHODS = ("logits", "ranks", "grid", "fitted")
FITTED_METHODS = ("grid", "fitted")
GRID_STEPS = 10
L2_PENALTY = 1.0  # on deviations from equal weights, which regularises collinear models
REFINEMENT_STEPS = (0.2, 0.1, 0.05)  # the weight that one move transfers between two members
MAX_MOVES_PER_STEP = 10


def select_best_weights(
    candidates: Iterable[np.ndarray], method: str, targets: np.ndarray, scores: np.ndarray, metric: str
) -> np.ndarray:
    """Return the first of the weights `candidates` with which `method` gives `scores` the best `metric`."""
    return max(candidates, key=lambda weights: compute_metric(metric, targets, Blend(method, weights, scores)(scores)))


def search_grid_weights(targets: np.ndarray, scores: np.ndarray, metric: str) -> np.ndarray:
    """Return the weights, in positive tenths, that give `scores` the best `metric` for `targets`."""
    cuts = combinations(range(1, GRID_STEPS), scores.shape[1] - 1)
    candidates = (np.diff([0, *cut, GRID_STEPS]) / GRID_STEPS for cut in cuts)
    return select_best_weights(candidates, "grid", targets, scores, metric)


def refine_weights(weights: np.ndarray, targets: np.ndarray, scores: np.ndarray, metric: str) -> np.ndarray:
    """Return the `weights` of the logits of `scores`, after the transfers between members that improve `metric`."""
    identity = np.eye(len(weights))
    for step in REFINEMENT_STEPS:
        for _ in range(MAX_MOVES_PER_STEP):
            moves = (
                weights + min(step, weights[source]) * (identity[destination] - identity[source])
                for source, destination in permutations(range(len(weights)), 2)
                if weights[source] > 0
            )
            if (best := select_best_weights([weights, *moves], "fitted", targets, scores, metric)) is weights:
                break
            weights = best
    return weights


def fit_logistic_regression(targets: np.ndarray, scores: np.ndarray) -> tuple[np.ndarray, float]:
    """Return the non-negative weight of each member's logits in `scores`, and the intercept."""
    from scipy.optimize import minimize

    logits, model_count = np.moveaxis(compute_logits(scores), 1, -1), scores.shape[1]
    means = logits.mean(0) if scores.ndim == 2 else np.zeros(model_count)
    logits = logits - means
    if scores.ndim == 3:  # the scores are at an equal prior, so each class counts equally
        one_hot, counts = np.eye(scores.shape[2])[targets], np.bincount(targets)
        row_weights = (len(targets) / np.count_nonzero(counts) / counts[targets])[:, None]

    def compute_loss(coefficients: np.ndarray) -> tuple[float, np.ndarray]:
        z, deviations = logits @ coefficients[1:] + coefficients[0], coefficients[1:] - coefficients[1:].mean()
        if scores.ndim == 2:
            total, residuals = np.sum(np.logaddexp(0, z) - targets * z), sigmoid(z) - targets
        else:
            z = normalize_logits(z)
            total, residuals = -np.sum(row_weights * one_hot * z), row_weights * (np.exp(z) - one_hot)
        gradient = np.tensordot(residuals, logits, residuals.ndim) + 2 * L2_PENALTY * deviations
        return total + L2_PENALTY * deviations @ deviations, np.append(residuals.sum(), gradient)

    initial = np.append(logit(targets.mean(), 1e-3), np.full(model_count, 1 / model_count))
    result = minimize(compute_loss, initial, jac=True, bounds=[(None, None)] + [(0, None)] * model_count).x
    return result[1:], float(result[0] - means @ result[1:]) if scores.ndim == 2 else 0.0


def fit_blend(method: str, targets: np.ndarray, scores: np.ndarray, metric: str = "auto") -> Blend:
    """Fit a blend by `method` to out-of-fold `scores` and their `targets`. A fitted method optimises `metric`."""
    weights = np.full(scores.shape[1], 1 / scores.shape[1])
    if method == "grid":
        weights = search_grid_weights(targets, scores, metric)
    elif method == "fitted":
        coefficients, _ = fit_logistic_regression(targets, scores)
        weights = coefficients / coefficients.sum() if coefficients.any() else weights
        weights = weights if metric == "auto" else refine_weights(weights, targets, scores, metric)
    return Blend(method, weights, scores)


def blend_out_of_fold(blend: Blend, oof: pd.DataFrame, metric: str = "auto") -> np.ndarray:
    """Return the blended scores of `oof`. If `blend` has fitted weights, refit them for `metric` without each fold."""
    blended, targets = blend(blend.reference), oof.target.to_numpy(int)
    for held_out in iterate_held_out_masks(oof) if blend.method in FITTED_METHODS else ():
        # With one class left to fit to, equal weights are the only choice that has not seen the fold.
        method = blend.method if len(set(targets[~held_out])) > 1 else "logits"
        blended[held_out] = fit_blend(method, targets[~held_out], blend.reference[~held_out], metric)(
            blend.reference[held_out]
        )
    return blended
