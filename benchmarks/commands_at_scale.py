"""commands_at_scale.py [TIMES...]: `blend`, `report`, `tabular` and `predict` at multiples of the contest's size."""

import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from common import get_environment_path, measure_command, measure_tfmel
from scipy.special import expit, logit

from tfmel.datasets.synthetic import generate_dataset

data, MODEL_COUNT = get_environment_path("TFMEL_TEST_DATA"), 20


def read_repeated_table(path: Path, multiple: int) -> pd.DataFrame:
    table = pd.read_csv(path)
    ids = table.columns.intersection(["image_name", "patient_id"])
    return pd.concat([table.assign(**{name: table[name] + f"_{k}" for name in ids}) for k in range(multiple)])


def print_measurement(name: str, measurement) -> None:
    print(f"  {name}: {measurement.seconds:.1f} s, {measurement.peak_mb} MB", flush=True)


for multiple in map(int, sys.argv[1:] or (1, 10)):
    with tempfile.TemporaryDirectory() as directory:
        work_directory, rng, oof_paths = (
            Path(directory),
            np.random.default_rng(0),
            sorted(data.glob("predictions/oof*")),
        )
        for number in range(MODEL_COUNT):  # the six real models, with noise
            oof = oof_paths[number % len(oof_paths)]
            for kind, column in (("oof", "pred"), ("submission", "target")):
                table = read_repeated_table(oof.with_name(oof.name.replace("oof", kind)), multiple)
                table[column] = expit(logit(table[column]) + rng.normal(0, 0.3, len(table))).astype("float32")
                table.to_csv(work_directory / f"{kind}_{number}.csv", index=False)
        read_repeated_table(data / "tables/deotte_2020_train.csv", multiple).to_csv(
            work_directory / "train.csv", index=False
        )
        print(f"{multiple} x the contest: {multiple * 32_692:,} scored and {multiple * 10_982:,} test images")
        for method in ("logits", "fitted"):
            print_measurement(
                f"blend of {MODEL_COUNT}, {method}",
                measure_tfmel(
                    "blend", *work_directory.glob("oof*"), "--method", method, "--out", work_directory / method
                ),
            )
        print_measurement(
            "tabular", measure_tfmel("tabular", work_directory / "train.csv", "--out", work_directory / "table")
        )
        print_measurement("report", measure_tfmel("report", work_directory / "table"))
        print_measurement(
            "report from Python",
            measure_command(
                sys.executable, "-c", "import sys, tfmel; tfmel.report(sys.argv[1])", work_directory / "table"
            ),
        )
        print_measurement(
            "report with a comparison", measure_tfmel("report", work_directory / "table", work_directory / "logits")
        )

        # A tiny network and one view, so that what is timed is reading, batching and joining.
        records, run = work_directory / "records", work_directory / "run"
        measure_tfmel("pack", generate_dataset(work_directory / "set", 200, 0), "--out", records, "--size", 32)
        measure_tfmel("train", "--records", records, "--out", run, "--config=demo", "--fold=0", "--set=tta=1")
        (work_directory / "test").mkdir()
        images = sorted(data.glob("siim2020/jpeg/test/*.jpg"))
        for number in range(multiple * 10_982):
            (work_directory / f"test/{number}.jpg").symlink_to(images[number % len(images)])
        print_measurement(
            "predict",
            measure_tfmel("predict", run, work_directory / "test", "--out", work_directory / "scores.csv"),
        )
