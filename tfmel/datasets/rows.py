"""Converting a table to rows in tfmel's own columns. Missing text is the empty string, and a missing number is NaN."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import pandas as pd

from tfmel.config.categories import SITE
from tfmel.datasets import parsing
from tfmel.datasets.class_labels import find_class_cells, read_class_labels
from tfmel.datasets.labelling import MELANOMA_LABELLING, Labelling
from tfmel.datasets.labels import NO_LABEL, is_labelled, map_label_rows, read_labels, resolve_melanoma_labels
from tfmel.datasets.malignancy_labels import resolve_malignancy_labels
from tfmel.datasets.table_columns import FIXED_COLUMNS_BY_KEY
from tfmel.datasets.tables import Table
from tfmel.records.columns import TABLE_PREFIX, normalize_header
from tfmel.records.layout import LOCKED
from tfmel.utils.errors import format_count, format_list
from tfmel.utils.files import compute_digest
from tfmel.utils.logs import logger

TEXT_COLUMNS = ["diagnosis", "fold", "tfrecord", "patient_id", "lesion_id", "sex", SITE]
NUMBER_COLUMNS = ["target", "age_approx", "width", "height", "file_size"]
MAX_MERGED_ROW_COUNT = 50
MIN_UNIQUE_ID_FRACTION = 0.75
DITTO_MARKS = ('"', "''", "〃", "ditto", "Ditto")
# Normalised headers that identify a patient only if their values repeat.
GENERIC_ID_HEADERS = ("id", "studyid", "studyno", "studynumber", "recordid", "userid", "groupid")
MIN_GENERIC_ID_COUNT = 20


def map_unique(column: pd.Series, parse: Callable[[str], object], dtype: type = object) -> pd.Series:
    """Return `parse` of each cell of `column` as `dtype`, calling it once for each distinct value."""
    codes, texts = pd.factorize(column.to_numpy(object))
    return pd.Series(np.array(list(map(parse, texts)), dtype)[codes], column.index, dtype, column.name)


def _read_metadata(table: Table, role: str, parse: Callable[[str], object], dtype: type = object) -> pd.Series:
    """Return the first column of `role` with a readable value, and warn of the values that are not readable."""
    headers = table.find_headers(role)[: 1 if table.is_overridden(role) else None] or [""]
    for header in [*headers, headers[0]]:
        cells = table.get_column(header)
        values = map_unique(cells, parse, dtype)
        if (is_readable := values.notna() & (values != "")).any():
            break
    unreadable = cells[~is_readable & ~map_unique(cells, parsing.is_missing, bool)]
    if len(unreadable):
        logger.warning(
            f"{table.path.name}{table.detail}: {format_count(len(unreadable), 'value')} of the {role} column "
            f"{header!r} not understood and left missing: {format_list(map(repr, unreadable.unique()))}"
        )
    return values


def _select_ids(cells: pd.Series) -> pd.Series:
    """Return the `cells` that are not placeholders for a missing value."""
    return cells[~map_unique(cells, parsing.is_missing, bool)]


def _hash_names(names: pd.Series) -> pd.Series:
    """Return a hash of each of the patients' `names`, so that records hold none."""
    return map_unique(
        names, lambda name: "" if parsing.is_missing(name) else compute_digest(sorted(parsing.split_words(name)))
    )


def _find_patient_cells(table: Table) -> pd.Series:
    """Return the column that tells the patients of `table` apart, which is blank if there is none."""
    if table.is_overridden("patient"):
        return table.get_role_column("patient")
    headers = table.find_headers("patient")
    columns = [table.get_column(header) for header in headers if not header.startswith("case")]
    if table.get_column("patient_name").nunique() > 1:
        columns.append(_hash_names(table.get_column("patient_name")))
    columns += [table.get_column(header) for header in headers if header.startswith("case")]  # a case may be a visit
    for column in columns:
        if len(_select_ids(column)):
            return _fill_merged_cells(table, column)
    for header in GENERIC_ID_HEADERS:
        ids = table.get_column(header)
        # A study_id with a few values names studies, not their participants.
        min_count = 0 if header == "id" else min(MIN_GENERIC_ID_COUNT, len(ids) / 2)
        if table.find_header("name") != header and ids.nunique() >= min_count and not _select_ids(ids).is_unique:
            return ids
    return table.get_column("")


def _fill_merged_cells(table: Table, cells: pd.Series) -> pd.Series:
    """Return the patient ids `cells`, restoring those that were lost when merged cells were saved as text."""
    is_blank = (cells == "") | cells.isin(DITTO_MARKS)
    if not is_blank.any() or is_blank.iloc[0]:
        return cells
    # Merged cells leave each id once, at the top of its patient's rows, and again only for a later visit.
    written, run_indices = cells[~is_blank], (~is_blank).cumsum() - 1
    ids = _select_ids(written)
    is_merged = len(ids) > 1 and ids.nunique() >= MIN_UNIQUE_ID_FRACTION * len(ids)
    if not is_merged or run_indices.value_counts().max() > MAX_MERGED_ROW_COUNT:
        return cells
    logger.warning(f"{table.path.name}{table.detail}: took each blank patient id to be that of the row above")
    return pd.Series(written.to_numpy()[run_indices], cells.index, dtype=object)


def has_labels(table: Table, labelling: Labelling) -> bool:
    """Return whether `table` gives labels for the task of `labelling`."""
    if not labelling.reads_labels:
        return False
    return find_class_cells(table, labelling) is not None if labelling.reads_class_names else is_labelled(table)


def _read_task_labels(table: Table, labelling: Labelling) -> pd.DataFrame:
    if labelling.reads_class_names:
        return read_class_labels(table, labelling)
    if not has_labels(table, labelling):
        return map_label_rows([table.get_column("")], lambda _: [NO_LABEL])
    if labelling.task_name == "malignancy":
        return read_labels(table, resolve_malignancy_labels)
    if table.has_index_layout and "target" in table.cells:  # an edited label outranks the columns that it came from
        headers = {*FIXED_COLUMNS_BY_KEY, *map(normalize_header, table.overrides.values())}
        table = replace(table, cells=table.cells.loc[:, table.cells.columns.isin(headers)])
    return read_labels(table, resolve_melanoma_labels)


def _read_table_columns(table: Table) -> pd.DataFrame:
    """Return every column of `table` as written, under `TABLE_PREFIX`. Those that `pack` wrote are not the user's."""
    columns = {
        TABLE_PREFIX + header: _hash_names(cells) if normalize_header(header) == "patientname" else cells
        for header, cells in table.raw_cells.items()
        if not (table.has_index_layout and normalize_header(header) in FIXED_COLUMNS_BY_KEY)
    }
    return pd.DataFrame(columns, table.cells.index, dtype=object)


def read_rows(table: Table, labelling: Labelling = MELANOMA_LABELLING) -> pd.DataFrame:
    """Return each row of `table` with its name, its label for `labelling`, its metadata, split and own columns."""
    rows = _read_task_labels(table, labelling).assign(image_name=table.get_role_column("name"))
    splits = map_unique(table.get_role_column("split"), str.lower)
    rows["test"], rows["locked"] = splits.isin(["test", "testing"]), splits == LOCKED
    rows["patient_id"] = map_unique(_find_patient_cells(table), parsing.parse_identifier)
    rows["lesion_id"] = map_unique(table.get_role_column("lesion"), parsing.parse_identifier)
    rows["sex"] = _read_metadata(table, "sex", parsing.parse_sex)
    rows["age_approx"] = _read_metadata(table, "age", parsing.parse_age, float)
    special_site = map_unique(table.get_column("anatom_site_special"), parsing.parse_site)
    rows[SITE] = special_site.where(special_site != "", _read_metadata(table, "site", parsing.parse_site))
    for role in ("width", "height", "file_size"):
        rows[role] = _read_metadata(table, role, parsing.parse_number, float)
    for role in ("fold", "tfrecord"):
        # Here -1 is not a missing value: it marks a duplicate to leave out.
        rows[role] = map_unique(
            table.get_role_column(role), lambda text: "-1" if text[:2] == "-1" else parsing.parse_identifier(text)
        )
    return pd.concat([rows, _read_table_columns(table)], axis=1)
