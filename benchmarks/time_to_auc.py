"""Whole `train` commands on HAM-128's fold 0, two seeds, beside the modern timm recipe."""

import argparse
import json
import sys
import tempfile
from pathlib import Path

import pandas as pd
from common import PEERS_DIRECTORY, get_environment_path, measure_command, measure_tfmel, measure_torch_peer

PUBLISHED_OVER_MODERN = 3.3  # the two PyTorch recipes' times, measured on one machine
parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("configs", nargs="+")
parser.add_argument("--size", type=int, default=128)
parser.add_argument("--binary", action="store_true", help="hide the diagnoses from both sides")
parser.add_argument(
    "--baseline", type=Path, action="append", default=[], help="also compare with this CSV from recipe_torch.py --out"
)
args = parser.parse_args()
data = get_environment_path("TFMEL_TEST_DATA") / "ham128"
table = data / "HAM10000_metadata.csv"
# PUBLISHED_OVER_MODERN was measured for this case only.
is_reference_case = args.size == 128 and not args.binary


def pack_records() -> None:
    labels = table
    if args.binary:
        rows = pd.read_csv(table)
        rows.assign(target=(rows.pop("dx") == "mel") * 1).to_csv(
            labels := Path(work_directory, "labels.csv"), index=False
        )
    measure_tfmel("pack", data / "images", "--labels", labels, "--out", records, "--size", args.size)


def train_run(config: str, seed: int) -> tuple[Path, float, int]:
    run = Path(work_directory, f"{Path(config).stem}-seed{seed}")
    measurement = measure_tfmel(
        "train", "--records", records, "--out", run, "--config", config, "--fold", 0, "--set", f"seed={seed}"
    )
    return run, measurement.seconds, measurement.peak_mb


def measure_peer_seconds() -> float:
    flags = ["--workers=0", "--recipe=modern", "--epochs=3", f"--size={args.size}", *["--binary"] * args.binary]
    return json.loads(measure_torch_peer("recipe_torch.py", data, *flags, f"--out={peer_predictions}").output)[
        "valid_done_s"
    ]


with tempfile.TemporaryDirectory() as work_directory:
    records, peer_predictions = Path(work_directory, "records"), Path(work_directory, "modern_now.csv")
    baselines = [peer_predictions, *args.baseline]
    pack_records()
    for config in args.configs:
        # The peer runs between the two seeds, since the machine's speed drifts.
        first, peer, second = train_run(config, 42), measure_peer_seconds(), train_run(config, 1)
        for run, seconds, peak_mb in (first, second):
            of_published = f", {seconds / peer / PUBLISHED_OVER_MODERN:.3f} of published" * is_reference_case
            print(f"{run.name}: {seconds:.0f} s, {seconds / peer:.2f} of modern's {peer} s{of_published}, {peak_mb} MB")
            for baseline in baselines:
                comparison = measure_command(
                    sys.executable, PEERS_DIRECTORY / "paired_auc.py", run / "oof.csv", baseline, table
                )
                print(f"  {baseline.stem}: {comparison.output}", end="", flush=True)
