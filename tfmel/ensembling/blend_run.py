"""Blending members into a run."""

import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import yaml

from tfmel.artifacts.results import REFERENCE_FILE, begin_results, finish_results
from tfmel.config.task import Task
from tfmel.datasets.table_files import TableSource
from tfmel.ensembling.blending import BLEND_METHODS, FITTED_METHODS, GRID_STEPS, blend_out_of_fold, fit_blend
from tfmel.ensembling.members import (
    EnsembleMember,
    check_probabilities,
    copy_member_runs,
    describe_counts,
    describe_member,
    hash_scores,
    join_members,
    join_submissions,
    open_members,
    unify_tasks,
)
from tfmel.metrics.selection import check_metric, compute_metric_value
from tfmel.records.record_set import STUDY_KEYS
from tfmel.utils.arrays import write_arrays
from tfmel.utils.errors import UserError
from tfmel.utils.files import compute_digest


def check_blend_options(input_count: int, submission_count: int, method: str, metric: str) -> None:
    """Raise a UserError unless `method` can blend `input_count` inputs with `submission_count` submissions."""
    check_metric(metric)
    if method not in BLEND_METHODS:
        raise UserError(f"--method must be one of {', '.join(BLEND_METHODS)}, not {method!r}")
    if input_count < 2:
        raise UserError("Name at least two runs or out-of-fold CSVs to blend")
    if method == "grid" and input_count > GRID_STEPS:
        raise UserError(
            f"--method grid has weights in tenths, so it takes at most {GRID_STEPS} inputs. Use --method fitted"
        )
    if submission_count not in (0, input_count):
        raise UserError(f"Give --submission once for each of the {input_count} inputs, in their order, or not at all")


def check_blend_scores(members: Sequence[EnsembleMember], oof: pd.DataFrame, method: str, task: Task) -> None:
    """Raise a UserError unless `method` applies to the scores of `members`, whose shared rows are `oof`."""
    if method == "ranks" and task.is_multiclass:
        raise UserError("--method ranks gives no probabilities to choose among several classes. Use --method logits")
    for member in members if method != "ranks" else ():
        check_probabilities(member, "Give probabilities" if task.is_multiclass else "Use --method ranks")
    if method in FITTED_METHODS and (oof.groupby("target").group.nunique() > 1).sum() < 2:
        raise UserError(
            f"--method {method} needs several patients of each class to choose weights. Use --method logits"
        )


def select_study(members: Sequence[EnsembleMember]) -> dict[str, Any]:
    """Return what the first run among `members` stores about its records. Fold names must be the same in all."""
    runs = [member.data for member in members if member.is_run]
    study = {key: runs[0][key] for key in ("records", "fingerprint", *STUDY_KEYS) if runs and key in runs[0]}
    if any(data.get("fold_names", {}) != study.get("fold_names", {}) for data in runs):
        study["fold_names"] = {}
    return study


def write_blend_run(
    sources: Sequence[TableSource],
    submissions: Sequence[TableSource],
    method: str,
    metric: str,
    common: bool,
    output_directory: Path,
) -> dict[str, Any]:
    """Blend the members `sources` into `output_directory` and return the summary. See `tfmel.blend`."""
    start_time = time.perf_counter()
    check_blend_options(len(sources), len(submissions), method, metric)
    members, input_paths = open_members(sources, submissions)
    members = unify_tasks(members)
    task = members[0].task
    oof, scores = join_members(members, None if common else "Add --common to blend those that all share")
    test_names, test_scores = join_submissions(members)
    check_blend_scores(members, oof, method, task)

    options = [method] if metric == "auto" else [method, metric]
    identity = compute_digest([*options, *oof.image_name, *map(hash_scores, (scores, test_scores))])
    with begin_results(output_directory, "blend", identity, input_paths):
        targets = oof.target.to_numpy(int)
        blend = fit_blend(method, targets, scores, metric)
        blended = blend_out_of_fold(blend, oof, metric)
        if predicts := copy_member_runs(members, output_directory):
            write_arrays(output_directory / REFERENCE_FILE, {"scores": scores})
        member_summaries = [
            describe_member(member, targets, column)
            | {"metric_value": compute_metric_value(metric, targets, column), "weight": float(weight)}
            for member, column, weight in zip(members, np.moveaxis(scores, 1, 0), blend.weights, strict=True)
        ]
        summary = {
            "method": method,
            "metric": metric,
            "metric_value": compute_metric_value(metric, targets, blended),
            "members": member_summaries,
            "predicts": predicts,
            "seconds": {"blending": round(time.perf_counter() - start_time, 2)},
            "data": describe_counts(targets, len(test_names), task) | task.to_stored() | select_study(members),
        }
        config = {"model": "blend", "method": method, "metric": metric, "inputs": [str(item.path) for item in members]}
        submission = None
        if len(test_names):
            submission = pd.DataFrame({"image_name": test_names, **task.format_scores(blend(test_scores), "target")})
        oof = oof.assign(**task.format_scores(blended))
        return finish_results(output_directory, yaml.safe_dump(config, sort_keys=False), oof, submission, summary)
