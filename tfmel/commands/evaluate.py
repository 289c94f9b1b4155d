"""`tfmel evaluate`: score a run on its locked test set or another labelled set, excluding its training images."""

import tempfile
import time
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import yaml

from tfmel.artifacts.results import RunResults, begin_results, check_result_outputs, finish_results, open_results
from tfmel.datasets.headers import parse_column_overrides
from tfmel.datasets.labelling import Labelling, parse_positive_values
from tfmel.datasets.table_files import TableLike, list_table_paths, to_tables
from tfmel.distribute.devices import select_devices
from tfmel.ensembling.run_rules import summarize_run_rules
from tfmel.imaging.perceptual_hash import HASH_LENGTH
from tfmel.inference.evaluation import LabelledSet, LabelOptions, load_labelled_set, score_inputs, select_unseen_rows
from tfmel.inference.run_predictors import open_run_predictor
from tfmel.inference.scores import RunScores
from tfmel.metrics.selection import compute_balanced_accuracy
from tfmel.records.locking import lock_for_reading
from tfmel.reporting.files import check_report_outputs
from tfmel.reporting.methods import describe_model
from tfmel.reporting.page import report_results
from tfmel.utils.files import PathLike, compute_digest, to_paths


def _summarize(results: RunResults, labelled: LabelledSet, scored: RunScores) -> dict[str, Any]:
    targets, run_flow = labelled.inputs.table.target.to_numpy(int), results.summary["data"].get("flow") or {}
    cohort = [entry for entry in run_flow.get("cohort", []) if entry["split"] == "train"]
    data = {"images": len(targets), "flow": {"excluded": labelled.excluded_counts, "cohort": cohort}}
    data |= {"melanomas": int(targets.sum())} if results.task.name == "melanoma" else {}
    fields = {"balanced_accuracy": compute_balanced_accuracy(targets, scored.scores)} if scored.scores.ndim == 2 else {}
    return fields | {
        "ood_share": None if scored.is_ood is None else float(scored.is_ood.mean()),
        "model_description": describe_model(results),
        # Fitted on the run's own predictions, as they would be in deployment.
        **summarize_run_rules(results),
        "data": data | labelled.data | results.task.to_stored(),
    }


def _format_result(summary: dict[str, Any]) -> str:
    prefix = (
        f"Balanced accuracy {summary['balanced_accuracy']:.4f} and macro " if "balanced_accuracy" in summary else ""
    )
    suffix = "" if summary["ood_share"] is None else f", of which {summary['ood_share']:.1%} are out of distribution"
    return f"{prefix}AUC {summary['auc']:.4f} on {summary['data']['images']:,} images{suffix}"


def evaluate(
    run: PathLike,
    source: PathLike,
    out: PathLike = "evaluation",
    *,
    labels: TableLike | Sequence[TableLike] = (),
    positive: object = (),
    skip_bad: bool = False,
    device: str = "auto",
    backend: str = "auto",
    **columns: str | None,
) -> dict[str, Any]:
    """Score a run on labelled images that it was not trained on, and write a report.

    Args:
        run: The directory of a run of any kind.
        source: Records, or any source that `pack` accepts. Of records with a locked test set, only that is scored.
        out: The output directory.
        labels: Label tables that replace those of `source`.
        positive: For the task `binary`, the positive labels, if not those of the run's records.
        skip_bad: Whether to skip invalid rows and unreadable images.
        device: `auto`, `tpu`, `gpu` or `cpu`.
        backend: `auto`, `tensorflow` or `jax`.
        **columns: Column headers, as in `pack`, such as `target_column`.

    Returns:
        The contents of `summary.json`.

    Example:
        >>> tfmel.evaluate("runs/b0", "records", "evaluation")["auc"]
    """
    (run,), (source,), (out,), start_time = to_paths(run), to_paths(source), to_paths(out), time.perf_counter()
    predictor, results, tables = open_run_predictor(run), open_results(run), to_tables(labels)
    labelling, overrides = Labelling.from_stored(results.summary["data"], positive), parse_column_overrides(columns)
    options = LabelOptions(labelling, tables, overrides, skip_bad, bool(parse_positive_values(positive)))
    check_result_outputs(out, "evaluation", input_paths := [source, *list_table_paths(tables)])
    check_report_outputs(out, input_paths)
    with lock_for_reading([source]), tempfile.TemporaryDirectory() as staging_directory:
        labelled = load_labelled_set(source, options, predictor.preprocessings, Path(staging_directory))
        unseen_rows, link_counts = select_unseen_rows(predictor, labelled, source)
        labelled = labelled[unseen_rows]
        rows, hashes = labelled.inputs.table.astype({"target": int}), labelled.perceptual_hashes[:, :HASH_LENGTH]
        run_summary = {key: value for key, value in results.summary.items() if key not in ("format", "tfmel")}
        identity = compute_digest([str(run_summary), rows.to_csv(), str(hashes.sum(0).tolist())])
        with begin_results(out, "evaluation", identity, input_paths):
            scored = score_inputs(predictor, labelled.inputs, cache(lambda: select_devices(device, backend)), out)
            oof = rows.assign(fold=0, **results.task.format_scores(scored.scores))
            oof = oof if scored.is_ood is None else oof.assign(is_ood=scored.is_ood)
            paths = {"run": str(run), "source": str(source)}
            fields = paths | {"left_out": link_counts} | _summarize(results, labelled, scored)
            fields["seconds"] = {"evaluation": round(time.perf_counter() - start_time, 2)}
            config = yaml.safe_dump({"model": "evaluation"} | paths, sort_keys=False)
            summary = finish_results(out, config, oof, None, fields)
    report_results(out, _format_result(summary))
    return summary
