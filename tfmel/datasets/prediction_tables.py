"""Third-party tables of predictions: out-of-fold scores with their labels, and submissions."""

import re
from collections.abc import Sequence

import numpy as np
import pandas as pd

from tfmel.config.task import MELANOMA_TASK, Task
from tfmel.datasets import parsing
from tfmel.datasets.class_names import match_classes, sort_naturally, unify_spellings
from tfmel.datasets.headers import SCORE_HEADERS
from tfmel.datasets.labels import parse_target
from tfmel.datasets.rows import map_unique
from tfmel.datasets.standalone_tables import open_table
from tfmel.datasets.table_files import TableSource
from tfmel.datasets.tables import Table
from tfmel.imaging.names import strip_image_suffix
from tfmel.utils.errors import UserError, format_list

UNNAMED_TASK = Task("binary", ("negative", "positive"))  # a table of 0 and 1 does not say what they mean
CLASS_HEADER_PATTERN = re.compile(r"pred[_ ](.+)", re.IGNORECASE)


def _check_lines(table: Table, is_invalid: np.ndarray | pd.Series, error: str, hint: str = "Fix those lines") -> None:
    if is_invalid.any():
        raise UserError(f"{table.path} has {error} on line {format_list(table.cells.index[is_invalid])}. {hint}")


def _read_class_scores(table: Table) -> dict[str, pd.Series]:
    """Return the `pred_CLASS` columns of `table` by class."""
    matches = ((CLASS_HEADER_PATTERN.fullmatch(header), cells) for header, cells in table.raw_cells.items())
    return {match[1]: cells for match, cells in matches if match}


def parse_scores(table: Table, task: Task, column: str, headers: Sequence[str]) -> pd.DataFrame:
    """Return `image_name` and the scores of `task` in `table`, indexed by line number.

    Args:
        table: The predictions.
        task: For multiclass, its classes are among those of `_read_class_scores(table)`.
        column: The name of the scores in the result; see `Task.format_scores`.
        headers: The normalised headers that a two-class score may have, in order of precedence.
    """
    names = pd.Series(
        list(map(strip_image_suffix, table.get_role_column("name").tolist())), table.cells.index, dtype=object
    )
    if task.is_multiclass:
        class_scores = {parsing.normalize_category(name): cells for name, cells in _read_class_scores(table).items()}
        columns = [class_scores[key] for key in map(parsing.normalize_category, task.classes) if key in class_scores]
    else:
        columns = [table.get_column(header) for header in headers if header in table.cells][:1]
    if len(columns) != len(expected_columns := task.list_score_columns(column)):
        raise UserError(f"{table.path} needs the columns image_name and {format_list(expected_columns, 10)}")
    texts = ([text.replace(",", ".") for text in cells.tolist()] for cells in columns)
    scores = np.stack([pd.to_numeric(np.array(cells, object), errors="coerce") for cells in texts], 1).astype(float)
    _check_lines(table, ~np.isfinite(scores).all(axis=1), "no readable score")
    _check_lines(table, names == "", "no name")
    _check_lines(table, names.duplicated(), "a repeated name")
    return pd.DataFrame({"image_name": names, **task.format_scores(scores.reshape(-1, *task.score_shape), column)})


def read_oof(source: TableSource) -> tuple[pd.DataFrame, Task]:
    """Return `image_name`, the scores, `target`, `fold` (0 if absent) and `group` from `source`, and its task."""
    table = open_table(source)
    labels = table.get_role_column("target")
    spellings = {parsing.normalize_category(name): name for name in unify_spellings(labels.tolist()).values()}
    classes = tuple(
        sort_naturally(spellings.get(parsing.normalize_category(name), name) for name in _read_class_scores(table))
    )
    matches = match_classes(labels.unique(), classes) if len(classes) > 1 else {}
    if table.find_header("target") is None or not (matches or any(header in table.cells for header in SCORE_HEADERS)):
        raise UserError(
            f"{table.path} needs the columns image_name, target and pred (for multiclass, pred_CLASS for each class). "
            "Give a submission with --submission"
        )
    # Beside a numeric `pred`, columns such as `pred_0` and `pred_1` are more likely to be folds or members.
    has_scores = (
        any(header in table.cells for header in SCORE_HEADERS) and not table.get_column("pred").isin(classes).all()
    )
    if matches and not has_scores:
        task = Task("multiclass", classes)
        targets, hint = task.encode_targets(labels.map(matches)), f"Give one of {format_list(classes, 10)}"
    else:
        targets, hint = map_unique(labels, parse_target, float), "Give 0 or 1"
        task = MELANOMA_TASK if any("mel" in text.lower() for text in labels.unique()) else UNNAMED_TASK
    rows = parse_scores(table, task, "pred", SCORE_HEADERS)
    _check_lines(table, targets.isna(), "no readable target", hint)
    folds = map_unique(table.get_role_column("fold"), parsing.parse_identifier)
    is_numbered = all(text.isdecimal() for text in folds.unique())
    patients = map_unique(table.get_role_column("patient"), parsing.parse_identifier)
    return rows.assign(
        target=targets.astype(int),
        fold=folds.astype(int) if is_numbered else pd.factorize(folds, sort=True)[0],
        patient_id=patients,
        group=patients.where(patients != "", rows.image_name),
    ), task


def read_submission(source: TableSource, task: Task) -> pd.DataFrame:
    """Return `image_name` and the scores of `task`, as `task.format_scores(scores, "target")`, from `source`."""
    return parse_scores(open_table(source), task, "target", (*SCORE_HEADERS, "target"))
