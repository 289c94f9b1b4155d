"""overheads.py [BACKEND]: start-up, what five folds and a repeated run pay again, and memory from fold to fold."""

import json
import sys
import tempfile
from pathlib import Path

import pandas as pd
from common import get_environment_path, measure_tfmel

source, backend = get_environment_path("TFMEL_TEST_DATA") / "siim2020", sys.argv[1] if sys.argv[1:] else "auto"
print(f"--help: {min(measure_tfmel('--help').seconds for _ in range(5)):.2f} s")
with tempfile.TemporaryDirectory() as work_directory:
    records, cache = Path(work_directory, "records"), str(Path(work_directory, "cache"))
    measure_tfmel("pack", source, "--out", records, "--size", 64)
    config_flags = ["--config", "published-b0", "--set", "epochs=2", "--set", "freeze_epochs=1", "--set", "tta=2"]

    def train_run(name: str, *flags: object) -> Path:
        run = Path(work_directory, name)
        flags += ("--records", records, "--out", run, "--backend", backend)
        measure_tfmel("train", *config_flags, *flags, TFMEL_CACHE=cache)
        return run

    def read_times(run: Path, fold: int) -> list[float]:
        return list(pd.read_csv(run / f"fold{fold}/history.csv").train_seconds)

    run = train_run("cold")
    for fold, result in json.loads((run / "summary.json").read_text())["folds"].items():
        print(f"fold {fold}: frozen and unfrozen epoch {read_times(run, fold)} s, peak {result['peak_memory_mb']} MB")
    warm_seconds = read_times(train_run("warm", "--fold", 0), 0)
    print(f"fold 0 again, in a new process with the compilation cache filled: {warm_seconds} s")
    image_path = next((source / "jpeg/test").glob("*.jpg"))
    prediction = measure_tfmel(
        "predict", run, image_path, "--out", Path(work_directory, "one.csv"), "--backend", backend
    )
    listing = measure_tfmel("runs", work_directory)
    print(f"one image through five folds: {prediction.seconds:.1f} s; runs: {listing.seconds:.1f} s")
