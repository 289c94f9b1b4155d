"""Estimating, from one fold's score of each image, how the mean of all folds scores new images.

Out-of-fold scores come from one model each, and `predict` averages several. Averaging cancels the models' differences
in offset and scale and much of their noise, so fewer positives score low, and a threshold or a calibration fitted on
single scores misses its target.

Everything here is by class, so it serves for fitting and never as a measure of accuracy.
"""

from itertools import product
from typing import NamedTuple

import numpy as np

from tfmel.metrics.probabilities import logit, sigmoid

QUADRATURE_NODE_COUNT, FIT_ITERATIONS, MIN_IMAGES_FOR_SCALE, MIN_VARIANCE = 5, 20, 10, 1e-12
MAX_NOISE_SHARE = 0.6  # of a class's variance. Removing too much would put the sensitivity below its target


class FoldDisagreement(NamedTuple):
    """How the folds' logits of one image differ, for the images of each class."""

    offsets: np.ndarray  # of shape (folds, classes, ...)
    scales: np.ndarray  # of the spread within a class, with a mean of 1 over the folds
    variances: np.ndarray  # of what remains, of shape (classes, ...)

    @classmethod
    def estimate(cls, targets: np.ndarray, fold_scores: np.ndarray, class_count: int) -> "FoldDisagreement":
        """Fit `fold_scores` as an effect of the image, which each fold scales and offsets, plus noise.

        Args:
            targets: The class index of each probe image.
            fold_scores: Their scores, of shape (folds, images, ...), NaN where a fold did not score an image.
            class_count: That of the task. A class of which no two folds scored an image gets zeros.
        """
        offsets = np.zeros((len(fold_scores), class_count, *fold_scores.shape[2:]))
        scales, variances = np.ones_like(offsets), np.zeros(offsets.shape[1:])
        is_usable = np.isfinite(fold_scores).reshape(*fold_scores.shape[:2], -1).all(axis=2).sum(axis=0) > 1
        for target in np.unique(targets[is_usable]):
            logits = logit(fold_scores[:, is_usable & (targets == target)])
            offsets[:, target], scales[:, target], variances[target] = fit_fold_effects(logits)
        return cls(offsets, scales, variances)


def fit_fold_effects(logits: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the fields of `FoldDisagreement` for the `logits` of one class, of shape (folds, images, ...).

    Each fold scored other images, so it is compared with the effects of its own, which are then estimated again.
    """
    is_scored, aligned = np.isfinite(logits), logits
    counts = is_scored.sum(axis=1, keepdims=True)

    def compute_moments(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        mean = np.where(is_scored, values, 0).sum(axis=1, keepdims=True) / counts.clip(1)
        variance = np.where(is_scored, (values - mean) ** 2, 0).sum(axis=1, keepdims=True) / counts.clip(1)
        return mean, np.sqrt(variance + MIN_VARIANCE)

    means, deviations = compute_moments(logits)
    for _ in range(FIT_ITERATIONS):
        image_means, image_deviations = compute_moments(np.nanmean(aligned, axis=0))
        scales = deviations / image_deviations if counts.min() >= MIN_IMAGES_FOR_SCALE else np.ones_like(means)
        scales, offsets = scales / scales.mean(axis=0), means - image_means
        aligned = image_means + (logits - means) / scales
    return offsets[:, 0], scales[:, 0], np.nanvar(aligned, axis=0, ddof=1).mean(axis=0)


def limit_variance(targets: np.ndarray, scores: np.ndarray, variances: np.ndarray) -> np.ndarray:
    """Return each class's entry of `variances`, limited to MAX_NOISE_SHARE of the variance of its `scores`' logits."""
    limits = np.zeros_like(variances)
    for target in np.unique(targets):
        limits[target] = MAX_NOISE_SHARE * logit(scores[targets == target]).var(axis=0)
    return np.minimum(variances, limits)


class FoldMean(NamedTuple):
    """What out-of-fold scores imply about the mean of the folds. A blend combines each field of its members'."""

    aligned: np.ndarray  # the scores without their folds' offsets and scales
    smoothed: np.ndarray  # the mean probability of logits spread about those, as the folds' are
    variances: np.ndarray  # for each class, the noise in the logits of `aligned` that averaging cancels

    @classmethod
    def from_single_model(cls, scores: np.ndarray, class_count: int) -> "FoldMean":
        """Return the estimate that leaves `scores`, of a task with `class_count` classes, as they are."""
        return cls(scores, scores, np.zeros((class_count, *scores.shape[1:])))

    @classmethod
    def estimate(
        cls,
        targets: np.ndarray,
        scores: np.ndarray,
        folds: np.ndarray,
        disagreement: FoldDisagreement,
        averaged: list[int],
    ) -> "FoldMean":
        """Return the estimate for the `scores` of images with `targets`.

        `folds` gives the fold that scored each image, and `averaged` the folds that predict, as indices into the
        offsets of `disagreement`.
        """
        offsets = disagreement.offsets - disagreement.offsets[averaged].mean(axis=0)
        scales, logits = disagreement.scales / disagreement.scales[averaged].mean(axis=0), logit(scores)
        for fold, target in set(zip(folds.tolist(), targets.tolist(), strict=True)):
            mean = logits[rows := (folds == fold) & (targets == target)].mean(axis=0)
            logits[rows] = mean - offsets[fold, target] + (logits[rows] - mean) / scales[fold, target]
        variances = limit_variance(targets, sigmoid(logits), disagreement.variances * (1 - 1 / len(averaged)))
        centres, smoothed = np.zeros_like(variances), np.zeros_like(logits)
        for target in np.unique(targets):
            centres[target] = logits[targets == target].mean(axis=0)
        nodes, weights = np.polynomial.hermite_e.hermegauss(QUADRATURE_NODE_COUNT)
        for fold, (node, weight) in product(averaged, zip(nodes, weights / weights.sum(), strict=True)):
            intercepts = centres + offsets[fold] + scales[fold] * (node * np.sqrt(variances) - centres)
            smoothed += weight * sigmoid(intercepts[targets] + scales[fold, targets] * logits)
        return cls(sigmoid(logits), smoothed / len(averaged), variances)

    def simulate(self, targets: np.ndarray) -> np.ndarray:
        """Return scores that are distributed, within each class of `targets`, as the mean of the folds is."""
        simulated, variances = self.smoothed.copy(), limit_variance(targets, self.aligned, self.variances)
        for target in np.unique(targets):
            if variances[target].any():
                logits = logit(self.smoothed[rows := targets == target])
                noise_share = variances[target] / (logit(self.aligned[rows]).var(axis=0) + MIN_VARIANCE)
                simulated[rows] = sigmoid(logits.mean(0) + np.sqrt(1 - noise_share) * (logits - logits.mean(0)))
        return simulated if simulated.ndim == 1 else simulated / simulated.sum(axis=1, keepdims=True)
