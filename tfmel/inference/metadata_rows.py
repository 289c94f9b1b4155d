"""Metadata given in memory, matched to a batch's images and parsed as the cells of a table file are."""

import math
import os
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any

from tfmel.config.categories import SITE
from tfmel.datasets import parsing
from tfmel.datasets.headers import list_headers
from tfmel.datasets.metadata_encoder import MetadataEncoder
from tfmel.datasets.table_files import read_sheets
from tfmel.imaging.names import strip_image_suffix
from tfmel.records.columns import TABLE_PREFIX, format_cell, normalize_header
from tfmel.utils.errors import UserError, format_count, format_list
from tfmel.utils.logs import logger

Cells = dict[str, list[str]]  # text by header
MAX_HEADER_ROW = 30
SIZE_COLUMNS = ("width", "height", "file_size")
# The role and the parser of each standard column.
PARSERS: dict[str, tuple[str, Callable[[str], Any]]] = {
    "sex": ("sex", parsing.parse_sex),
    "age_approx": ("age", parsing.parse_age),
    SITE: ("site", parsing.parse_site),
    **{name: (name, parsing.parse_number) for name in SIZE_COLUMNS},
}
FORMS_HINT = "metadata must be a dict of values or of columns, a list of dicts, a DataFrame or a table's path"


def is_column(value: Any) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str | bytes)


def read_cells(path: Path) -> Cells:
    """Return the columns of the table at `path`. Its header is the widest early row that has a column of names."""
    name_headers, candidates = set(list_headers("name", {})), []
    for rows in (iter(option.rows) for option in next(iter(read_sheets(path).values()), [])):
        top_rows = list(islice(rows, MAX_HEADER_ROW))
        for index, row in enumerate(top_rows):
            score = not name_headers.isdisjoint(map(normalize_header, row)), sum(map(bool, row))
            candidates.append((score, row, chain(top_rows[index + 1 :], rows)))
    _, header, body = max(candidates, key=lambda candidate: candidate[0], default=(None, [], ()))
    padded_rows = [[*row, *[""] * len(header)] for row in body if any(row)]
    return {text: [row[index] for row in padded_rows] for index, text in enumerate(header)}


def convert_to_cells(metadata: Any, image_count: int) -> Cells:
    """Return `metadata` as columns of text. A single value applies to every row."""
    if isinstance(metadata, str | os.PathLike):
        metadata = read_cells(Path(metadata))
    elif not hasattr(metadata, "items"):
        rows = list(metadata) if is_column(metadata) else [metadata]
        if not all(isinstance(row, Mapping) for row in rows):
            raise UserError(FORMS_HINT)
        metadata = {header: [row.get(header) for row in rows] for header in {key: None for row in rows for key in row}}
    columns = {str(header): list(values) if is_column(values) else values for header, values in metadata.items()}
    row_count, *other_counts = {len(values) for values in columns.values() if is_column(values)} or {image_count}
    if other_counts:
        raise UserError("The columns of metadata differ in length. Give each a value for every image")
    return {
        header: [format_cell(value).strip() for value in (values if is_column(values) else [values] * row_count)]
        for header, values in columns.items()
    }


def list_role_columns(cells: Cells, role: str) -> list[list[str]]:
    """Return the columns of `cells` with `role`, in order of precedence."""
    columns = {normalize_header(header): values for header, values in cells.items()}
    return [columns[header] for header in list_headers(role, {}) if header in columns]


def is_known(value: Any) -> bool:
    return format_cell(value) != ""


def match_rows(cells: Cells, paths: Sequence[str | None]) -> list[int | None]:
    """Return the row of each image: by name if `cells` has names and all images have `paths`, else by position."""
    names = next(iter(list_role_columns(cells, "name")), None)
    if names is None or None in paths:
        if (row_count := len(next(iter(cells.values())))) != len(paths):
            raise UserError(
                f"metadata has {format_count(row_count, 'row')} for {format_count(len(paths), 'image')}. "
                "Give one row for each image, or give paths and a column image_name"
            )
        return list(range(len(paths)))
    rows_by_name = {strip_image_suffix(name).lower(): row for row, name in reversed(list(enumerate(names)))}
    rows = []
    for path in paths:
        parts = strip_image_suffix(path or "").lower().split("/")
        suffixes = ("/".join(parts[start:]) for start in range(len(parts)))
        rows.append(next((rows_by_name[suffix] for suffix in suffixes if suffix in rows_by_name), None))
    if unmatched := [path for path, row in zip(paths, rows, strict=True) if row is None]:
        if len(unmatched) == len(paths):
            raise UserError(f"metadata has no row named after {format_list(unmatched)}. Check its column of names")
        logger.warning(f"metadata has no row named after {format_list(unmatched)}, so their values are missing")
    return rows


def parse_role(
    cells: Cells, role: str, parse: Callable[[str], Any], rows: Sequence[int | None], strict: bool
) -> list[Any]:
    """Return the parsed `rows` of the first readable column with `role`. Unreadable values raise if `strict`."""
    columns = list_role_columns(cells, role)
    column = next((column for column in columns if any(map(is_known, map(parse, column)))), next(iter(columns), None))
    texts = ["" if row is None or column is None else column[row] for row in rows]
    values = {text: parse(text) for text in texts}
    if unreadable := [text for text, value in values.items() if not (is_known(value) or parsing.is_missing(text))]:
        message = f"The {role} {format_list(map(repr, unreadable))} is not understood"
        if strict:
            raise UserError(f"{message}. Correct it, or leave it blank")
        logger.warning(f"{message}, and is left missing")
    return [values[text] for text in texts]


def build_metadata_table(
    metadata: Any, paths: Sequence[str | None], encoders: Sequence[MetadataEncoder], strict: bool = False
) -> dict[str, list[Any]]:
    """Return the columns that a `MetadataEncoder` takes, with a row for each image.

    Args:
        metadata: As in `LoadedPredictor.predict`, or None.
        paths: Each image's path with forward slashes, or None if it has none.
        encoders: Those of the model.
        strict: Whether an unreadable sex, age or site is an error instead of a missing value.
    """
    cells = {} if metadata is None else convert_to_cells(metadata, len(paths))
    rows = match_rows(cells, paths) if cells else [None] * len(paths)
    is_standard = any(list_role_columns(cells, role) for role, _ in PARSERS.values())
    if cells and not is_standard and not any(encoder.columns for encoder in encoders):
        raise UserError(f"metadata has none of the columns sex, age and site, but {format_list(map(repr, cells))}")
    table = {
        TABLE_PREFIX + header: ["" if row is None else values[row] for row in rows] for header, values in cells.items()
    }
    table |= {name: parse_role(cells, role, parse, rows, strict) for name, (role, parse) in PARSERS.items()}
    if special_sites := table.get(f"{TABLE_PREFIX}anatom_site_special"):  # the ISIC Archive's palms and soles
        table[SITE] = [parsing.parse_site(text) or site for text, site in zip(special_sites, table[SITE], strict=True)]
    patients = list(map(parsing.parse_identifier, next(iter(list_role_columns(cells, "patient")), [])))
    counts = Counter(filter(None, patients))
    image_counts = [counts.get(patients[row], math.nan) if patients and row is not None else math.nan for row in rows]
    return {**table, "patient_images": image_counts}


def check_metadata_table(table: Any, encoders: Sequence[MetadataEncoder]) -> None:
    """Raise `UserError` if `table` lacks a column that `encoders` read, and warn of values that count as missing."""
    if missing := dict.fromkeys(name for encoder in encoders for name in encoder.list_missing_columns(table)):
        raise UserError(
            f"This model takes the metadata {format_list(map(repr, missing), 20)}. Give a table with those columns, "
            "left blank where a value is unknown"
        )
    for encoder in dict.fromkeys(encoders):
        encoder.warn_about_unknown_categories(table)
    if any(encoder.uses_standard_columns for encoder in encoders):
        rows = zip(table["sex"], table["age_approx"], table[SITE], strict=True)
        if missing_count := sum(not any(map(is_known, row)) for row in rows):
            count = format_count(missing_count, "image")
            logger.warning(f"No sex, age or site is known for {count}. Add a table to the inputs")
