"""The report's tables, as CSV files."""

from collections.abc import Mapping
from typing import Any

import pandas as pd

from tfmel.metrics.intervals import Estimate
from tfmel.reporting.cohort import Rows, flatten_cohort
from tfmel.reporting.findings import Findings

TABLE_NAMES = (
    *("metrics", "cohort", "flow", "thresholds", "subgroups", "calibration", "classes", "confusion_matrix"),
    *("comparison", "curves", "calibration_curve", "decision_curve"),
)


def flatten_estimates(rows: Rows) -> pd.DataFrame:
    """Return `rows` with the columns NAME, NAME_low and NAME_high for each `Estimate`."""
    flattened: Rows = [{} for _ in rows]
    for row, cells in zip(rows, flattened, strict=True):
        for name, value in row.items():
            is_estimate = isinstance(value, Estimate)
            cells |= zip((name, f"{name}_low", f"{name}_high"), value if is_estimate else [value], strict=False)
    return pd.DataFrame(flattened, dtype=object)


def stack_curves(curves: Mapping[str, pd.DataFrame], column: str) -> pd.DataFrame:
    """Return the rows of all `curves`, with their names in a first `column`."""
    return pd.concat(curves, names=[column]).reset_index(level=0) if curves else pd.DataFrame()


def build_tables(findings: Findings, comparison: Mapping[str, Any] | None) -> dict[str, pd.DataFrame]:
    """Return those of TABLE_NAMES that apply to `findings` and `comparison`."""
    scored, classes = findings.scored, findings.scored.task.classes
    rows_by_name = {
        "metrics": [{"metric": name} | estimate._asdict() for name, estimate in findings.metrics.items()],
        "cohort": flatten_cohort(scored.cohort),
        "flow": scored.flow,
        "thresholds": findings.thresholds,
        "subgroups": findings.subgroups,
        "calibration": findings.calibration,
        "classes": findings.classes,
    }
    if scored.task.is_multiclass:
        rows_by_name["confusion_matrix"] = [
            {"class": name} | {f"predicted_{other}": count for other, count in zip(classes, counts, strict=True)}
            for name, counts in zip(classes, findings.confusion_matrix.tolist(), strict=True)
        ]
    if comparison:
        cells = (*comparison["names"], *comparison["aucs"], comparison["difference"])
        rows_by_name["comparison"] = [dict(zip(("run", "other", "auc", "other_auc", "difference"), cells, strict=True))]
    tables = {name: flatten_estimates(rows) for name, rows in rows_by_name.items()} | {
        "curves": stack_curves(findings.curves, "class"),
        "calibration_curve": stack_curves(findings.calibration_curves, "probabilities"),
        "decision_curve": stack_curves(findings.decision_curves, "probabilities"),
    }
    return {name: table for name, table in tables.items() if len(table)}
