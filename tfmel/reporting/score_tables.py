"""Reading anyone's table of labels and scores."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pandas as pd

from tfmel.artifacts.results import add_unit_indices
from tfmel.config.task import MALIGNANCY_TASK, MELANOMA_TASK, Task
from tfmel.datasets.class_names import sort_naturally, unify_spellings
from tfmel.datasets.discovery import strip_image_suffix
from tfmel.datasets.headers import SCORE_HEADERS, list_headers
from tfmel.datasets.labelling import NO_LABELS
from tfmel.datasets.ontology import find_diagnosis
from tfmel.datasets.parsing import is_missing, normalize_category, parse_boolean, parse_signed_number
from tfmel.datasets.prediction_tables import UNNAMED_TASK
from tfmel.datasets.rows import map_unique, read_rows
from tfmel.datasets.table_files import TableSource, get_table_path
from tfmel.datasets.tables import Table, read_tables
from tfmel.records.columns import match_columns, normalize_header
from tfmel.reporting.cohort import build_flow, summarize_rows
from tfmel.reporting.scored_set import ScoredSet
from tfmel.reporting.subgroups import label_column, label_values
from tfmel.utils.errors import UserError, format_count, format_list
from tfmel.utils.logs import logger

# Before those of `pack`, which would take the scores of a class `mel` for labels.
LABEL_HEADERS = ("target", "label", "ytrue", "truelabel", "truth", "groundtruth", "gt", "actual", "outcome", "y")
LABEL_ROLES = ("target", "malignancy", "diagnosis")
MORE_SCORE_HEADERS = ("yscore", "ypred", "yprob", "proba", "predprob", "predictedprobability", "modelscore", "risk")
CLASS_PREFIXES = ("pred_", "prob_", "proba_", "probability_", "score_", "p_")
TASKS_BY_HEADER = dict.fromkeys(("melanoma", "ismelanoma", "mel"), MELANOMA_TASK)
TASKS_BY_HEADER |= dict.fromkeys(list_headers("malignancy", {}), MALIGNANCY_TASK)


@dataclass(frozen=True)
class TableOptions:
    """The flags that say how to read a table of scores."""

    overrides: Mapping[str, str] = field(default_factory=dict)  # headers by role
    score_column: str | None = None
    positive: tuple[str, ...] = ()

    @property
    def is_default(self) -> bool:
        return not (self.overrides or self.score_column or self.positive)


def parse_score(text: str) -> float:
    """Return the number in `text`, which may have a decimal comma or a percent sign, or NaN."""
    try:
        return float(text)
    except ValueError:
        return parse_signed_number(text.removesuffix("%").rstrip()) / (100 if text.endswith("%") else 1)


def parse_scores(table: Table, cells: pd.Series) -> np.ndarray:
    """Return the scores in the `cells` of `table`, which are NaN where blank. Other text raises `UserError`."""
    scores = np.fromiter(map(parse_score, cells.tolist()), float, len(cells))
    unparsed = cells[~np.isfinite(scores)]
    if len(unreadable := unparsed[~map_unique(unparsed, is_missing, bool)]):
        raise UserError(
            f"{table.path} has no readable score, such as {unreadable.iloc[0]!r}, on line "
            f"{format_list(unreadable.index)}. Fix those lines, or name another column with --score-column"
        )
    return scores


def build_column_error(table: Table, problem: str, flag: str) -> UserError:
    """Return the error for a `table` with the `problem` that `flag` solves by naming a column."""
    return UserError(f"{table.path} has {problem}. Give {flag} one of {format_list(table.raw_cells.columns, 30)}")


def find_label_header(table: Table) -> str | None:
    """Return the header of the labels of `table`, or None."""
    if table.is_overridden("target"):
        return table.find_header("target")
    candidates = (*LABEL_HEADERS, "class", *map(table.find_header, LABEL_ROLES))
    return next((header for header in candidates if header in table.cells), None)


def select_sheet(source: TableSource, options: TableOptions) -> tuple[Table, str]:
    """Return the one sheet of `source` that has labels, and their header."""
    if isinstance(source, Path) and not source.is_file():
        raise UserError(f"No run or table at {source}. Check the path")
    if not (tables := [table for table in read_tables(source, options.overrides) if len(table.cells)]):
        raise UserError(f"{get_table_path(source)} has no rows. Give a table with a header, labels and scores")
    sheets = [(table, header) for table in tables if (header := find_label_header(table))]
    if len(sheets) > 1:
        raise UserError(f"{tables[0].path} has labels on several sheets. Save the one to report on as a file")
    table = sheets[0][0] if sheets else tables[0]
    for role, header in {**options.overrides, "score": options.score_column}.items():
        if header and normalize_header(header) not in table.cells:
            raise build_column_error(table, f"no column {header!r}", f"--{role}-column")
    if not sheets:
        raise build_column_error(table, "no column of labels, such as target", "--target-column")
    return sheets[0]


def find_class_headers(table: Table, labels: Sequence[str]) -> dict[str, str]:
    """Return the written header of each class's scores, if all of `labels` have one, such as `pred_CLASS`."""
    keys = set(map(normalize_category, labels))
    for prefix in (*CLASS_PREFIXES, ""):
        headers = {header[len(prefix) :]: header for header in table.raw_cells if header.lower().startswith(prefix)}
        headers = {name: header for name, header in headers.items() if prefix or normalize_category(name) in keys}
        if len(headers) > 1 and keys <= set(map(normalize_category, headers)):
            return headers
    return {}


def read_single_scores(table: Table, score_column: str | None) -> tuple[np.ndarray, str]:
    """Return the scores under `score_column`, or else under the one likely header, and that header."""
    headers = [score_column] if score_column else [h for h in (*SCORE_HEADERS, *MORE_SCORE_HEADERS) if h in table.cells]
    if len(headers) > 1:  # a column of predicted classes often accompanies the scores
        headers = [h for h in headers if any(parse_score(text) % 1 > 0 for text in table.get_column(h))] or headers
    if len(headers) != 1:
        problem = f"several columns of scores ({format_list(headers)})" if headers else "no column of scores"
        raise build_column_error(table, problem, "--score-column")
    return parse_scores(table, table.get_column(headers[0])), table.get_written_header(headers[0])


def infer_positive_labels(labels: Sequence[str], header: str) -> tuple[Task, list[str]] | None:
    """Return the task that the distinct `labels` under `header` imply, and the positive ones, or None if unclear."""
    keys = dict(zip(labels, map(normalize_category, labels), strict=True))
    if set(keys.values()) == {"-1", "1"} or not any(math.isnan(parse_boolean(label)) for label in labels):
        return TASKS_BY_HEADER.get(header, UNNAMED_TASK), [label for label in labels if parse_boolean(label) == 1]
    if set(keys.values()) == {"benign", "malignant"}:
        return MALIGNANCY_TASK, [label for label in labels if keys[label] == "malignant"]
    is_melanoma = {label: (diagnosis := find_diagnosis(label)) and diagnosis.is_melanoma for label in labels}
    if set(is_melanoma.values()) == {True, False} and len(labels) == 2:
        return MELANOMA_TASK, [label for label in labels if is_melanoma[label]]
    return None


def select_positive_labels(table: Table, labels: Sequence[str], positive: Sequence[str]) -> tuple[Task, list[str]]:
    """Return the task whose positive class is the values `positive`, and those of `labels` that spell them."""
    labels_by_key = {normalize_category(label): label for label in labels}
    if unknown := [value for value in positive if normalize_category(value) not in labels_by_key]:
        raise UserError(f"{table.path} has no label {unknown[0]!r}. Give --positive one of {format_list(labels, 30)}")
    selected = [labels_by_key[normalize_category(value)] for value in positive]
    others, name = [label for label in labels if label not in selected], " or ".join(selected)
    if not any(math.isnan(parse_signed_number(label)) for label in labels):
        return UNNAMED_TASK, selected
    return Task("binary", (others[0] if len(others) == 1 else f"not {name}", name)), selected


def read_labels_and_scores(table: Table, header: str, options: TableOptions) -> tuple[Task, np.ndarray, np.ndarray]:
    """Return the task of `table`, the class index of each label under `header` (-1 if blank), and the scores."""
    cells = table.get_column(header)
    is_signed = set(map(normalize_category, cells.unique())) - {""} == {"-1", "1"}
    spellings = unify_spellings(cells[(cells != "") if is_signed else ~map_unique(cells, is_missing, bool)].tolist())
    labels, written_header = sort_naturally(set(spellings.values())), table.get_written_header(header)
    if options.positive:
        two_classes: tuple[Task, list[str]] | None = select_positive_labels(table, labels, options.positive)
    else:
        two_classes = infer_positive_labels(labels, header)
    if class_headers := {} if options.score_column else find_class_headers(table, labels):
        classes = [normalize_category(name) for name in class_headers]
        scores = np.stack([parse_scores(table, table.raw_cells[name]) for name in class_headers.values()], axis=1)
        score_header = format_list(class_headers.values(), 3)
        if two_classes and (options.positive or len(classes) == 2):
            scores = scores[:, [classes.index(normalize_category(label)) for label in two_classes[1]]].sum(axis=1)
    else:
        scores, score_header = read_single_scores(table, options.score_column)
    if scores.ndim == 2:
        task = Task("multiclass", tuple(class_headers))
        indices = {label: classes.index(normalize_category(label)) for label in labels}
    elif two_classes:
        task, indices = two_classes[0], {label: int(label in two_classes[1]) for label in labels}
    else:
        counts = cells.map(spellings).value_counts()
        raise UserError(
            f"The column {written_header!r} of {table.path} has the labels {format_list(map(repr, counts.index), 10)}, "
            f"the last on line {format_list(cells.index[cells.map(spellings) == counts.index[-1]], 3)}. "
            "Fix any that are wrong, or name the positive ones with --positive"
        )
    logger.info(f"Reading labels from {written_header} and scores from {score_header}")
    return task, map_unique(cells, lambda text: indices.get(spellings.get(text, ""), -1), int).to_numpy(), scores


def assign_groups(rows: pd.DataFrame) -> pd.Series:
    """Return the cluster of each of `rows`: its patient, or else its lesion, its name or its line."""
    groups = "line " + rows.index.to_series().astype(str).astype(object)
    for column in ("image_name", "lesion_id", "patient_id"):
        groups = groups.where(rows[column] == "", column + rows[column])
    return groups


def check_unique_names(table: Table, names: pd.Series, subgroups: Mapping[str, pd.Categorical]) -> None:
    """Raise `UserError` if one of the `names` of `table` occurs twice in the same `subgroups`."""
    keys = pd.DataFrame(dict(enumerate([names.to_numpy(), *subgroups.values()])))
    if len(repeats := names[keys.duplicated().to_numpy() & (names != "")]):
        header = table.get_written_header(table.find_header("name") or "")
        raise UserError(
            f"{table.path} repeats the image {repeats.iloc[0]!r}, and has such repeats on line "
            f"{format_list(repeats.index)}. Remove them, or if {header!r} names patients, give it to --patient-column"
        )


def read_table_set(source: TableSource, options: TableOptions, by: Sequence[str] = ()) -> ScoredSet:
    """Return the labels and scores in `source`, read as `options` say, with subgroups by the columns `by`."""
    table, label_header = select_sheet(source, options)
    task, targets, scores = read_labels_and_scores(table, label_header, options)
    is_unlabelled, is_unscored = targets < 0, np.isnan(scores).reshape(len(scores), -1).any(axis=1)
    excluded_counts = {"no label": int(is_unlabelled.sum()), "no score": int((is_unscored & ~is_unlabelled).sum())}
    for reason, count in excluded_counts.items():
        if count:
            logger.warning(f"Left out {format_count(count, 'row')} of {table.path} with {reason}")
    is_kept = ~is_unlabelled & ~is_unscored
    if len(np.unique(targets[is_kept])) < 2:
        raise UserError(f"{table.path} has scores for {task.describe_counts(targets[is_kept])}. It needs two classes")
    rows = read_rows(table, NO_LABELS).assign(target=targets)[is_kept]
    for header in by:
        if not match_columns(rows, header):
            raise build_column_error(table, f"no column {header!r}", "--by")
    subgroups = {header: label_column(rows, header) for header in by}
    splits = label_values(table.get_role_column("split")[is_kept])
    for title, labels in {"Split": splits, "Fold": label_values(rows.fold, is_categorical=True)}.items():
        if len(labels.categories) > 1 and title.lower() not in map(normalize_header, by):
            subgroups[title] = labels
    rows["image_name"] = map_unique(rows.image_name, strip_image_suffix)
    check_unique_names(table, rows.image_name, {name: subgroups[name] for name in subgroups if name != "Fold"})
    rows = rows.assign(**{name: map_unique(rows[name], str.casefold) for name in ("patient_id", "lesion_id")})
    rows = rows.assign(group=assign_groups(rows), fold=pd.factorize(rows.fold, sort=True)[0], main=True)
    rows = add_unit_indices(rows).reset_index(drop=True)
    cohort = [
        entry
        for split in splits.categories
        for entry in summarize_rows(rows[splits == split], task, split if len(splits.categories) > 1 else "Analysed")
    ]
    return ScoredSet(table.path, task, rows, scores[is_kept], build_flow(excluded_counts, len(rows)), cohort, subgroups)
