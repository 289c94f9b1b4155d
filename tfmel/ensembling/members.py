"""The members of a blend or a comparison: runs or third-party CSVs, joined by image name."""

import hashlib
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from tfmel.artifacts.aggregation import REPORT_FILE
from tfmel.artifacts.fold import STATE_FILE, VALIDATED_FILE
from tfmel.artifacts.results import MEMBERS_DIRECTORY, open_results, read_run_kind
from tfmel.config.categories import SITE
from tfmel.config.task import MELANOMA_TASK, Task
from tfmel.datasets.discovery import normalize_name
from tfmel.datasets.prediction_tables import UNNAMED_TASK, read_oof, read_submission
from tfmel.datasets.table_files import DATAFRAME_PATH, TableSource, get_table_path, list_table_paths
from tfmel.metrics.auc import compute_auc
from tfmel.utils.errors import UserError, format_count, format_list
from tfmel.utils.files import handle_write_errors, write_bytes
from tfmel.utils.logs import logger


@dataclass(frozen=True)
class EnsembleMember:
    """The out-of-fold scores and optional submission of a run or CSV."""

    path: Path
    oof: pd.DataFrame
    submission: pd.DataFrame | None
    task: Task = MELANOMA_TASK
    data: dict[str, Any] = field(default_factory=dict)  # that of a run's summary

    @property
    def is_run(self) -> bool:
        return self.path is not DATAFRAME_PATH and self.path.is_dir()

    def adopt_task(self, task: Task) -> "EnsembleMember":
        """Return this member under `task`, if it is a table that names no classes or only orders them differently."""
        if self.task == UNNAMED_TASK and not self.is_run and not task.is_multiclass:
            return replace(self, task=task)
        if self.is_run or not (
            task.is_multiclass and self.task.is_multiclass and {*task.classes} == {*self.task.classes}
        ):
            return self
        targets = task.encode_targets(self.task.decode_targets(self.oof.target)).astype(int)
        return replace(self, oof=self.oof.assign(target=targets), task=task)


def open_member(source: TableSource, submission_source: TableSource | None = None) -> EnsembleMember:
    """Open the run or out-of-fold table `source`. `submission_source` overrides its own submission file."""
    path, data = get_table_path(source), {}
    if source is path and not path.exists():
        raise UserError(f"No run or CSV at {path}. Check the path")
    if source is path and path.is_dir():
        results = open_results(path)
        oof, submission, task, data = results.get_main_oof(), results.submission, results.task, results.summary["data"]
    else:
        oof, task = read_oof(source)
        oof = oof.assign(**{"sex": "", SITE: "", "source": "", "age_approx": np.nan})
        submission = read_sibling_submission(path, oof, task) if source is path and submission_source is None else None
    if submission_source is not None and contains_labels(
        submission := read_submission(submission_source, task), oof, task
    ):
        raise UserError(
            f"{get_table_path(submission_source)} has labels (only integers), not scores. "
            "Give --submission the model's predictions"
        )
    return EnsembleMember(path, oof, submission, task, data)


def is_evaluation(path: Path) -> bool:
    """Return whether `path` is the output directory of `evaluate`, or the table of scores in one."""
    if path.name == "oof.csv" and (path.parent / VALIDATED_FILE).is_file():
        path = path.parent
    return path.is_dir() and read_run_kind(path) == "evaluation"


def open_members(
    sources: Sequence[TableSource], submissions: Sequence[TableSource] = ()
) -> tuple[list[EnsembleMember], list[Path]]:
    """Open the members `sources` of a new model, with any `submissions`. Also return the files that may be read."""
    paths = list_table_paths(sources)
    for path in filter(is_evaluation, paths):
        raise UserError(
            f"{path} holds the scores of a test set, which no model may be fitted to or chosen by. "
            "Combine the runs, then `tfmel evaluate` the result"
        )
    members = [open_member(source, submissions[index] if submissions else None) for index, source in enumerate(sources)]
    siblings = [sibling for path in paths for sibling in list_sibling_paths(path)]
    return members, [*paths, *list_table_paths(submissions), *siblings]


def unify_tasks(members: Sequence[EnsembleMember]) -> list[EnsembleMember]:
    """Return `members` under one task: by preference a run's. Raises `UserError` if they have different tasks."""
    reference = max(members, key=lambda member: (member.is_run, member.task != UNNAMED_TASK))
    members = [member.adopt_task(reference.task) for member in members]
    for member in members:
        if member.task != reference.task:
            raise UserError(
                f"{reference.path} has the task {reference.task.describe()}, and {member.path} "
                f"{member.task.describe()}. Name models of one task"
            )
    return members


def check_probabilities(member: EnsembleMember, hint: str) -> None:
    """Raise a UserError that ends with `hint` unless every score of `member` is from 0 to 1."""
    for table, column in ((member.oof, "pred"), (member.submission, "target")):
        if table is not None and (np.abs(member.task.read_scores(table, column) - 0.5) > 0.5).any():
            raise UserError(f"{member.path} has scores outside 0 to 1, so they are not probabilities. {hint}")


def contains_labels(submission: pd.DataFrame, oof: pd.DataFrame, task: Task) -> bool:
    """Return whether `submission` has only integers, like a label table and unlike the model's `oof` scores."""
    return bool((task.read_scores(submission, "target") % 1 == 0).all() and (task.read_scores(oof) % 1 != 0).any())


def list_sibling_paths(path: Path) -> list[Path]:
    """Return the files beside the out-of-fold CSV at `path` whose names suggest its submission, likeliest first."""
    names = [re.sub("oof", word, path.name, flags=re.IGNORECASE) for word in ("submission", "sub", "test")]
    return [path.with_name(name) for name in names if name != path.name and path.with_name(name).is_file()]


def read_sibling_submission(path: Path, oof: pd.DataFrame, task: Task) -> pd.DataFrame | None:
    """Return the test scores stored beside the out-of-fold CSV at `path`, whose rows are `oof`, if there are any."""
    for sibling in list_sibling_paths(path):
        try:
            submission = read_submission(sibling, task)
        except UserError:
            # A data set's own test.csv has metadata or diagnoses. Any other name promises scores.
            if sibling.name.count("sub") > path.name.count("sub"):
                raise
            continue
        if not contains_labels(submission, oof, task):
            return submission
        logger.warning(f"{sibling} has labels, not scores, so it is not used as the submission of {path}")
    return None


def index_by_name(tables: Sequence[pd.DataFrame]) -> list[pd.DataFrame]:
    """Index `tables` by image name, ignoring case and leading zeros if the exact names do not match."""
    exact = [table.set_index(table.image_name.rename(None)) for table in tables]
    if all((exact[0].index.get_indexer(table.index) >= 0).all() for table in exact[1:]):
        return exact
    normalized = [table.set_index(table.index.map(normalize_name)) for table in exact]
    return normalized if all(table.index.is_unique for table in normalized) else exact


def find_shared_names(
    paths: Sequence[Path], tables: Sequence[pd.DataFrame], description: str, hint: str | None
) -> pd.Index:
    """Return the names in all `tables`, in the first one's order.

    Args:
        paths: The file of each table, for the error message.
        tables: Tables indexed by image name.
        description: What the tables hold, for the error message.
        hint: If given, tables with different names raise a UserError that ends with it.
    """
    shared = first = tables[0].index
    for path, table in zip(paths[1:], tables[1:], strict=True):
        names = table.index
        shared = shared[names.get_indexer(shared) >= 0]
        if hint and not len(shared) == len(first) == len(names):
            missing, extra = tables[0].image_name[~first.isin(names)], table.image_name[~names.isin(first)]
            differences = [
                f"{len(unmatched):,} only in {owner} ({format_list(unmatched, 2)})"
                for unmatched, owner in ((missing, paths[0]), (extra, path))
                if len(unmatched)
            ]
            raise UserError(f"The {description} are of different images: {' and '.join(differences)}. {hint}")
    return shared


def join_members(members: Sequence[EnsembleMember], hint: str | None) -> tuple[pd.DataFrame, np.ndarray]:
    """Return the attributes of the images that `members` share, and scores of shape (images, members[, classes]).

    If `hint` is given, members with different images raise a UserError that ends with it.
    """
    members = unify_tasks(members)
    tables = index_by_name([member.oof for member in members])
    names = find_shared_names([member.path for member in members], tables, "out-of-fold scores", hint)
    tables = [table.loc[names] for table in tables]
    for member, table in zip(members, tables, strict=True):
        if (conflicting := table.target != tables[0].target).any():
            raise UserError(
                f"{members[0].path} and {member.path} give different labels to "
                f"{format_count(conflicting.sum(), 'image')} ({format_list(table.image_name[conflicting], 3)}). "
                "They must come from the same table"
            )
    if tables[0].target.nunique() < 2:
        raise UserError(f"The inputs share {format_count(len(names), 'image')}, without two different classes")
    # Attributes come from one member: by preference a run, then one with patient ids, then one with folds.
    reference_index = max(
        range(len(tables)), key=lambda k: (members[k].is_run, -tables[k].group.nunique(), tables[k].fold.nunique() > 1)
    )
    return tables[reference_index].assign(image_name=tables[0].image_name).reset_index(drop=True), np.stack(
        [members[0].task.read_scores(table) for table in tables], axis=1
    )


def join_submissions(members: Sequence[EnsembleMember]) -> tuple[pd.Index, np.ndarray]:
    """Return the test image names and scores, as `join_members` does; empty unless all `members` have them."""
    tables = [member.submission for member in members if member.submission is not None]
    if len(tables) < len(members):
        if tables:
            missing = next(member.path for member in members if member.submission is None)
            logger.warning(
                f"{missing} has no submission, so neither has the blend. --submission names one for each input"
            )
        return pd.Index([]), np.zeros((0, len(members), *members[0].task.score_shape))
    names = find_shared_names(
        [member.path for member in members],
        tables := index_by_name(tables),
        "submissions",
        "Score one test set with each",
    )
    return pd.Index(tables[0].image_name), np.stack(
        [members[0].task.read_scores(table.loc[names], "target") for table in tables], axis=1
    )


def hash_scores(scores: np.ndarray) -> str:
    """Return a hash of `scores`, for the identity of a run."""
    return hashlib.sha256(scores.tobytes()).hexdigest()


def describe_member(member: EnsembleMember, targets: np.ndarray, scores: np.ndarray) -> dict[str, Any]:
    """Return the summary's entry for `member`, which gave `scores` to `targets`."""
    return {"name": str(member.path), "auc": compute_auc(targets, scores)}


def describe_counts(targets: np.ndarray, test_count: int, task: Task) -> dict[str, Any]:
    """Return the counts in the `data` entry of a run with out-of-fold `targets` and `test_count` test scores."""
    class_counts = np.bincount(targets, minlength=len(task.classes)).tolist()
    melanomas = {"melanomas": class_counts[1]} if task == MELANOMA_TASK else {}
    return {"images": len(targets), "class_counts": class_counts, **melanomas, "test": test_count}


def copy_member_runs(members: Sequence[EnsembleMember], output_directory: Path) -> bool:
    """Copy `members` into the run at `output_directory` if all are runs, so that it can predict. Return if they are."""
    if are_runs := all(member.is_run for member in members):
        for index, member in enumerate(members):
            copy_member_run(member.path, output_directory / MEMBERS_DIRECTORY / str(index))
    return are_runs


def copy_member_run(run: Path, destination: Path) -> None:
    """Copy the files of `run` that prediction needs to `destination`.

    Hard links are safe because tfmel replaces files and never modifies them in place.
    """
    for path in sorted(run.rglob("[!.]*")):
        target_path = destination / path.relative_to(run)
        is_excluded = path.name in (STATE_FILE, REPORT_FILE) or path.is_relative_to(run / "export")
        is_excluded |= path.absolute().is_relative_to(
            destination.parent.absolute()
        )  # the blend may lie inside its member
        if path.is_file() and not is_excluded and not target_path.exists():
            with handle_write_errors(target_path):
                target_path.parent.mkdir(parents=True, exist_ok=True)
            try:
                os.link(path, target_path)
            except OSError:  # hard links cannot cross file systems, as from Kaggle's inputs
                write_bytes(target_path, path.read_bytes())
