import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd

from tfmel.datasets.synthetic import generate_lesion
from tfmel.splits.indexing import open_records

ROOT = Path(__file__).resolve().parent.parent
KILL_SCRIPT = ROOT / "tests/killed.py"
# Little augmentation, since compiling UniformAugment takes a second in every new process.
SMALL_CONFIG = {"epochs": 4, "freeze_epochs": 1, "batch_size": 16, "tta": 8, "augment": "crop"}
ALL_TECHNIQUES = SMALL_CONFIG | {
    "tta": 1,
    "target": "diagnosis",
    "metadata": True,
    "dropout": 0.5,
    "dropout_samples": 5,
}
ALL_TECHNIQUES |= {
    "schedule": "cosine",
    "warmup_epochs": 1,
    "accumulate": 2,
    "average_from": 3,
    "mixup": 0.4,
    "smote": 0.5,
}
ALL_TECHNIQUES |= {
    "hair": 0.5,
    "frame": 0.5,
    "focal_gamma": 1,
    "label_smoothing": 0.1,
    "positive_weight": 2,
    "members": 2,
}


def build_train_flags(records, out, *folds, **settings):
    flags = ["--records", records, "--out", out, "--config", "demo"]
    flags += [part for fold in folds for part in ("--fold", fold)]
    return flags + [part for key, value in (SMALL_CONFIG | settings).items() for part in ("--set", f"{key}={value}")]


def start_python(*arguments, cwd=None, **variables):
    """Python in a new process, with the clone importable and both output streams joined."""
    return subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        env=os.environ | {"PYTHONPATH": str(ROOT)} | {name: str(value) for name, value in variables.items()},
        cwd=cwd,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def wait_for_output(process, status=0):
    try:
        output = process.communicate(timeout=300)[0]
    finally:
        process.kill()
    assert process.returncode == status, output
    return output


def run_command(*arguments, status=0, **variables):
    return wait_for_output(start_python("-m", "tfmel", *arguments, **variables), status)


def read_scores(path):
    table = pd.read_csv(path).set_index("image_name")
    return table["pred" if "pred" in table else "target"]


def assert_same_scores(first, second, atol=1e-4):
    for name in ("oof.csv", "submission.csv"):
        actual, expected = read_scores(first / name), read_scores(second / name)
        assert list(actual.index) == list(expected.index)
        np.testing.assert_allclose(actual, expected, rtol=0, atol=atol)


def snapshot_files(directory):
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in directory.rglob("[!.]*") if path.is_file()}


def generate_noise_batch(rng, count=8):
    return {"pixels": rng.integers(0, 256, (count, 32, 32, 3), "uint8")}, np.eye(2, dtype="float32")[
        np.arange(count) % 2
    ]


def generate_image(seed, size=48):
    return generate_lesion(np.random.default_rng(seed), False, size)


def save_images(directory, names, first_seed=0):
    for seed, name in enumerate(names, first_seed):
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        generate_image(seed).save(directory / name)
    return directory


def read_image_index(records):
    return open_records(records).index.set_index("image_name")
