"""interfaces.py: `train` and `predict` by command, script and Python call, with a model and size not tuned on."""

import sys
import tempfile
from pathlib import Path

from common import ROOT, get_environment_path, measure_command, measure_tfmel

SETTINGS = {"model": "resnet18", "epochs": 1}
TRAIN = f"import sys, tfmel; tfmel.train(*sys.argv[1:], config='fast', fold=1, set={SETTINGS})"
PREDICT = "import sys, tfmel; tfmel.predict(*sys.argv[1:])"
flags = ["--config", "fast", "--fold", 1, *(f"--set={key}={value}" for key, value in SETTINGS.items())]

for name in ("siim2020", "ham128"):
    with tempfile.TemporaryDirectory() as work_directory:
        records, run, scores = (Path(work_directory, part) for part in ("records", "run", "scores.csv"))
        measure_tfmel("pack", get_environment_path("TFMEL_TEST_DATA") / name, "--out", records, "--size", 72)
        measurements = {
            "train by command": measure_tfmel("train", "--records", records, "--out", run, *flags),
            "script": measure_command(
                sys.executable, ROOT / "run_gpu.py", "--records", records, "--out", f"{run}2", *flags
            ),
            "call": measure_command(sys.executable, "-c", TRAIN, records, f"{run}3"),
            "predict by command": measure_tfmel("predict", run, records, "--out", scores),
            "by call": measure_command(sys.executable, "-c", PREDICT, run, records, scores),
        }
        print(
            f"{name}:",
            "; ".join(f"{interface} {measurement.seconds:.1f} s" for interface, measurement in measurements.items()),
            flush=True,
        )
