"""Reading and writing `index.csv`: the fixed columns, then those of the user's table."""

import hashlib
from pathlib import Path

import pandas as pd

from tfmel.config.task import Task
from tfmel.records.columns import TABLE_PREFIX, list_table_columns
from tfmel.records.layout import INDEX_COLUMNS, INDEX_TEXT_COLUMNS
from tfmel.utils.files import read_csv, serialize_csv, write_csv
from tfmel.utils.spreadsheets import escape_formula, unescape_formula


def write_index(path: Path, index: pd.DataFrame, task: Task) -> str:
    """Write `index` to `path`, and return the SHA-256 that the file would have with its fixed columns alone."""
    stored = index.assign(target=task.decode_targets(index.target))
    headers = {name: escape_formula(name.removeprefix(TABLE_PREFIX)) for name in list_table_columns(index)}
    write_csv(path, stored[[*INDEX_COLUMNS, *headers]].rename(columns=headers))
    return hashlib.sha256(serialize_csv(stored[INDEX_COLUMNS])).hexdigest()


def read_index(path: Path, task: Task) -> pd.DataFrame:
    """Invert `write_index`."""
    headers = list(pd.read_csv(path, nrows=0).columns[len(INDEX_COLUMNS) :])
    index = read_csv(path, [*INDEX_TEXT_COLUMNS, *["target"] * task.is_multiclass, *headers])
    index = index.rename(columns={header: TABLE_PREFIX + unescape_formula(header) for header in headers})
    return index.assign(fold=index.fold.astype("Int64"), target=task.encode_targets(index.target))
