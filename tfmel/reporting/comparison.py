"""Comparing two sets of scores on the images that they share."""

from dataclasses import replace
from math import isnan
from typing import Any

import numpy as np
import pandas as pd

from tfmel.datasets.class_names import match_classes
from tfmel.ensembling.members import index_by_name
from tfmel.metrics.auc import compute_auc
from tfmel.metrics.intervals import compute_paired_difference
from tfmel.reporting.scored_set import ScoredSet
from tfmel.utils.errors import UserError, format_count, format_list


def align_classes(scored: ScoredSet, other: ScoredSet) -> ScoredSet:
    """Return `other` with the classes of `scored`. Two-class tasks are told apart by their labels, not their names."""
    if not scored.task.is_multiclass and not other.task.is_multiclass:
        return other
    matches = match_classes(other.task.classes, scored.task.classes)
    if scored.task.score_shape != other.task.score_shape or set(matches.values()) != set(scored.task.classes):
        raise UserError(
            f"{scored.path} has the task {scored.task.describe()}, and {other.path} {other.task.describe()}. "
            "Compare scores of one task"
        )
    indices = np.array([scored.task.classes.index(matches[name]) for name in other.task.classes])
    rows, scores = other.rows.assign(target=indices[other.targets]), other.scores[:, np.argsort(indices)]
    return replace(other, task=scored.task, rows=rows, scores=scores)


def join_sets(scored: ScoredSet, other: ScoredSet) -> list[ScoredSet]:
    """Return `scored` and `other` on the images that both have, with the ids of whichever groups them more."""
    sets = scored, align_classes(scored, other)
    tables = index_by_name([each.rows.assign(position=each.rows.index)[each.rows.main] for each in sets])
    for each, table in zip(sets, tables, strict=True):
        if not table.index.is_unique:
            raise UserError(f"A comparison joins rows by name, and {each.path} lacks a column of distinct image names")
    names = tables[0].index.intersection(tables[1].index, sort=False)
    tables = [table.loc[names].reset_index(drop=True) for table in tables]
    if (conflicting := tables[0].target != tables[1].target).any():
        raise UserError(
            f"{scored.path} and {other.path} give different labels to {format_count(conflicting.sum(), 'image')} "
            f"({format_list(tables[0].image_name[conflicting], 3)}). They must come from the same table"
        )
    if tables[0].target.nunique() < 2:
        raise UserError(
            f"{scored.path} and {other.path} share {format_count(len(names), 'image')}, without two classes"
        )
    rows = min(tables, key=lambda table: table.group.nunique())
    return [
        replace(each, rows=rows, scores=each.scores[table.position], subgroups={})
        for each, table in zip(sets, tables, strict=True)
    ]


def compare_scores(
    rows: pd.DataFrame, scores: list[np.ndarray], names: list[str], unit: str = "image"
) -> dict[str, Any]:
    """Compare the two `scores`, of the runs `names`, by paired bootstrap of `rows`, each of which is one `unit`."""
    targets = rows.target.to_numpy()
    difference = compute_paired_difference(targets, scores[0], scores[1], rows.group.to_numpy())
    interval = f" ({difference.low:+.4f} to {difference.high:+.4f})"
    if isnan(difference.low):
        verdict, interval = "There are too few patients to tell the two apart", ""
    elif difference.low <= 0 <= difference.high:
        verdict = "The difference is within noise"
    else:
        verdict = f"{names[difference.high < 0]} is better by more than noise"
    details = f"{difference.value:+.4f} AUC{interval} on {len(rows):,} shared {unit}s"
    aucs = [compute_auc(targets, each) for each in scores]
    return {"names": names, "aucs": aucs, "difference": difference, "verdict": f"{verdict}: {details}"}


def compare_sets(scored: ScoredSet, other: ScoredSet, unit: str) -> dict[str, Any]:
    """Return `compare_scores` for each `unit` of the images that `scored` and `other` share."""
    sets = [each.aggregate(unit) for each in join_sets(scored, other)]
    return compare_scores(sets[0].rows, [each.scores for each in sets], [str(each.path) for each in sets], unit)
