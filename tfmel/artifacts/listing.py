"""Summarising the runs under a directory."""

from pathlib import Path
from typing import Any

import pandas as pd

from tfmel.artifacts.aggregation import aggregate_folds
from tfmel.artifacts.fold import FOLD_MANIFEST_FILE
from tfmel.artifacts.results import MEMBERS_DIRECTORY, SUMMARY_FILE, open_results, read_run_kind
from tfmel.artifacts.run import CONFIG_FILE, RunDirectory
from tfmel.config.task import Task
from tfmel.config.yaml_reader import read_config_values
from tfmel.metrics.selection import LOSS_METRICS, METRICS, check_metric, compute_metric_value
from tfmel.utils.errors import UserError
from tfmel.utils.files import read_json
from tfmel.utils.logs import logger
from tfmel.utils.progress import format_duration

SEARCH_DEPTH = 4
RESULT_COLUMNS = ["run", "auc", "state", "folds", "seconds"]
AUC_METRICS = ("auto", "auc", "macro_auc")  # all are the column `auc`


def is_tfmel_summary(path: Path) -> bool:
    """Return whether `path` is the summary of a tabular run, a blend or an evaluation."""
    return b'"identity"' in path.read_bytes()[:200]


def describe_run(path: Path, root: Path) -> dict[str, Any]:
    """Return the config values and results of the run at `path`, named relative to `root`.

    The key `predictions` holds its out-of-fold targets and scores, if it has any.
    """
    name = path.name if path == root else path.relative_to(root).as_posix()
    row = dict.fromkeys(RESULT_COLUMNS) | {"run": name, "folds": "", "state": "unfinished"}
    try:
        if read_run_kind(path) == "images":
            if (aggregated := aggregate_folds(RunDirectory(path))) is None:
                return row
            summary, data, oof = aggregated.summary, aggregated.summary["data"], aggregated.oof
            config_values = aggregated.config.model_dump() | {"records": data["fingerprint"][:8]}
            config_values["external"] = " ".join(digest[:8] for digest in data["external"])
        elif (summary := read_json(path / SUMMARY_FILE)).get("state") == "finished":
            oof, config_values = open_results(path).oof, read_config_values(path / CONFIG_FILE)
        else:
            return row
    except (UserError, FileNotFoundError) as error:  # one damaged run must not hide the others
        logger.warning(str(error))
        return row | {"state": "damaged"}
    task = Task.from_stored(summary["data"])
    result = {
        "task": task.name,
        "predictions": None if oof is None else (oof.target.to_numpy(int), task.read_scores(oof)),
        "auc": summary["auc"],
        "state": summary["state"],
        "folds": " ".join(map(str, summary["folds_held"])),
        "seconds": round(sum(summary["seconds"].values()), 1),
    }
    config_values = {
        key: " ".join(map(str, value)) if isinstance(value, list | tuple) else value
        for key, value in config_values.items()
    }
    return config_values | row | result


def find_runs(root: Path) -> list[Path]:
    """Return the run directories under `root`, excluding the members of blends."""
    prefixes = ["*/" * depth for depth in range(SEARCH_DEPTH)]
    paths = {path.parent.parent for prefix in prefixes for path in root.glob(f"{prefix}fold*/{FOLD_MANIFEST_FILE}")}
    paths |= {path.parent for prefix in prefixes for path in root.glob(prefix + SUMMARY_FILE) if is_tfmel_summary(path)}
    return sorted(path for path in paths if not (path.parent.name == MEMBERS_DIRECTORY and path.parent.parent in paths))


def select_metric(rows: list[dict[str, Any]]) -> str:
    """Return the `metric` that the runs of `rows` name, if they name only one, or else `auc`."""
    names = {"auc" if row["metric"] in AUC_METRICS else row["metric"] for row in rows if row.get("metric") in METRICS}
    return names.pop() if len(names) == 1 else "auc"


def build_run_table(root: Path, metric: str | None = None) -> pd.DataFrame:
    """Return one row per run under `root`, best first, with the config values that differ between runs.

    Args:
        root: The directory to search.
        metric: Orders the rows, and is the second column. None selects it from the runs' configs.
    """
    check_metric(metric or "auto")
    if not (rows := [describe_run(path, root) for path in find_runs(root)]):
        raise UserError(f"No runs in {root}. Name the parent of the --out directories of `tfmel train`")
    metric = "auc" if metric in AUC_METRICS else metric or select_metric(rows)
    for row in rows:
        predictions = row.pop("predictions", None)
        row[metric] = compute_metric_value(metric, *predictions) if predictions else None
    columns = list(dict.fromkeys(["run", metric, *RESULT_COLUMNS]))
    table = pd.DataFrame(rows, dtype=object).astype(dict.fromkeys((metric, "auc", "seconds"), float))
    varying = [key for key in table if key not in columns and len({str(row[key]) for row in rows if key in row}) > 1]
    ascending = metric in LOSS_METRICS
    return table[columns + varying].sort_values(metric, ascending=ascending, kind="stable", ignore_index=True)


def format_run_table(table: pd.DataFrame) -> str:
    """Format a `table` of `build_run_table` for printing."""
    metrics = {name: table[name].map("{:.4f}".format, "ignore") for name in ("auc", table.columns[1])}
    formatted = table.assign(**metrics, seconds=table.seconds.map(format_duration, "ignore"))
    return formatted.rename(columns={"seconds": "time"}).to_string(index=False, na_rep="-")
