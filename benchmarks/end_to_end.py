"""Whole `tfmel train` commands beside the device-resident timm peer, on the same records, folds and backbone.

Each command starts a new process. A cold run has an empty compilation cache, and a warm one reuses the cold run's.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

import pandas as pd
from common import ALLOCATOR_VARIABLES, PEERS_DIRECTORY, TORCH_PYTHON, Measurement, measure_command, measure_tfmel
from sklearn.metrics import roc_auc_score

from tfmel.config.loading import load_config
from tfmel.models.hub import fetch_weights
from tfmel.splits.indexing import open_records
from tfmel.utils.system import has_nvidia_driver

RUNS = ("peer", "peer-compiled", "peer-compiled-warm", "tfmel", "tfmel-warm")
parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("records", type=Path)
parser.add_argument("--config", default="fast")
parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="a setting of tfmel's")
parser.add_argument("--folds", type=int, nargs="+", help="default: all")
parser.add_argument("--runs", nargs="+", choices=RUNS, default=RUNS)
parser.add_argument("--out", type=Path, help="keep the runs and results here; a later call adds its runs to them")
args = parser.parse_args()
config = load_config(args.config, dict(setting.split("=", 1) for setting in args.set))
weights_path, records = fetch_weights(config.weights, config.model), open_records(args.records)
folds = args.folds or sorted(set(records.index.fold.dropna()))


def extract_images(directory: Path) -> None:
    """Write the records' JPEGs as files, so that the peer reads the same bytes."""
    for split in ("train", "test"):
        (directory / split).mkdir()
    for row, split in enumerate(records.index.split):
        (directory / split / f"{row}.jpg").write_bytes(records.images.read(row))
    records.index.assign(image_name=range(len(records.index))).to_csv(directory / "index.csv", index=False)


def find_line_times(result: Measurement, text: str) -> list[float]:
    lines = zip(result.line_seconds, result.output.splitlines(), strict=True)
    return [seconds for seconds, line in lines if text in line]


def run_peer(directory: Path, name: str) -> tuple[Measurement, dict[str, float]]:
    if not (directory / "index.csv").exists():
        extract_images(directory)
    flags = ["--model", config.weights.removeprefix("timm/"), "--weights", weights_path, "--folds", *folds]
    flags += [
        "--size",
        config.size or records.size,
        "--score",
        directory / "test",
        *["--compile"] * ("compiled" in name),
    ]
    variables = {f"{compiler}_CACHE_DIR": str(directory / compiler) for compiler in ("TORCHINDUCTOR", "TRITON")}
    inputs = PEERS_DIRECTORY / "timm_resident.py", directory / "train", directory / "index.csv"
    variables |= {} if has_nvidia_driver() else ALLOCATOR_VARIABLES  # as tfmel sets for itself on a CPU
    result = measure_command(TORCH_PYTHON, *inputs, "--out", directory / name, *flags, **variables)
    (loaded,), trained, scored = (find_line_times(result, text) for text in ("loaded", "trained", ": AUC"))
    training = [end - start for start, end in zip([loaded, *scored], trained, strict=False)]
    warm_up = max(0, training[0] - min(training))
    phases = {"start-up and decoding": loaded, "compiling": warm_up, "training": sum(training) - warm_up}
    return result, phases | {"scoring": sum(scored) - sum(trained)}


def run_tfmel(directory: Path, name: str) -> tuple[Measurement, dict[str, float]]:
    run = directory / name
    flags = [*(f"--fold={fold}" for fold in folds), *(f"--set={setting}" for setting in args.set)]
    flags += ["--records", args.records, "--out", run, "--config", args.config, "--set", f"weights={weights_path}"]
    result = measure_tfmel("train", *flags, TFMEL_CACHE=str(directory / "cache"))
    seconds = json.loads((run / "summary.json").read_text())["seconds"]
    epoch_seconds = pd.read_csv(run / f"fold{folds[0]}/history.csv").train_seconds
    warm_up, (start_time,) = epoch_seconds[0] - epoch_seconds.median(), find_line_times(result, "Using ")
    return result, {
        "start-up": start_time,
        "tracing": find_line_times(result, ": training on")[0] - start_time,
        "decoding and compiling": warm_up,
        "training": seconds["frozen"] + seconds["unfrozen"] - warm_up,
        "scoring": seconds["validation"] + seconds["prediction"],
        "report and exit": result.seconds - find_line_times(result, " finished: ")[-1],
    }


with tempfile.TemporaryDirectory() as work_directory:
    directory = (args.out or Path(work_directory)).absolute()
    directory.mkdir(parents=True, exist_ok=True)
    results_path = directory / "results.json"
    results = json.loads(results_path.read_text()) if results_path.exists() else {}
    for name in args.runs:
        if (directory / name).exists():
            sys.exit(f"{directory / name} exists, and would not be timed whole. Give another --out")
        result, phases = (run_peer if name.startswith("peer") else run_tfmel)(directory, name)
        oof = pd.read_csv(directory / name / "oof.csv")
        results[name] = {
            "seconds": result.seconds,
            "peak_mb": result.peak_mb,
            "auc": roc_auc_score(oof.target, oof.pred),
            "fold_aucs": [roc_auc_score(part.target, part.pred) for _, part in oof.groupby("fold")],
            "phases": phases | {"other": result.seconds - sum(phases.values())},
        }
        results_path.write_text(json.dumps(results))

peer_seconds = min((row["seconds"] for name, row in results.items() if name in RUNS[:2]), default=None)
for name, row in results.items():
    ratio = f" ({row['seconds'] / peer_seconds:.2f} of the faster cold peer)" if peer_seconds else ""
    fold_aucs = " ".join(f"{auc:.4f}" for auc in row["fold_aucs"])
    print(f"{name}: {row['seconds']:.1f} s{ratio}, {row['peak_mb']} MB, AUC {row['auc']:.4f} (folds: {fold_aucs})")
    print("  " + ", ".join(f"{phase} {seconds:.1f}" for phase, seconds in row["phases"].items()))
