"""interval_coverage.py [STUDIES]: how often the report's 95% intervals hold the true value, in simulated studies."""

import sys

import numpy as np
import pandas as pd
from scipy.special import expit, softmax

from tfmel.metrics.diagnostic import estimate_brier_score, estimate_multiclass_metrics, summarize_decisions
from tfmel.metrics.intervals import ClusterBootstrap, Estimate, estimate_curve_metrics

study_count, rng = int(sys.argv[1]) if sys.argv[1:] else 400, np.random.default_rng(0)


def simulate_study(patient_count: int, prior: list[float], sample_count: int = 1000) -> dict[str, Estimate]:
    """A patient has one to seven images, which share their class and half the variance of their scores."""
    groups, class_count = np.repeat(np.arange(patient_count), rng.integers(1, 8, patient_count)), len(prior)
    targets = rng.choice(class_count, patient_count, p=prior)[groups]
    noise = rng.normal(size=(patient_count, class_count))[groups] + rng.normal(size=(len(groups), class_count))
    logits = 1.6 * np.eye(class_count)[targets] + noise / 2**0.5
    bootstrap = ClusterBootstrap.from_groups(groups, sample_count)
    if class_count > 2:
        return estimate_multiclass_metrics(targets, softmax(logits, axis=1), bootstrap)
    scores = expit(1.6 * logits[:, 1] - 3)
    estimates = estimate_curve_metrics(targets == 1, scores, bootstrap)
    estimates |= {"brier": estimate_brier_score(targets, scores, bootstrap)}
    estimates |= summarize_decisions(targets == 1, scores >= 0.1, bootstrap)
    return {name: value for name, value in estimates.items() if isinstance(value, Estimate)}


for patient_count, prior in ((150, [0.87, 0.13]), (500, [0.8, 0.2]), (300, [0.6, 0.25, 0.1, 0.05])):
    true_values = {name: estimate.value for name, estimate in simulate_study(300_000, prior, 2).items()}
    covered = [
        {
            name: low <= true_values[name] <= high
            for name, (_, low, high) in simulate_study(patient_count, prior).items()
        }
        for _ in range(study_count)
    ]
    print(f"{patient_count} patients, classes {prior}: {pd.DataFrame(covered).mean().round(3).to_dict()}", flush=True)
