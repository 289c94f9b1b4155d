"""Finding a column of a user's table by name. Exports include this module, so it imports only NumPy."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from tfmel.config.categories import SITE
from tfmel.utils.errors import UserError, format_list

# In memory, the columns of a user's table carry this prefix, so that none can collide with a column of tfmel's.
TABLE_PREFIX = "table:"
# In `index.csv`, this marks a column whose header is one of the fixed columns' and whose values differ from it.
ORIGINAL_PREFIX = "original_"
# By normalised header. The parsed values of these take precedence over the written ones, such as `85+` and `F`.
PARSED_COLUMNS = {"sex": "sex", "age": "age_approx", "ageapprox": "age_approx"}
FIXED_METADATA_NAMES = ("sex", "age", "site")

Columns = Mapping[str, Any]  # a DataFrame, or sequences of equal length by name


def normalize_header(header: str) -> str:
    """Return `header` without its case, spaces and punctuation."""
    return re.sub(r"[\W_]+", "", header.lower())


def format_cell(value: Any) -> str:
    """Return `value` as the text of a table cell. A missing value is blank, and 12.0 is 12."""
    if isinstance(value, str):
        return value
    if value is None or (text := str(value)) in ("nan", "<NA>", "NaT"):
        return ""
    return str(int(value)) if isinstance(value, float | np.floating) and value.is_integer() else text


def list_table_columns(names: Iterable[str]) -> list[str]:
    """Return those of the column `names` that hold a user's columns. Iterating a DataFrame gives its names."""
    return [name for name in names if name.startswith(TABLE_PREFIX)]


def match_columns(names: Iterable[str], header: str) -> list[str]:
    """Return the column `names` that `header` refers to. There are several if joined tables spell it differently."""
    names, key = list(names), normalize_header(header)
    if PARSED_COLUMNS.get(key) in names:
        return [PARSED_COLUMNS[key]]
    written = {name: name.removeprefix(TABLE_PREFIX) for name in list_table_columns(names)}
    for expected_key in (key, normalize_header(ORIGINAL_PREFIX + header)):
        if matches := [name for name, text in written.items() if normalize_header(text) == expected_key]:
            return matches
    keys = (key, normalize_header(SITE)) if key == "site" else (key,)
    return [name for name in names if name not in written and normalize_header(name) in keys]


def find_column(table: Columns, header: str) -> np.ndarray | None:
    """Return the column `header` of `table` as text, or None if there is none.

    A cell is None if its row comes from a table that lacks the column, and blank if it has no value.
    """
    names = match_columns(table, header)
    if not names:
        return None
    columns = np.array([list(table[name]) for name in names], object).reshape(len(names), -1)
    if not names[0].startswith(TABLE_PREFIX):
        return np.array(list(map(format_cell, columns[0])), object)
    is_present = np.array([isinstance(cell, str) for cell in columns.ravel()], bool).reshape(columns.shape)
    if (is_present.sum(axis=0) > 1).any():  # one table has both, as with `A+` and `A-`
        if TABLE_PREFIX + header not in names:
            choices = format_list(repr(name.removeprefix(TABLE_PREFIX)) for name in names)
            raise UserError(f"The column {header!r} could be any of {choices}. Give one of those exactly")
        is_present[[name != TABLE_PREFIX + header for name in names]] = False
    cells = columns[is_present.argmax(axis=0), np.arange(columns.shape[1])]
    cells[~is_present.any(axis=0)] = None
    return cells


def get_column(table: Columns, header: str) -> np.ndarray:
    """Return `find_column(table, header)`. Raises `UserError`, with the choices, if there is no such column."""
    if (column := find_column(table, header)) is None:
        raise build_unknown_column_error(table, header)
    return column


def build_unknown_column_error(names: Iterable[str], header: str) -> UserError:
    """Return the error for a `header` that is none of the column `names`."""
    headers = [*(name.removeprefix(TABLE_PREFIX) for name in list_table_columns(names)), *FIXED_METADATA_NAMES]
    return UserError(
        f"There is no column {header!r}. Choose from {format_list(dict.fromkeys(headers), 30)}, "
        "or pack again with a table that has it"
    )
