"""How often the check of `metadata_columns` refuses simulated columns, by their strength and the size of the study.

python benchmarks/label_leaks.py
"""

from collections.abc import Callable

import numpy as np
import pandas as pd

from tfmel.config.task import MELANOMA_TASK
from tfmel.datasets.label_leaks import find_label_leak

TRIAL_COUNT = 100
STUDIES = {"100 images, 20%": (100, 0.2), "1,000 images, 20%": (1000, 0.2), "5,000 images, 2%": (5000, 0.02)}
ColumnSampler = Callable[[np.random.Generator, np.ndarray], np.ndarray]


def sample_measurement(separation: float) -> ColumnSampler:
    return lambda rng, targets: rng.normal(separation * targets)


def sample_category(error_rate: float, names: tuple[str, str] = ("A", "B")) -> ColumnSampler:
    return lambda rng, targets: np.array(names, object)[targets ^ (rng.random(len(targets)) < error_rate)]


def sample_gaps(negative_rate: float, positive_rate: float) -> ColumnSampler:
    return lambda rng, targets: np.where(
        rng.random(len(targets)) < np.where(targets, positive_rate, negative_rate), rng.random(len(targets)), np.nan
    )


COLUMNS = {
    "Noise in 30 categories": lambda rng, targets: rng.integers(30, size=len(targets)).astype(str).astype(object),
    "A measurement with an AUC of 0.90": sample_measurement(1.81),
    "A measurement with an AUC of 0.97": sample_measurement(2.66),
    "A sign that agrees with the label for 85%": sample_category(0.15),
    "Filled for 70% of positives and 30% of negatives": sample_gaps(0.3, 0.7),
    "A code that agrees with the label for 99%": sample_category(0.01),
    "A diagnosis that agrees with the label for 90%": sample_category(0.1, ("nevus", "melanoma")),
    "Filled for 50% of positives only": sample_gaps(0, 0.5),
    "Filled for all positives and 30% of negatives": sample_gaps(0.3, 1),
}


def measure_refusal_rate(sample: ColumnSampler, image_count: int, prevalence: float) -> float:
    rng, targets = np.random.default_rng(0), (np.arange(image_count) < prevalence * image_count).astype(int)
    tables = (
        pd.DataFrame({"value": sample(rng, targets), "target": targets, "group": rng.permutation(image_count) // 2})
        for _ in range(TRIAL_COUNT)
    )
    return float(np.mean([find_label_leak("x", rows, MELANOMA_TASK) is not None for rows in tables]))


if __name__ == "__main__":
    print(f"| Column | {' | '.join(STUDIES)} |\n|{'---|' * (len(STUDIES) + 1)}")
    for name, sample in COLUMNS.items():
        print(f"| {name} | {' | '.join(f'{measure_refusal_rate(sample, *study):.0%}' for study in STUDIES.values())} |")
