"""Other runs' scores as inputs of the tabular model, without a leak."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from tfmel.config.task import Task
from tfmel.ensembling.members import EnsembleMember, check_probabilities, index_by_name
from tfmel.utils.errors import UserError, format_count, format_list
from tfmel.utils.logs import logger


def _check_folds(member: EnsembleMember, member_folds: np.ndarray, folds: np.ndarray) -> None:
    """Raise `UserError` unless `member_folds` divide the images as `folds` do, under any numbering.

    Only then is a validation image's score from a model that has seen no image of its fold.
    """
    pairs = set(zip(member_folds.tolist(), folds.tolist(), strict=True))
    if not len(pairs) == len(set(member_folds.tolist())) == len(set(folds.tolist())):
        raise UserError(
            f"{member.path} was cross-validated on other folds, so its scores would leak the labels of these. "
            "Give `tabular` the records that it was trained on"
        )


def select_oof_scores(member: EnsembleMember, rows: pd.DataFrame, locked_rows: pd.DataFrame, task: Task) -> np.ndarray:
    """Return the out-of-fold scores that `member` gives the training `rows` of `task`.

    Raises `UserError` unless it has the same task, labels and folds, and has scored none of `locked_rows`.
    """
    if (member := member.adopt_task(task)).task != task:
        raise UserError(
            f"{member.path} has the task {member.task.describe()}, and not {task.describe()}. Stack runs of one task"
        )
    check_probabilities(member, "Stack a model's probabilities")
    named, oof = index_by_name([pd.concat([rows[["image_name"]], locked_rows[["image_name"]]]), member.oof])
    names, locked_names = named.index[: len(rows)], named.index[len(rows) :]
    if seen_count := locked_names.isin(oof.index).sum():
        raise UserError(
            f"{member.path} was cross-validated on {format_count(seen_count, 'image')} of the locked test set. "
            "Train it again on these records"
        )
    if (is_missing := ~names.isin(oof.index)).any():
        raise UserError(
            f"{member.path} has no out-of-fold score for {format_count(is_missing.sum(), 'image')} "
            f"({format_list(rows.image_name[is_missing], 3)}). Train all its folds on these records"
        )
    oof = oof.loc[names]
    if (is_different := oof.target.to_numpy(int) != rows.target.to_numpy(int)).any():
        raise UserError(
            f"{member.path} gives other labels to {format_count(is_different.sum(), 'image')} "
            f"({format_list(rows.image_name[is_different], 3)}). Train it on these records"
        )
    _check_folds(member, oof.fold.to_numpy(int), rows.fold.to_numpy(int))
    return task.read_scores(oof)


def select_test_scores(
    members: Sequence[EnsembleMember], test_rows: pd.DataFrame, task: Task
) -> list[np.ndarray] | None:
    """Return the scores of `test_rows` in the submission of each of `members`, or None if one lacks any."""
    scores = []
    for member in members if len(test_rows) else ():
        submission = member.adopt_task(task).submission
        if submission is not None:
            named, submission = index_by_name([test_rows[["image_name"]], submission])
        if submission is None or not named.index.isin(submission.index).all():
            logger.warning(f"{member.path} has not scored every test image, so this run has no submission")
            return None
        scores.append(task.read_scores(submission.loc[named.index], "target"))
    return scores if len(test_rows) else None
