"""Probabilities from logits, at a stated class prior and not that of the oversampled batches."""

from collections.abc import Sequence

import numpy as np

from tfmel.config.task import POSITIVE, Task


def compute_probabilities(logits: np.ndarray, task: Task) -> np.ndarray:
    """Return the softmax of `logits` as scores of `task`. Among diagnoses too, the positive class has one index."""
    logits64 = logits.astype("float64")
    with np.errstate(invalid="ignore"):  # the caller reports what is not finite
        probabilities = np.exp(logits64 - np.logaddexp.reduce(logits64, axis=-1, keepdims=True))
    return probabilities if task.is_multiclass else probabilities[..., POSITIVE]


def compute_prior_odds_ratio(true_prevalence: float, sampled_prevalence: float) -> float:
    """Return the odds factor that corrects a model trained at `sampled_prevalence` to `true_prevalence`."""
    return (true_prevalence / (1 - true_prevalence)) / (sampled_prevalence / (1 - sampled_prevalence))


def adjust_prevalence(probabilities: np.ndarray, odds_ratio: float | Sequence[float]) -> np.ndarray:
    """Return `probabilities` with their odds multiplied by `odds_ratio`, which for multiclass has a factor a class."""
    if isinstance(odds_ratio, Sequence):
        weighted = probabilities * np.array(odds_ratio)
        return weighted / weighted.sum(axis=-1, keepdims=True)
    return odds_ratio * probabilities / (odds_ratio * probabilities + (1 - probabilities))


def logit(probabilities: np.ndarray, epsilon: float = 1e-15) -> np.ndarray:
    """Return the log-odds of `probabilities`, clipped to [epsilon, 1 - epsilon]."""
    clipped = np.clip(np.asarray(probabilities, float), epsilon, 1 - epsilon)
    return np.log(clipped) - np.log1p(-clipped)


def sigmoid(logits: np.ndarray) -> np.ndarray:
    """Return the logistic function of `logits`, without overflow."""
    return np.exp(-np.logaddexp(0, -logits))
