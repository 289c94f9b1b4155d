"""Applying a blend. Exports include this module, so it needs only NumPy.

Scores have shape (images, members), or (images, members, classes) for multiclass.
"""

from dataclasses import dataclass

import numpy as np

from tfmel.metrics.probabilities import logit, sigmoid

LOGIT_EPSILON = 1e-9  # bounds the logit of a score that was rounded to 0 or 1


@dataclass(frozen=True)
class Blend:
    """A blending method with its weights. Calling it maps the members' scores to those of the blend."""

    method: str
    weights: np.ndarray
    reference: np.ndarray  # the out-of-fold scores

    def __call__(self, scores: np.ndarray) -> np.ndarray:
        if self.method == "ranks":
            return np.stack(list(map(compute_percentiles, scores.T, self.reference.T)), axis=1) @ self.weights
        if self.method == "grid":
            return np.moveaxis(scores, 1, -1) @ self.weights
        logits = np.moveaxis(compute_logits(scores), 1, -1) @ self.weights
        return sigmoid(logits) if logits.ndim == 1 else np.exp(normalize_logits(logits))


def compute_logits(scores: np.ndarray) -> np.ndarray:
    """Return the log-odds of the members' `scores`, or for multiclass their log-probabilities."""
    return logit(scores, LOGIT_EPSILON) if scores.ndim == 2 else np.log(scores.clip(LOGIT_EPSILON))


def normalize_logits(logits: np.ndarray) -> np.ndarray:
    """Return the log-softmax of `logits`, of shape (images, classes)."""
    return logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)


def compute_percentiles(scores: np.ndarray, reference: np.ndarray) -> np.ndarray:
    """Return the percentiles of `scores` in `reference`, so that no score depends on the others in its batch."""
    unique_scores, counts = np.unique(reference, return_counts=True)
    return np.interp(scores, unique_scores, (np.cumsum(counts) - counts / 2) / len(reference))
