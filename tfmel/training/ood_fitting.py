"""Fitting a run's out-of-distribution statistics to its labelled images."""

import os

import numpy as np
import pandas as pd

from tfmel.artifacts.run import RunDirectory
from tfmel.inference.ood import OOD_THRESHOLD, FeatureStatistics, compute_image_features
from tfmel.splits.interleaving import interleave_classes
from tfmel.splits.pool import ImagePool
from tfmel.utils.logs import logger

MAX_REFERENCE_IMAGES, MAX_CENTRES, MIN_IMAGES_PER_CENTRE = 2048, 64, 8
MIN_REFERENCE_GROUPS = 8
CROSS_FIT_PARTS, FALSE_POSITIVE_RATE = 4, 0.01
RELATIVE_RIDGE, ABSOLUTE_RIDGE = 1e-3, 1e-4  # a greyscale data set has features with no variance


def fit_centres(features: np.ndarray) -> FeatureStatistics:
    """Return k-means centres of the whitened `features`, with distances not yet scaled to the threshold."""
    from scipy.cluster.vq import kmeans  # a tenth of a second that a finished run does not need

    mean, covariance = features.mean(axis=0), np.cov(features.T)
    # Few images underestimate the variance in most directions.
    ridge = max(RELATIVE_RIDGE, (len(mean) / len(features)) ** 2) * np.diag(covariance) + ABSOLUTE_RIDGE
    whitening = np.linalg.inv(np.linalg.cholesky(covariance + np.diag(ridge))).T
    points, centre_count = (features - mean) @ whitening, min(MAX_CENTRES, -(-len(features) // MIN_IMAGES_PER_CENTRE))
    initial_centres = np.random.default_rng(0).choice(points, centre_count, replace=False)
    return FeatureStatistics(mean, whitening, kmeans(points, initial_centres, thresh=1e-2)[0])


def fit_feature_statistics(features: np.ndarray, groups: np.ndarray) -> FeatureStatistics:
    """Return statistics that flag `FALSE_POSITIVE_RATE` of the images of unseen `groups`, by cross-fitting."""
    parts, distances = pd.factorize(groups)[0] % CROSS_FIT_PARTS, np.zeros(len(features))
    for part in range(CROSS_FIT_PARTS):
        distances[parts == part] = fit_centres(features[parts != part]).score_features(features[parts == part])
    scale = OOD_THRESHOLD / max(np.quantile(distances, 1 - FALSE_POSITIVE_RATE, method="higher"), ABSOLUTE_RIDGE)
    statistics = fit_centres(features)
    return FeatureStatistics(statistics.mean, scale * statistics.whitening, scale * statistics.centres)


def sample_reference_rows(targets: np.ndarray) -> np.ndarray:
    """Return up to `MAX_REFERENCE_IMAGES` indices, taking the classes in turn so that rare ones are not outliers."""
    order = np.random.default_rng(0).permutation(len(targets))
    return interleave_classes(order, targets)[:MAX_REFERENCE_IMAGES]


def write_statistics_if_missing(run: RunDirectory, pool: ImagePool) -> None:
    """Fit and store the feature statistics of `run`, from the labelled images of `pool` that it may learn from."""
    if not run.read_started_manifests() or run.has_feature_statistics() or not os.access(run.path, os.W_OK):
        return
    rows = np.flatnonzero(pool.usable)
    rows = np.sort(rows[sample_reference_rows(pool.targets[rows])])
    if len(np.unique(groups := pool.group_representatives[rows])) < MIN_REFERENCE_GROUPS:
        logger.warning(f"Out-of-distribution detection is off: it needs {MIN_REFERENCE_GROUPS} patients or lesions")
        return
    features = compute_image_features(pool.images.read(row) for row in rows)
    run.write_feature_statistics(fit_feature_statistics(features, groups).to_arrays())
