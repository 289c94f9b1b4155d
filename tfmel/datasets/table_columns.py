"""Keeping every column of the user's tables: unique headers, several tables, and clashes with the fixed columns."""

from collections.abc import Collection, Sequence
from itertools import count

import numpy as np
import pandas as pd

from tfmel.config.task import Task
from tfmel.datasets.discovery import normalize_name
from tfmel.datasets.parsing import is_missing, parse_boolean, parse_number, parse_sex
from tfmel.records.columns import ORIGINAL_PREFIX, TABLE_PREFIX, format_cell, list_table_columns, normalize_header
from tfmel.records.layout import INDEX_COLUMNS
from tfmel.utils.logs import logger

FIXED_COLUMNS_BY_KEY = {normalize_header(name): name for name in INDEX_COLUMNS}
MAX_HEADER_LENGTH = 200


def _make_unique(name: str, used_names: Collection[str]) -> str:
    """Return `name`, or the first of `name_2`, `name_3` and so on that is not in `used_names`."""
    if name not in used_names:
        return name
    return next(candidate for number in count(2) if (candidate := f"{name}_{number}") not in used_names)


def build_raw_cells(headers: Sequence[str], cells: pd.DataFrame) -> pd.DataFrame:
    """Return `cells` under unique, printable `headers`. Unnamed blank columns and exact repeats are dropped."""
    positions: dict[str, int] = {}
    for position, header in enumerate(headers):
        name = " ".join("".join(char if char.isprintable() else " " for char in header).split())[:MAX_HEADER_LENGTH]
        column = cells.iloc[:, position]
        is_repeat = name in positions and column.equals(cells.iloc[:, positions[name]])
        if not is_repeat and (name or (column != "").any()):
            positions[_make_unique(name or f"column{position + 1}", positions)] = position
    return cells.iloc[:, list(positions.values())].set_axis(list(positions), axis=1)


def merge_table_columns(parts: Sequence[pd.DataFrame], image_indices: pd.Series) -> pd.DataFrame:
    """Return the users' columns for each of `image_indices`, from `parts`: each table's rows, with `image_index`.

    Tables share a column of the same header, unless they give one image different values. The later table's column
    then gets a suffix.
    """
    images = pd.Index(image_indices)
    columns: dict[str, np.ndarray] = {}
    names_by_key: dict[str, list[str]] = {}
    for part in parts:
        part = part.drop_duplicates("image_index")
        positions = images.get_indexer(part.image_index)
        part, positions, used_names = part[positions >= 0], positions[positions >= 0], set()
        for header in list_table_columns(part) if len(part) else ():
            cells, names = part[header].to_numpy(object), names_by_key.setdefault(normalize_header(header), [])
            # Within one table, `A+` and `A-` are different columns.
            candidates = [name for name in names if name not in used_names and (name == header or name not in part)]
            for name in sorted(candidates, key=lambda name: name != header):
                known = columns[name][positions]
                if ((known == cells) | (known == "") | (cells == "")).all():
                    break
            else:
                names.append(name := _make_unique(header, columns))
                columns[name] = np.full(len(images), "", object)
                if candidates:
                    old, new = (text.removeprefix(TABLE_PREFIX) for text in (header, name))
                    logger.info(f"The tables disagree in the column {old!r}, so the later one's is kept as {new!r}")
            columns[name][positions[cells != ""]] = cells[cells != ""]
            used_names.add(name)
    return pd.DataFrame(columns, image_indices.index, dtype=object)


def _is_same_value(name: str, text: str, stored_text: str) -> bool:
    """Return whether `text` is only another spelling of `stored_text`, a cell of the fixed column `name`."""
    if text == stored_text or (is_missing(text) and not stored_text):
        return True
    if name == "image_name":
        return normalize_name(text) == normalize_name(stored_text)
    parse = {"sex": parse_sex, "target": parse_boolean}.get(name, parse_number)
    return bool(stored_text) and (format_cell(parse(text)) == stored_text or text.lower() == stored_text.lower())


def _has_same_values(written: pd.Series, fixed: pd.Series) -> bool:
    """Return whether the non-blank cells of `written` say no more than the column `fixed`."""
    pairs = pd.DataFrame({"written": written, "fixed": fixed})[written != ""].drop_duplicates()
    return all(
        _is_same_value(fixed.name, text, format_cell(value))
        for text, value in zip(pairs.written.tolist(), pairs.fixed.tolist(), strict=True)
    )


def select_index_columns(table: pd.DataFrame, task: Task) -> pd.DataFrame:
    """Return the fixed columns of `table`, then the user's.

    A user's column with the header of a fixed one is dropped if it adds nothing, and renamed otherwise.
    """
    fixed = table[INDEX_COLUMNS].astype({"fold": "Int64", "target": "Int64"})
    stored, names = fixed.assign(target=task.decode_targets(fixed.target)), {}
    for name in list_table_columns(table):
        header = name.removeprefix(TABLE_PREFIX)
        if (fixed_name := FIXED_COLUMNS_BY_KEY.get(normalize_header(header))) is None:
            names[name] = name
        elif not _has_same_values(table[name], stored[fixed_name]):
            names[name] = _make_unique(TABLE_PREFIX + ORIGINAL_PREFIX + header, {*table, *names.values()})
    return pd.concat([fixed, table[list(names)].rename(columns=names)], axis=1)
