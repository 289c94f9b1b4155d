"""Fitting a run's decision rules for the scores that `predict` gives: the mean of its folds."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from tfmel.artifacts.probe import read_probes
from tfmel.artifacts.results import MEMBERS_DIRECTORY, REFERENCE_FILE, RunResults, open_results
from tfmel.ensembling.blending import Blend
from tfmel.ensembling.members import index_by_name
from tfmel.metrics.decisions import DecisionRules
from tfmel.metrics.fold_averaging import FoldDisagreement, FoldMean
from tfmel.metrics.probabilities import logit, sigmoid
from tfmel.metrics.units import UNITS, aggregate_scores, aggregate_targets, has_unit_ids
from tfmel.utils.arrays import read_arrays
from tfmel.utils.errors import UserError

BLEND_SAMPLES_PER_CLASS = 4000


def list_member_paths(results: RunResults) -> list[Path]:
    """Return the copies of the runs that `results` blends or stacks, if it has them."""
    member_count = len(results.summary["members"]) if results.summary.get("predicts") else 0
    return [results.path / MEMBERS_DIRECTORY / str(index) for index in range(member_count)]


def estimate_members(results: RunResults, names: pd.DataFrame) -> list[tuple[np.ndarray, FoldMean]]:
    """Return the scores and the `FoldMean` of each run that `results` blends or stacks, for the images `names`."""
    estimates = []
    for member in map(open_results, list_member_paths(results)):
        oof, estimate = member.get_main_oof(), estimate_fold_mean(member)
        expected, available = index_by_name([names, oof])
        rows = available.index.get_indexer(expected.index)
        if (results.task.is_multiclass and member.task != results.task) or (rows < 0).any():
            return []
        selected = FoldMean(estimate.aligned[rows], estimate.smoothed[rows], estimate.variances)
        estimates.append((member.task.read_scores(oof)[rows], selected))
    return estimates


def blend_fold_means(results: RunResults, targets: np.ndarray, members: list[FoldMean]) -> FoldMean:
    """Return the `FoldMean` of the blend `results` for the images with `targets`, from those of its `members`."""
    weights = np.array([member["weight"] for member in results.summary["members"]])
    blend = Blend(results.summary["method"], weights, read_arrays(results.path / REFERENCE_FILE)[0]["scores"])
    aligned, smoothed, member_variances = (np.stack(field, axis=1) for field in zip(*members, strict=True))
    # Simulation serves every method, those that are not linear in the logits too.
    variances, rng = np.zeros_like(members[0].variances), np.random.default_rng(0)
    for target in np.unique(targets):
        scores = rng.choice(aligned[targets == target], BLEND_SAMPLES_PER_CLASS)
        noisy = sigmoid(logit(scores) + rng.normal(size=scores.shape) * np.sqrt(member_variances[target]))
        variances[target] = np.var(logit(blend(noisy)) - logit(blend(scores)), axis=0)
    return FoldMean(blend(aligned), blend(smoothed), variances)


def stack_fold_means(trees: FoldMean, members: list[tuple[np.ndarray, FoldMean]]) -> FoldMean:
    """Return the `FoldMean` of `trees` that start from the mean logit of the `members` of `estimate_members`."""
    aligned_shift = np.mean([logit(member.aligned) - logit(scores) for scores, member in members], axis=0)
    smoothed_shift = np.mean([logit(member.smoothed) - logit(scores) for scores, member in members], axis=0)
    variances = trees.variances + np.mean([member.variances for _, member in members], axis=0) / len(members)
    return FoldMean(
        sigmoid(logit(trees.aligned) + aligned_shift), sigmoid(logit(trees.smoothed) + smoothed_shift), variances
    )


def estimate_fold_mean(results: RunResults, folds: Sequence[int] | None = None) -> FoldMean:
    """Return the `FoldMean` of the main out-of-fold scores of `results`, when `folds` predict, or else all."""
    oof, held_folds, class_count = results.get_main_oof(), results.summary["folds_held"], len(results.task.classes)
    targets, scores = oof.target.to_numpy(), results.task.read_scores(oof)
    estimate = FoldMean.from_single_model(scores, class_count)
    if probes := read_probes([results.path / f"fold{fold}" for fold in held_folds]):
        averaged = [index for index, fold in enumerate(held_folds) if not folds or fold in folds]
        disagreement = FoldDisagreement.estimate(*probes, class_count)
        estimate = FoldMean.estimate(targets, scores, np.searchsorted(held_folds, oof.fold), disagreement, averaged)
    members = estimate_members(results, oof[["image_name"]])
    if not any(member.variances.any() for _, member in members):
        return estimate
    if results.kind == "blend":
        return blend_fold_means(results, targets, [member for _, member in members])
    return stack_fold_means(estimate, members)


def fit_run_rules(results: RunResults, folds: Sequence[int] | None = None, unit: str = "image") -> DecisionRules | None:
    """Return the decision rules of `results`, or None unless its out-of-fold scores have several classes.

    Args:
        results: A run of any kind.
        folds: The folds that predict, if not all.
        unit: `lesion` or `patient` fits the rules for `aggregate_scores` of that unit.
    """
    if results.oof is None or (oof := results.get_main_oof()).target.nunique() < 2:
        return None
    targets = oof.target.to_numpy()
    scores = estimate_fold_mean(results, folds).simulate(targets)
    if unit != "image":
        targets, scores = aggregate_targets(oof, unit, scores.ndim == 2), aggregate_scores(oof, scores, unit)
    return DecisionRules.fit(targets, scores)


def summarize_run_rules(results: RunResults) -> dict[str, Any]:
    """Return the entries of an evaluation's summary that fix the rules of the run `results`, for each unit it knows."""
    rules, unit_rules = fit_run_rules(results), {}
    for unit in UNITS[1:]:
        if rules and has_unit_ids(results.get_main_oof(), unit):
            with suppress(UserError):  # a patient may have lesions of several classes
                unit_rules[unit] = (fit_run_rules(results, unit=unit) or rules).summarize()
    return {"decisions": rules.summarize() if rules else None, "unit_decisions": unit_rules}
