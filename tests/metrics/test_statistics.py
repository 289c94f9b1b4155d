"""The report's statistics, against scikit-learn and by simulation."""

import numpy as np
import pandas as pd
import pytest
from scipy.optimize import minimize
from scipy.special import expit, logit, softmax
from scipy.stats import binomtest, norm
from sklearn import metrics
from sklearn.calibration import calibration_curve
from sklearn.linear_model import LogisticRegression

from tfmel.metrics.calibration import (
    Calibration,
    calibrate_out_of_fold,
    compute_calibration_curve,
    compute_calibration_metrics,
)
from tfmel.metrics.curves import ThresholdCurve
from tfmel.metrics.decisions import DecisionRules
from tfmel.metrics.diagnostic import compute_net_benefit, estimate_brier_score, summarize_decisions
from tfmel.metrics.intervals import ClusterBootstrap, compute_auc_interval, estimate_curve_metrics
from tfmel.reporting.comparison import compare_scores
from tfmel.reporting.findings import compute_held_out_flags


def generate_scores(seed, count=3000, decimals=2):
    rng = np.random.default_rng(seed)
    probabilities = expit(rng.normal(-3, 1.5, count))
    return (rng.random(count) < probabilities).astype(int), expit(2 * logit(probabilities) + 4).round(decimals).clip(
        1e-9, 1 - 1e-9
    )


def generate_patient_scores(rng, count=150, images=5):
    """A patient's images share their label and most of their score. The true AUC is that of a shift by one."""
    groups = np.repeat(np.arange(count), images)
    targets = (np.arange(count) < count // 4).astype(int)[groups]
    first, second = (
        targets + 0.9 * rng.normal(size=count)[groups] + 0.19**0.5 * rng.normal(size=len(groups)) for _ in "ab"
    )
    return targets, first, second, groups


@pytest.mark.parametrize("seed", range(3))
def test_threshold_curve_matches_sklearn(seed):
    targets, scores = generate_scores(seed, decimals=1 + seed)
    curve = ThresholdCurve.from_scores(targets, scores)
    false, true, thresholds = metrics.roc_curve(targets, scores, drop_intermediate=False)
    np.testing.assert_allclose([1 - curve.specificity, curve.sensitivity], [false[1:], true[1:]], atol=1e-12)
    assert curve.find_threshold(0.9) == thresholds[true >= 0.9][0]
    assert curve.compute_average_precision() == pytest.approx(metrics.average_precision_score(targets, scores))
    standardized_auc = metrics.roc_auc_score(1 - targets, -scores, max_fpr=0.2)  # from 0.02 to 0.2, scaled to 0.5 to 1
    assert curve.compute_partial_auc() == pytest.approx(0.02 + 0.18 * (2 * standardized_auc - 1))


def test_resampled_curve_metrics_match_sklearn():
    (targets, scores), rng = generate_scores(0), np.random.default_rng(0)
    bootstrap = ClusterBootstrap.from_groups(rng.integers(300, size=len(targets)), 3)
    samples = bootstrap.resample_curve_metrics(targets == 1, scores)
    for index, weights in enumerate(bootstrap.weights[bootstrap.clusters].T):
        standardized_auc = metrics.roc_auc_score(1 - targets, -scores, sample_weight=weights, max_fpr=0.2)
        expected = {
            "auc": metrics.roc_auc_score(targets, scores, sample_weight=weights),
            "pauc": 0.02 + 0.18 * (2 * standardized_auc - 1),
            "average_precision": metrics.average_precision_score(targets, scores, sample_weight=weights),
        }
        assert {name: values[index] for name, values in samples.items()} == pytest.approx(expected, abs=1e-6)


def test_intervals_have_nominal_coverage_only_with_patient_clusters():
    def estimate_metrics(targets, scores, groups, sample_count):
        bootstrap = ClusterBootstrap.from_groups(groups, sample_count)
        decisions = summarize_decisions(targets == 1, scores >= 0, bootstrap)
        estimates = [*estimate_curve_metrics(targets == 1, scores, bootstrap).values(), decisions["sensitivity"]]
        return np.array([*estimates, decisions["specificity"], estimate_brier_score(targets, expit(scores), bootstrap)])

    rng, covered, covered_by_image = np.random.default_rng(0), [], []
    targets, scores, _, groups = generate_patient_scores(rng, 100_000, 1)
    true_values = estimate_metrics(targets, scores, groups, 10)[:, 0]
    assert true_values[0] == pytest.approx(norm.cdf(2**-0.5), abs=0.005)
    for _ in range(150):
        targets, scores, _, groups = generate_patient_scores(rng)
        _, lows, highs = estimate_metrics(targets, scores, groups, 200).T
        covered.append((lows <= true_values) & (true_values <= highs))
        interval = compute_auc_interval(targets, scores, np.arange(len(groups)), 100)
        covered_by_image.append(interval.low <= true_values[0] <= interval.high)
    assert (np.mean(covered, 0) >= 0.89).all() and np.mean(covered) < 0.985 and np.mean(covered_by_image) < 0.8


def test_auc_interval_with_merged_clusters_and_binned_scores_matches_delong():
    targets, scores, _, groups = generate_patient_scores(np.random.default_rng(0), 20_000, 1)
    positives, negatives = np.sort(scores[targets == 1]), np.sort(scores[targets == 0])
    pairs = (positives, negatives), (negatives, positives)
    variance = sum(np.var(np.searchsorted(other, own) / len(other)) / len(own) for own, other in pairs)
    value, low, high = compute_auc_interval(targets, scores, groups)
    assert (value - low, high - value) == pytest.approx((1.96 * variance**0.5,) * 2, rel=0.12)


@pytest.mark.parametrize("success_count", [0, 3, 200, 400])
def test_proportion_interval_of_independent_rows_matches_wilson(success_count):
    actual = ClusterBootstrap.from_groups(np.arange(400)).estimate_proportion(np.arange(400) < success_count)
    assert actual[1:] == pytest.approx(binomtest(success_count, 400).proportion_ci(method="wilson"), abs=2e-3)


def test_net_benefit_matches_confusion_matrix():
    (targets, scores), risks = generate_scores(0), np.array([0.05, 0.2, 0.6])
    cells = [metrics.confusion_matrix(targets, scores >= risk, normalize="all") for risk in risks]
    expected = [cell[1, 1] - cell[0, 1] * risk / (1 - risk) for cell, risk in zip(cells, risks, strict=True)]
    np.testing.assert_allclose(compute_net_benefit(targets == 1, scores, risks), expected)


@pytest.mark.parametrize("count", [300, 30_000])
def test_decision_rules_find_the_highest_threshold_with_the_sensitivity(count):
    targets, scores = generate_scores(0, count, 12)
    rules = DecisionRules.from_stored(DecisionRules.fit(targets, scores).to_stored())
    _, sensitivities, thresholds = metrics.roc_curve(targets, scores, drop_intermediate=False)
    for sensitivity in (0.001, 0.5, 0.8, 0.955, 1):
        assert rules.find_threshold(sensitivity) == thresholds[sensitivities >= sensitivity - 1e-12][0]


def test_multiclass_calibration_matches_scipy_and_sklearn():
    rng = np.random.default_rng(0)
    logits = rng.normal(0, 3, (4000, 3))
    targets, scores = np.argmax(0.5 * logits + [0, -1, -2] + rng.gumbel(size=logits.shape), 1), softmax(logits, 1)

    def calibrate(coefficients):
        return softmax(coefficients[0] * logits + [0, *coefficients[1:]], 1)

    fit = minimize(lambda values: -np.log(calibrate(values)[np.arange(4000), targets]).mean(), [1, 0, 0])
    np.testing.assert_allclose(Calibration.fit(targets, scores)(scores), calibrate(fit.x), atol=5e-3)
    actual = compute_calibration_metrics(targets, scores)
    assert actual["brier"] == pytest.approx(metrics.brier_score_loss(targets, scores))
    assert actual["log_loss"] == pytest.approx(metrics.log_loss(targets, scores))


def test_compare_scores_has_low_false_positive_rate_and_detects_gain():
    rng, verdicts = np.random.default_rng(0), []
    for _ in range(40):
        targets, first, second, groups = generate_patient_scores(rng)
        rows = pd.DataFrame({"target": targets, "group": groups})
        pairs = (first, second), (first, first + 0.5 * targets)
        verdicts.append([compare_scores(rows, pair, ["a", "b"])["verdict"] for pair in pairs])
    assert np.mean(["within noise" in equal for equal, _ in verdicts]) > 0.86
    assert all(gain.startswith("b is better") for _, gain in verdicts)


def test_calibration_matches_logistic_regression_and_is_monotonic():
    targets, scores = generate_scores(0, 20_000, 12)
    actual, expected = (
        Calibration.fit(targets, scores),
        LogisticRegression(alpha=0).fit(logit(scores)[:, None], targets),
    )
    assert actual == pytest.approx((expected.coef_[0, 0], expected.intercept_[0]), abs=5e-3)
    assert actual == pytest.approx((0.5, -2), abs=0.06)
    for labels in (targets, 1 - targets, scores > 0.5):  # worse than chance, and perfect
        assert (np.diff(Calibration.fit(labels, scores)(np.linspace(1e-6, 0.6, 500))) > 0).all()


def test_calibration_metrics_match_sklearn():
    targets, scores = generate_scores(1, decimals=12)
    actual, (observed, predicted) = (
        compute_calibration_metrics(targets, scores),
        calibration_curve(targets, scores, n_bins=10, strategy="quantile"),
    )
    assert actual["brier"] == pytest.approx(metrics.brier_score_loss(targets, scores))
    assert actual["log_loss"] == pytest.approx(metrics.log_loss(targets, scores))
    np.testing.assert_allclose(
        pd.DataFrame(compute_calibration_curve(targets, scores))[["observed", "predicted"]].T, [observed, predicted]
    )


def test_held_out_calibration_and_thresholds_ignore_labels_of_own_fold():
    targets, scores = generate_scores(2, decimals=12)
    oof = pd.DataFrame({"target": targets, "pred": scores, "fold": np.arange(len(scores)) % 3, "main": True})
    flipped, in_fold = oof.assign(target=oof.target ^ (oof.fold == 0)), (oof.fold == 0).to_numpy()
    for held_out in (
        lambda rows: calibrate_out_of_fold(rows, scores),
        lambda rows: compute_held_out_flags(rows, scores)[1],
    ):
        unchanged = held_out(oof) == held_out(flipped)
        assert unchanged[in_fold].all() and not unchanged[~in_fold].all()
