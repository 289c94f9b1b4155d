"""Train one fold on one clinic's records, and score it at home and on another clinic's. Prints a Markdown table.

A trial is a config and its overrides, such as "fast model=convnext-tiny size=96". Finished runs in OUT are reused.
"""

import argparse
import contextlib
import json
import sys
import tempfile
import time
from pathlib import Path

import common  # noqa: F401 - makes the clone importable
import numpy as np
import pandas as pd

import tfmel
from tfmel.metrics.auc import compute_auc
from tfmel.splits.indexing import open_records

BACKBONES = ("efficientnet-b0", "resnet50", "convnext-tiny", "dinov2-small", "dinov2-small-reg")

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("home", type=Path, help="the records to train on")
parser.add_argument("away", type=Path, help="the records of another clinic")
parser.add_argument("out", type=Path)
parser.add_argument("trials", nargs="*", default=[*(f"fast model={name}" for name in BACKBONES), "robust"])
parser.add_argument("--fold", type=int, default=0)
parser.add_argument("--external", action="store_true", help="also train on the away records, and score at home only")
parser.add_argument("--away-negatives", type=int, help="score all positives and a seeded sample of this many others")
args = parser.parse_intermixed_args()


def extract_away_images(directory: Path) -> pd.Series:
    """Write the away images that are scored into `directory`, and return their targets by name."""
    records = open_records(args.away)
    targets = records.index.target.reset_index(drop=True).dropna().astype(int)
    negatives = np.random.default_rng(0).permutation(targets.index[targets == 0])[: args.away_negatives]
    rows = np.concatenate([targets.index[targets == 1], negatives])
    for row in rows:
        (directory / f"image{row}.jpg").write_bytes(records.images.read(row))
    return targets[rows].rename(lambda row: f"image{row}")


def run_trial(trial: str, run: Path, away_directory: Path, away_targets: pd.Series) -> dict[str, float]:
    """Return the AUCs of `trial`, and the wall and CPU seconds of its `train`."""
    config, *pairs = trial.split()
    start_time, start_cpu_time = time.perf_counter(), time.process_time()
    external, settings = args.away if args.external else (), dict(pair.split("=") for pair in pairs)
    summary = tfmel.train(args.home, run, config=config, fold=args.fold, external=external, set=settings)
    result = {"seconds": time.perf_counter() - start_time, "cpu_seconds": time.process_time() - start_cpu_time}
    if args.external:
        return result | {"home": summary["auc"], "away": np.nan}
    scores = tfmel.predict(run, away_directory, run / "away.csv").set_index("image_name").target
    return result | {
        "home": summary["auc"],
        "away": compute_auc(away_targets.to_numpy(), scores[away_targets.index].to_numpy()),
    }


with tempfile.TemporaryDirectory() as directory:
    away_targets = pd.Series() if args.external else extract_away_images(Path(directory))
    print("| Trial | AUC at home | AUC away | Seconds | CPU seconds |\n|---|---|---|---|---|")
    for trial in args.trials:
        run = args.out / trial.replace(" ", ",").replace("/", "-")
        if not (result_path := run / f"benchmark-{args.fold}-{args.away.name}-{args.away_negatives}.json").exists():
            with contextlib.redirect_stdout(sys.stderr):
                result_path.write_text(json.dumps(run_trial(trial, run, Path(directory), away_targets)))
        figures = "{home:.4f} | {away:.4f} | {seconds:.0f} | {cpu_seconds:.0f}".format(
            **json.loads(result_path.read_text())
        )
        print(f"| `{trial}` | {figures} |", flush=True)
