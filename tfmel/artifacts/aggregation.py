"""Aggregating a run's results from its fold directories."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from tfmel.artifacts.checkpoint import TrainingProgress
from tfmel.artifacts.checksums import CHECKSUMS_KEY
from tfmel.artifacts.fold import FORMAT, FoldManifest
from tfmel.artifacts.run import REPORT_FILE, RunDirectory
from tfmel.config.schema import TrainConfig
from tfmel.config.task import Task
from tfmel.metrics.auc import compute_auc_if_defined
from tfmel.metrics.selection import compute_metric
from tfmel.utils.files import handle_write_errors, lock_directory, serialize_csv, serialize_json, write_bytes
from tfmel.utils.version import __version__


@dataclass(frozen=True)
class AggregatedRun:
    """The contents of a run's top-level files."""

    summary: dict[str, Any]
    config: TrainConfig
    oof: pd.DataFrame | None  # with class indices as targets
    submission: pd.DataFrame | None


def sum_phase_seconds(progress: TrainingProgress) -> dict[str, float]:
    """Return the seconds of frozen training, unfrozen training and validation in `progress`."""

    def sum_column(column: str, phase: str | None = None) -> float:
        return round(sum(row[column] for row in progress.history if phase in (None, row["phase"])), 2)

    training = {phase: sum_column("train_seconds", phase) for phase in ("frozen", "unfrozen")}
    return training | {"validation": sum_column("validation_seconds")}


def summarize_fold(run: RunDirectory, manifest: FoldManifest, epochs: int) -> dict[str, Any]:
    """Return the `summary.json` entry of the fold of `manifest`, in a `run` configured for `epochs`."""
    if manifest.result:
        result = {key: value for key, value in manifest.result.items() if key != CHECKSUMS_KEY}
    else:
        progress = run.get_fold(manifest.fold).read_progress()
        result = {"auc": None, "epochs": progress.epoch, "seconds": sum_phase_seconds(progress)}
    environment = {
        "images": manifest.images,
        "left_out": manifest.left_out,
        "hardware": manifest.hardware,
        "versions": manifest.versions,
    }
    return {"finished": manifest.is_finished(epochs), **result, **environment}


def aggregate_folds(run: RunDirectory) -> AggregatedRun | None:
    """Return the results of `run`, or None if no fold has a checkpoint."""
    manifests = run.read_compatible_manifests()
    if not manifests:
        return None
    longest_manifest = max(manifests, key=lambda manifest: manifest.config.epochs)
    scored_folds = [manifest.fold for manifest in manifests if manifest.result]
    folds = {
        str(manifest.fold): summarize_fold(run, manifest, longest_manifest.config.epochs) for manifest in manifests
    }
    task, oof, submission = longest_manifest.task, None, None
    if scored_folds and not longest_manifest.config.all_data:
        oof = pd.concat([run.get_fold(fold).read_predictions("oof.csv") for fold in scored_folds], ignore_index=True)
        oof["target"] = task.encode_targets(oof.target).astype("int64")
    if scored_folds and longest_manifest.data["test"]:
        tables = [
            run.get_fold(fold).read_predictions("submission.csv").set_index("image_name") for fold in scored_folds
        ]
        mean = np.mean([task.read_scores(table.loc[tables[0].index], "target") for table in tables], axis=0)
        submission = pd.DataFrame({"image_name": tables[0].index, **task.format_scores(mean, "target")})

    all_finished = all(fold["finished"] for fold in folds.values())
    summary = {
        "format": FORMAT,
        "kind": "images",
        "tfmel": __version__,
        "state": "unfinished"
        if not all_finished
        else "finished"
        if scored_folds == longest_manifest.data["folds"]
        else "partial",
        "auc": None if oof is None else compute_auc_if_defined(oof.target, task.read_scores(oof)),
        "folds_held": scored_folds,
        "folds_missing": [fold for fold in longest_manifest.data["folds"] if fold not in scored_folds],
        "seconds": pd.DataFrame([fold["seconds"] for fold in folds.values()]).sum().round(2).to_dict(),
        "hardware": manifests[-1].hardware,
        "versions": manifests[-1].versions,
        "data": longest_manifest.data,
        "folds": folds,
    }
    if oof is not None and task.is_multiclass:
        summary["balanced_accuracy"] = compute_metric("balanced_accuracy", oof.target, task.read_scores(oof))
    if oof is not None and "source" in oof:
        summary["auc_by_source"] = {
            source: compute_auc_if_defined(rows.target, task.read_scores(rows))
            for source, rows in oof.groupby("source", sort=False)
        }
    return AggregatedRun(summary, longest_manifest.config, oof, submission)


def publish_results(run: RunDirectory) -> dict[str, Any] | None:
    """Rewrite the top-level files of `run` that are stale, and return its summary."""

    def find_stale_files(aggregated: AggregatedRun | None) -> dict[str, bytes]:
        if aggregated is None:
            return {}
        task, oof = Task.from_stored(aggregated.summary["data"]), aggregated.oof
        stored_oof = None if oof is None else oof.assign(target=task.decode_targets(oof.target))
        tables = {"oof.csv": stored_oof, "submission.csv": aggregated.submission}
        files = {name: serialize_csv(table, verbatim_names=True) for name, table in tables.items() if table is not None}
        files |= {
            "config.yaml": aggregated.config.to_yaml().encode(),
            "summary.json": serialize_json(aggregated.summary),
        }
        on_disk = {name: (run.path / name).read_bytes() for name in files if (run.path / name).exists()}
        return {name: content for name, content in files.items() if content != on_disk.get(name)}

    if find_stale_files(aggregated := aggregate_folds(run)):
        with lock_directory(run.path), handle_write_errors(run.path):
            (run.path / REPORT_FILE).unlink(missing_ok=True)  # it describes the previous results
            aggregated = aggregate_folds(run)  # another fold may have finished before the lock was acquired
            for name, content in find_stale_files(aggregated).items():
                write_bytes(run.path / name, content)
    return aggregated.summary if aggregated else None
