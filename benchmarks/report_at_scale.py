"""report_at_scale.py [ROWS]: the time and memory of `report` on generated scores, 400,000 by default."""

import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from common import measure_tfmel
from scipy.special import expit, softmax

from tfmel.artifacts.results import begin_results, finish_results
from tfmel.config.categories import SITE, SITES

row_count, rng = int(sys.argv[1]) if sys.argv[1:] else 400_000, np.random.default_rng(0)
common_columns = {
    "image_name": [f"ISIC_{index:07d}" for index in range(row_count)],
    "fold": rng.integers(5, size=row_count),
    "clinic": rng.choice(list("ABCDEFG"), row_count),
    "sex": rng.choice(["male", "female"], row_count),
    "age": 5 * rng.integers(3, 18, row_count),
}
patients = {"patient_id": rng.integers(1000, size=row_count)}


def generate_two_classes(prevalence: float) -> dict:
    targets = (rng.random(row_count) < prevalence).astype(int)
    return {"target": targets, "pred": expit(rng.normal(2 * targets - 3, 1.3))}


def generate_seven_classes() -> dict:
    targets = rng.integers(7, size=row_count)
    scores = softmax(2 * np.eye(7)[targets] + rng.normal(size=(row_count, 7)), axis=1).astype("float32")
    return {"target": targets} | {f"pred_{index}": column for index, column in enumerate(scores.T)}


cases = {
    "0.1% positive, 1,000 patients": patients | generate_two_classes(0.001),
    "50% positive, no patient ids": generate_two_classes(0.5),
    "seven classes, 1,000 patients": patients | generate_seven_classes(),
}


def print_measurement(name: str, *arguments: object) -> None:
    measurement = measure_tfmel("report", *arguments)
    print(f"{row_count:,} rows, {name}: {measurement.seconds:.1f} s, {measurement.peak_mb} MB", flush=True)


for name, columns in cases.items():
    with tempfile.TemporaryDirectory() as directory:
        pd.DataFrame(common_columns | columns).to_csv(path := Path(directory, "scores.csv"), index=False)
        print_measurement(f"CSV, {name}", path, "--out", directory, "--by", "clinic", "--by", "sex")

with tempfile.TemporaryDirectory() as directory, begin_results(run := Path(directory), "tabular", "generated"):
    oof = pd.DataFrame(common_columns | patients | generate_two_classes(0.02)).astype({"patient_id": str})
    oof = oof.assign(group=oof.patient_id, age_approx=oof.age, source="", **{SITE: rng.choice(SITES, row_count)})
    finish_results(run, "features: [age]", oof, None, {"data": {"images": row_count}, "seconds": {}})
    print_measurement("a run, by fold, sex, age and site", run)
