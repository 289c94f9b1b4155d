"""What a report analyses: the labels and scores of a run, an evaluation or a table."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from tfmel.artifacts.results import RunResults
from tfmel.config.categories import SITE
from tfmel.config.task import Task
from tfmel.datasets.table_files import TableSource
from tfmel.metrics.units import aggregate_scores, aggregate_targets, assign_units, has_unit_ids
from tfmel.records.columns import normalize_header
from tfmel.reporting.cohort import Rows, describe_run_cohort, describe_run_flow
from tfmel.reporting.subgroups import label_ages, label_values, merge_unit_labels, read_record_columns
from tfmel.utils.errors import UserError

STANDARD_COLUMNS = {"Sex": "sex", "Age": "age_approx", "Site": SITE, "Source": "source"}


@dataclass(frozen=True)
class ScoredSet:
    """Labelled and scored rows, which are images unless `unit` says otherwise."""

    path: Path
    task: Task
    rows: pd.DataFrame  # has `image_name`, `target`, `fold`, `group`, `main`, `patient_index` and `lesion_index`
    scores: np.ndarray
    flow: Rows
    cohort: Rows
    subgroups: dict[str, pd.Categorical] = field(default_factory=dict)  # each row's label, by the column's title
    results: RunResults | None = None
    unit: str = "image"

    @property
    def targets(self) -> np.ndarray:
        return self.rows.target.to_numpy()

    @property
    def kind(self) -> str:
        return self.results.kind if self.results else "table"

    @property
    def has_probabilities(self) -> bool:
        """Whether the scores are probabilities, as opposed to logits or ratings."""
        is_normalized = self.scores.ndim == 1 or np.allclose(self.scores.sum(axis=1), 1, atol=0.05)
        return bool(is_normalized and self.scores.min() >= 0 and self.scores.max() <= 1)

    @property
    def fixed_rules(self) -> Mapping[str, Any] | None:
        """The `DecisionRules.summarize` that an evaluation took from its run: for `unit`, or else for images."""
        summary = self.results.summary if self.results else {}
        return summary.get("unit_decisions", {}).get(self.unit) or summary.get("decisions")

    def aggregate(self, unit: str) -> "ScoredSet":
        """Return the set with a row for each `unit`."""
        if unit == "image":
            return self
        if not has_unit_ids(self.rows, unit):
            hint = f"Name their column with --{unit}-column" if self.kind == "table" else "Use another --unit"
            raise UserError(f"--unit {unit} needs {unit} ids, and {self.path} has none. {hint}")
        units = assign_units(self.rows, unit)
        rows = self.rows.iloc[np.unique(units, return_index=True)[1]].reset_index(drop=True)
        rows = rows.assign(target=aggregate_targets(self.rows, unit, self.task.is_multiclass))
        if rows.target.nunique() < 2:
            raise UserError(f"Every {unit} of {self.path} has the same class. Use another --unit")
        subgroups = {title: merge_unit_labels(labels, units) for title, labels in self.subgroups.items()}
        scores = aggregate_scores(self.rows, self.scores, unit)
        return replace(self, rows=rows, scores=scores, subgroups=subgroups, unit=unit)


def label_run_subgroups(results: RunResults) -> dict[str, pd.Categorical]:
    """Return the subgroups that `results` stores, leaving out any that would hold every image."""
    oof, fold_names = results.get_oof(), results.summary["data"].get("fold_names") or {}
    names = {fold: fold_names.get(str(fold), str(fold)) for fold in sorted(oof.fold.unique())}
    subgroups = {"Fold": pd.Categorical(oof.fold.map(names), list(dict.fromkeys(names.values())))}
    for title, column in STANDARD_COLUMNS.items():
        subgroups[title] = label_ages(oof[column]) if title == "Age" else label_values(oof[column])
    if "is_ood" in oof:
        subgroups["Distribution"] = label_values(
            oof.is_ood.map({False: "in distribution", True: "out of distribution"})
        )
    return {
        title: labels
        for title, labels in subgroups.items()
        if len(labels.categories) > 1 or (title == "Fold" and fold_names)
    }


def build_run_set(results: RunResults, by: Sequence[str] = (), records: TableSource | None = None) -> ScoredSet:
    """Return the scores of `results`, with subgroups by the columns `by` of `records`, or else of its own records."""
    oof = results.get_oof()
    if oof.target.nunique() < 2:
        raise UserError(f"The images that {results.path} has scored are all of one class. Train another fold")
    requested = read_record_columns(results, [name for name in by if normalize_header(name) != "fold"], records)
    keys = set(map(normalize_header, requested))
    standard = {title: labels for title, labels in label_run_subgroups(results).items() if title.lower() not in keys}
    scores, flow, cohort = results.task.read_scores(oof), describe_run_flow(results), describe_run_cohort(results)
    return ScoredSet(results.path, results.task, oof, scores, flow, cohort, requested | standard, results)
