"""The selection metrics, against scikit-learn."""

import numpy as np
import pytest
from scipy.special import softmax
from sklearn import metrics
from sklearn.utils.class_weight import compute_sample_weight

import tfmel
from tfmel.metrics.selection import compute_metric


def generate_probabilities(class_count):
    rng, prior = np.random.default_rng(0), softmax(-np.arange(class_count, dtype=float))
    targets = rng.choice(class_count, 800, p=prior)
    return targets, softmax((np.eye(class_count)[targets] + rng.normal(size=(800, class_count))).round(1), axis=1)


def compute_reference_pauc(targets, scores):
    standardized_auc = metrics.roc_auc_score(~targets, -scores, max_fpr=0.2)  # from 0.02 to 0.2, scaled to 0.5 to 1
    return 0.02 + 0.18 * (2 * standardized_auc - 1)


def test_two_class_metrics_match_sklearn():
    targets, probabilities = generate_probabilities(2)
    scores = probabilities[:, 1]
    expected = {
        "auc": metrics.roc_auc_score(targets, scores),
        "pauc": compute_reference_pauc(targets == 1, scores),
        "average_precision": metrics.average_precision_score(targets, scores),
        "balanced_accuracy": metrics.balanced_accuracy_score(targets, scores >= targets.mean()),
        "brier": -metrics.brier_score_loss(targets, scores),
        "log_loss": -metrics.log_loss(targets, scores),
    }
    assert {name: compute_metric(name, targets, scores) for name in expected} == pytest.approx(expected)


def test_multiclass_metrics_match_sklearn():
    targets, scores = generate_probabilities(4)
    weights = compute_sample_weight("balanced", targets)
    expected = {
        "macro_auc": metrics.roc_auc_score(targets, scores, multi_class="ovr"),
        "pauc": np.mean([compute_reference_pauc(targets == index, scores[:, index]) for index in range(4)]),
        "average_precision": metrics.average_precision_score(np.eye(4)[targets], scores),
        "balanced_accuracy": metrics.balanced_accuracy_score(targets, scores.argmax(1)),
        "brier": -metrics.brier_score_loss(targets, scores, sample_weight=weights),
        "log_loss": -metrics.log_loss(targets, scores, sample_weight=weights),
    }
    assert {name: compute_metric(name, targets, scores) for name in expected} == pytest.approx(expected)


def test_compute_metric_lists_the_choices_for_an_unknown_name():
    with pytest.raises(tfmel.UserError, match=r"pauc.*not 'f1'"):
        compute_metric("f1", np.arange(2), np.arange(2))
