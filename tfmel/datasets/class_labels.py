"""The labels of the tasks `binary` and `multiclass`: the text of one column, or the header of a one-hot column."""

import math
from collections.abc import Iterable

import numpy as np
import pandas as pd

from tfmel.datasets.class_directories import UNLABELLED_DIRECTORY_PREFIX
from tfmel.datasets.headers import HIERARCHY_HEADERS, normalize_header
from tfmel.datasets.labelling import Labelling
from tfmel.datasets.labels import (
    NO_LABEL,
    Label,
    LabelStatus,
    find_diagnosis_headers,
    find_one_hot_columns,
    map_label_rows,
    parse_indicator,
)
from tfmel.datasets.ontology import combine_diagnoses, find_diagnosis
from tfmel.datasets.parsing import is_blank, is_missing, parse_boolean
from tfmel.datasets.public_sets import find_implicit_class
from tfmel.datasets.tables import Table

CLASS_HIERARCHY_DEPTH = 3  # of ISIC's five levels, the third names the disease, and the others its subtypes


def _has_values(cells: pd.Series) -> bool:
    return not all(map(is_blank, cells.unique()))


def _read_one_hot_names(table: Table) -> pd.Series | None:
    """Return the header of the one-hot column that each row selects. A row that selects several is blank."""
    if not (headers := list(find_one_hot_columns(table))):
        return None
    is_selected = np.stack([table.get_column(header).map(parse_indicator) == 1 for header in headers], axis=1)
    names = np.array([table.get_written_header(header) for header in headers], object)[is_selected.argmax(axis=1)]
    default = np.where(is_selected.any(axis=1), "", find_implicit_class(headers))
    return pd.Series(np.where(is_selected.sum(axis=1) == 1, names, default), table.cells.index, dtype=object)


def _read_diagnosis_names(table: Table) -> pd.Series | None:
    """Return the diagnosis of each row as written, or None if `table` has none."""
    headers = find_diagnosis_headers(table)
    levels = [header for header in headers if header in HIERARCHY_HEADERS and not table.is_overridden("diagnosis")]
    for header in headers:
        is_path = bool(levels) and header.endswith("full")
        if header not in levels and not is_path and _has_values(cells := table.get_column(header)):
            return cells
    names = table.get_column("")
    for header in levels:
        if int(header[-1]) <= CLASS_HIERARCHY_DEPTH:
            names = table.get_column(header).where(lambda cells: cells != "", names)
    return names if _has_values(names) else _read_one_hot_names(table)


def find_class_cells(table: Table, labelling: Labelling) -> pd.Series | None:
    """Return the cell that gives the class of each row of `table`, or None if the table gives no classes."""
    if table.is_overridden("target"):
        return table.get_role_column("target")
    if labelling.target_column and normalize_header(labelling.target_column) in table.cells:
        return table.get_column(labelling.target_column)
    if labelling.requires_target_column:
        return None
    targets = table.get_role_column("target")
    is_boolean = all(is_blank(text) or parse_boolean(text) >= 0 for text in targets.unique())
    if labelling.has_coded_positives:
        return targets if _has_values(targets) else None
    if (table.has_index_layout or "target" in table.inferred) and not is_boolean:
        return targets
    if (names := _read_diagnosis_names(table)) is not None:
        return names
    return None if is_boolean else targets


def _find_category(texts: Iterable[str]) -> str:
    diagnosis = combine_diagnoses(filter(None, map(find_diagnosis, texts)))
    return diagnosis.category if diagnosis else ""


def _resolve_class_label(class_text: str, *diagnosis_texts: str) -> Label:
    if is_blank(class_text):
        return Label(math.nan, "", LabelStatus.MISSING, f"no class ({class_text or 'empty'})")
    if class_text.startswith(UNLABELLED_DIRECTORY_PREFIX):
        return Label(math.nan, "", LabelStatus.INVALID, f"no class ({class_text})")
    category = _find_category([text for text in diagnosis_texts if not is_missing(text)] or [class_text])
    return Label(" ".join(class_text.split()), category, LabelStatus.FINAL)


def read_class_labels(table: Table, labelling: Labelling) -> pd.DataFrame:
    """Return the `Label` fields of each row of `table`. `target` is the text of its class, until merged.

    A table that gives no classes may still give the diagnoses.
    """
    columns = list(map(table.get_column, find_diagnosis_headers(table)))
    if (one_hot_names := _read_one_hot_names(table)) is not None:
        columns.append(one_hot_names)
    if (class_cells := find_class_cells(table, labelling)) is None:
        return map_label_rows(
            columns or [table.get_column("")],
            lambda rows: [NO_LABEL._replace(diagnosis=_find_category(row)) for row in rows],
            object,
        )
    return map_label_rows([class_cells, *columns], lambda rows: [_resolve_class_label(*row) for row in rows], object)
