"""Thresholds and calibration must hold for the mean of the folds, on simulated models."""

import numpy as np
import pytest
from scipy.special import expit, softmax

from tfmel.metrics.decisions import DecisionRules
from tfmel.metrics.fold_averaging import FoldDisagreement, FoldMean
from tfmel.metrics.selection import compute_brier_score, compute_log_loss

FOLD_COUNT = 5


def generate_fold_scores(rng, count, noise, offsets=0, scales=1):
    targets = (rng.random(count) < 0.3).astype(int)
    logits = rng.normal(3 * targets - 2.5, 1.7)[:, None] + rng.normal(0, noise, (count, FOLD_COUNT))
    return targets, expit(logits * scales + offsets).T


def fit_both_rules(generate, class_count=2):
    """Return the rules of the out-of-fold scores as they are, and corrected by a probe of 256 images."""
    (targets, scores), (probe_targets, probe_scores) = generate(10_000), generate(256)
    folds = np.arange(len(targets)) % FOLD_COUNT
    probe_scores[folds[:256], np.arange(256)] = np.nan
    oof, disagreement = (
        scores[folds, np.arange(len(folds))],
        FoldDisagreement.estimate(probe_targets, probe_scores, class_count),
    )
    simulated = FoldMean.estimate(targets, oof, folds, disagreement, list(range(FOLD_COUNT))).simulate(targets)
    return DecisionRules.fit(targets, oof), DecisionRules.fit(targets, simulated)


@pytest.mark.parametrize(
    "disagreement",
    [{"noise": 1.5}, {"noise": 0.3, "offsets": np.linspace(-4, 4, 5), "scales": np.linspace(0.2, 1.8, 5)}],
    ids=["noise", "offsets"],
)
def test_fold_mean_makes_thresholds_and_calibration_transfer(disagreement):
    rng = np.random.default_rng(0)
    uncorrected, corrected = fit_both_rules(lambda count: generate_fold_scores(rng, count, **disagreement))
    targets, scores = generate_fold_scores(rng, 20_000, **disagreement)
    mean = scores.mean(axis=0)
    assert np.mean(mean[targets == 1] >= uncorrected.find_threshold(0.8)) > 0.88
    for aim in (0.8, 0.95):
        assert np.mean(mean[targets == 1] >= corrected.find_threshold(aim)) == pytest.approx(aim, abs=0.035)
    best = compute_brier_score(targets, DecisionRules.fit(targets, mean).calibrate(mean))
    assert compute_brier_score(targets, corrected.calibrate(mean)) < best + 0.002
    assert compute_brier_score(targets, uncorrected.calibrate(mean)) > best + 0.005


def test_fold_mean_keeps_the_rules_of_folds_that_agree():
    rng = np.random.default_rng(0)
    uncorrected, corrected = fit_both_rules(lambda count: generate_fold_scores(rng, count, 0))
    assert corrected.thresholds == pytest.approx(uncorrected.thresholds)


def test_fold_mean_improves_multiclass_calibration():
    rng = np.random.default_rng(0)

    def generate(count):
        targets = rng.integers(3, size=count)
        logits = 2 * np.eye(3)[targets] + rng.normal(size=(count, 3))
        return targets, softmax(logits + rng.normal(size=(FOLD_COUNT, count, 3)), axis=2)

    rules, (targets, scores) = fit_both_rules(generate, 3), generate(10_000)
    mean = scores.mean(axis=0)
    uncorrected, corrected, best = (
        compute_log_loss(targets, each.calibrate(mean)) for each in (*rules, DecisionRules.fit(targets, mean))
    )
    assert corrected - best < 0.25 * (uncorrected - best)
