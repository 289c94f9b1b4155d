"""95% confidence intervals by cluster bootstrap, since the images of one patient are not independent."""

from dataclasses import dataclass
from math import isnan, nan, sqrt
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.sparse import csr_array
from scipy.special import ndtri, stdtrit

from tfmel.metrics.auc import compute_auc
from tfmel.metrics.curves import PARTIAL_AUC_SENSITIVITY, ThresholdCurve
from tfmel.metrics.probabilities import logit, sigmoid

BOOTSTRAP_SAMPLES, UPPER_QUANTILE = 1000, 0.975
# More groups than this are merged at random into this many clusters. Those are independent too, so the variance is
# the same, and the cost of a resample no longer grows with the number of groups.
MAX_CLUSTERS = 2500
MAX_SCORE_EDGES = 256  # resampled curves are binned at this many quantiles of the positive scores
MIN_CLUSTERS = 5  # in each class; with fewer, the bootstrap underestimates the variance
EDGE_TOLERANCE = 1e-9  # a statistic this close to a bound is at it, and has no logit
CURVE_METRICS = ("auc", "pauc", "average_precision")


class Estimate(NamedTuple):
    """A point estimate with its 95% confidence interval. What is undefined is NaN."""

    value: float = nan
    low: float = nan
    high: float = nan

    def to_stored(self) -> dict[str, float | None]:
        """Return the fields for JSON, which has no NaN."""
        return {name: None if isnan(value) else value for name, value in self._asdict().items()}


@dataclass(frozen=True)
class ClusterBootstrap:
    """Resamples of whole clusters of rows. A statistic of them is an array whose entry 0 is that of the data itself."""

    clusters: np.ndarray  # of each row
    weights: np.ndarray  # of shape (clusters, 1 + resamples)

    @classmethod
    def from_groups(cls, groups: np.ndarray, sample_count: int = BOOTSTRAP_SAMPLES) -> "ClusterBootstrap":
        """Draw `sample_count` resamples of rows that belong to `groups`."""
        codes, names = pd.factorize(np.asarray(groups), sort=True)
        cluster_count, rng = min(len(names), MAX_CLUSTERS), np.random.default_rng(0)
        draws = rng.integers(cluster_count, size=(sample_count, cluster_count))
        weights = np.ones((cluster_count, 1 + sample_count), "float32")
        weights[:, 1:] = np.transpose([np.bincount(draw, minlength=cluster_count) for draw in draws])
        return cls(rng.permutation(len(names))[codes] % cluster_count, weights)

    def __getitem__(self, rows: np.ndarray) -> "ClusterBootstrap":
        return ClusterBootstrap(self.clusters[rows], self.weights)

    def count_clusters(self) -> int:
        """Return the number of clusters that have a row."""
        return int(np.count_nonzero(np.bincount(self.clusters)))

    def count_class_clusters(self, targets: np.ndarray) -> list[int]:
        """Return `count_clusters` for the rows of each class in `targets`, in ascending order."""
        return sorted(self[targets == target].count_clusters() for target in np.unique(targets))

    def resample_mean(self, values: np.ndarray) -> np.ndarray:
        """Return the mean of `values`, which is NaN in a resample with no rows."""
        totals = [np.bincount(self.clusters, weights, len(self.weights)) for weights in (values, None)]
        # A sparse product skips the empty clusters, and starts no threads to spin on a busy machine.
        sums, counts = (csr_array(np.array(totals, "float32")) @ self.weights).astype(float)
        with np.errstate(invalid="ignore"):
            return sums / counts

    def resample_histogram(self, bin_indices: np.ndarray, bin_count: int) -> np.ndarray:
        """Return the number of rows in each of `bin_count` bins, with shape (bins, 1 + resamples)."""
        entries = np.ones(len(bin_indices), "float32"), (bin_indices, self.clusters)
        return csr_array(entries, (bin_count, len(self.weights))) @ self.weights

    def resample_curve_metrics(self, is_positive: np.ndarray, scores: np.ndarray) -> dict[str, np.ndarray]:
        """Return the CURVE_METRICS of `scores`, which are NaN in a resample with one class."""
        if len(edges := np.unique(-scores[is_positive])) > MAX_SCORE_EDGES:
            edges = np.unique(np.quantile(-scores[is_positive], np.linspace(0, 1, MAX_SCORE_EDGES), method="nearest"))
        # Only the rank among the positive scores matters: even bins lie between two edges, and odd bins equal one.
        ranks = np.searchsorted(edges, -scores)
        bin_indices = 2 * ranks + (edges.take(ranks, mode="clip") == -scores)
        positives, negatives = (
            self[rows].resample_histogram(bin_indices[rows], 2 * len(edges) + 1) for rows in (is_positive, ~is_positive)
        )
        true_positives, false_positives = positives.cumsum(0), negatives.cumsum(0)
        with np.errstate(invalid="ignore"):
            # A bin is a straight segment of the ROC curve, which ends at this sensitivity and specificity.
            sensitivity, rise = true_positives / true_positives[-1], positives / true_positives[-1]
            specificity, run = 1 - false_positives / false_positives[-1], negatives / false_positives[-1]
            partial_rise = np.minimum(np.maximum(sensitivity - PARTIAL_AUC_SENSITIVITY, 0), rise)
            areas = (
                rise * (specificity + run / 2),
                partial_rise * (specificity + run * partial_rise / np.maximum(2 * rise, 1e-30)),
                rise * true_positives / np.maximum(true_positives + false_positives, 1),
            )
        return {name: area.sum(0, float) for name, area in zip(CURVE_METRICS, areas, strict=True)}

    def estimate_proportion(self, is_success: np.ndarray) -> Estimate:
        """Return the mean of `is_success`, with Wilson's interval at the sample size that the resamples imply.

        A standard error would give no width at 0% and 100%, and too little near them.
        """
        if not len(is_success):
            return Estimate()
        value, cluster_count = float(is_success.mean()), self.count_clusters()
        sample_size, quantile = float(cluster_count), ndtri(UPPER_QUANTILE)
        if 0 < value < 1 and cluster_count >= MIN_CLUSTERS:
            variance = max(np.nanvar(self.resample_mean(is_success)), value * (1 - value) / len(is_success))
            sample_size, quantile = value * (1 - value) / variance, stdtrit(cluster_count - 1, UPPER_QUANTILE)
        ratio = float(quantile**2 / sample_size)
        centre, radius = value + ratio / 2, sqrt(ratio * (value * (1 - value) + ratio / 4))
        low, high = ((centre + sign * radius) / (1 + ratio) for sign in (-1, 1))
        return Estimate(value, min(max(low, 0.0), value), max(min(high, 1.0), value))


def compute_margin(samples: np.ndarray, cluster_count: int) -> float:
    """Return half the width of Student's interval for a statistic of `ClusterBootstrap` with `samples`.

    `cluster_count` is that of the rarer class, which bounds the degrees of freedom. If it is too low, return NaN.
    """
    if cluster_count < MIN_CLUSTERS:
        return nan
    standard_error = np.nanstd(samples[1:]) * sqrt(cluster_count / (cluster_count - 1))
    return float(stdtrit(cluster_count - 1, UPPER_QUANTILE) * standard_error)


def build_estimate(value: float, samples: np.ndarray, cluster_count: int, maximum: float = 1.0) -> Estimate:
    """Return `value`, which lies from 0 to `maximum`, with `compute_margin` of `samples` and `cluster_count` around it.

    The margin applies on the logit scale, which covers better than percentiles do when the positives are few.
    """
    share, margin = value / maximum, compute_margin(samples, cluster_count)
    if isnan(margin):
        return Estimate(value)
    if not EDGE_TOLERANCE < share < 1 - EDGE_TOLERANCE:
        return Estimate(value, max(value - margin, 0.0), max(min(value + margin, maximum), value))
    low, high = maximum * sigmoid(logit(np.array(share)) + np.array([-1, 1]) * margin / (value * (1 - share)))
    return Estimate(value, min(float(low), value), max(float(high), value))


def estimate_curve_metrics(
    is_positive: np.ndarray, scores: np.ndarray, bootstrap: ClusterBootstrap
) -> dict[str, Estimate]:
    """Return the CURVE_METRICS of `scores` for the labels `is_positive`, with intervals from `bootstrap`."""
    if is_positive.all() or not is_positive.any():
        return dict.fromkeys(CURVE_METRICS, Estimate())
    curve, cluster_count = ThresholdCurve.from_scores(is_positive, scores), bootstrap.count_class_clusters(is_positive)
    values = compute_auc(is_positive, scores), curve.compute_partial_auc(), curve.compute_average_precision()
    samples, maxima = bootstrap.resample_curve_metrics(is_positive, scores), (1, 1 - PARTIAL_AUC_SENSITIVITY, 1)
    return {
        name: build_estimate(value, samples[name], cluster_count[0], maximum)
        for name, value, maximum in zip(CURVE_METRICS, values, maxima, strict=True)
    }


def average_class_samples(samples: list[np.ndarray]) -> np.ndarray:
    """Return the mean over classes of their `samples`. A class that a resample lacks keeps its value in the data."""
    return np.mean([np.where(np.isnan(entries), entries[0], entries) for entries in samples], axis=0)


def resample_auc(targets: np.ndarray, scores: np.ndarray, bootstrap: ClusterBootstrap) -> np.ndarray:
    """Return the AUC of `scores` for `targets` in `bootstrap`: the macro AUC, if each class has a column."""
    if scores.ndim == 1:
        return bootstrap.resample_curve_metrics(targets == 1, scores)["auc"]
    return average_class_samples(
        [resample_auc(targets == target, scores[:, target], bootstrap) for target in np.unique(targets)]
    )


def count_limiting_clusters(targets: np.ndarray, bootstrap: ClusterBootstrap) -> int:
    """Return the `cluster_count` of `build_estimate`. Classes that are too rare count only if no two others remain."""
    counts = bootstrap.count_class_clusters(targets)
    return max(counts[0], min(counts[-2], MIN_CLUSTERS)) if len(counts) > 1 else 0


def estimate_auc(targets: np.ndarray, scores: np.ndarray, bootstrap: ClusterBootstrap) -> Estimate:
    """Return the AUC or macro AUC of `scores` for `targets`, with an interval from `bootstrap`."""
    if len(np.unique(targets)) < 2:
        return Estimate()
    samples = resample_auc(targets, scores, bootstrap)
    return build_estimate(compute_auc(targets, scores), samples, count_limiting_clusters(targets, bootstrap))


def compute_auc_interval(
    targets: np.ndarray, scores: np.ndarray, groups: np.ndarray, sample_count: int = BOOTSTRAP_SAMPLES
) -> Estimate:
    """Return the AUC of `scores` for `targets`, with an interval from `sample_count` resamples of `groups`."""
    return estimate_auc(np.asarray(targets), np.asarray(scores), ClusterBootstrap.from_groups(groups, sample_count))


def compute_paired_difference(
    targets: np.ndarray, first: np.ndarray, second: np.ndarray, groups: np.ndarray
) -> Estimate:
    """Return AUC(`first`) - AUC(`second`) for `targets`, with an interval from paired resamples of `groups`."""
    targets, bootstrap = np.asarray(targets), ClusterBootstrap.from_groups(groups)
    value = compute_auc(targets, first) - compute_auc(targets, second)
    samples = resample_auc(targets, np.asarray(first), bootstrap) - resample_auc(targets, np.asarray(second), bootstrap)
    margin = compute_margin(samples, count_limiting_clusters(targets, bootstrap))
    return Estimate(value, value - margin, value + margin)
