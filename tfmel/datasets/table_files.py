"""Splitting a table file into rows of text."""

import csv
import io
import json
import os
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple
from zipfile import BadZipFile

from tfmel.records.columns import format_cell
from tfmel.utils.errors import UserError, import_optional

if TYPE_CHECKING:
    import pandas as pd

type TableSource = Path | pd.DataFrame
type TableLike = str | os.PathLike[str] | pd.DataFrame

TABLE_SUFFIXES = (".csv", ".tsv", ".tab", ".xlsx", ".jsonl")
UNSUPPORTED_TABLE_SUFFIXES = (".xls", ".ods", ".numbers", ".parquet")
SEPARATORS = ",;\t|"
END_MARKER = "\0"
DATAFRAME_PATH = Path("DataFrame")  # names a DataFrame in messages


class Parsing(NamedTuple):
    """One way to split a sheet into rows. `separator` is empty unless the file is delimited text."""

    rows: Iterable[Sequence[str]]
    separator: str = ""


def to_tables(tables: TableLike | Sequence[TableLike]) -> list[TableSource]:
    """Convert one table or several to a list of paths and DataFrames."""
    from tfmel.utils.files import to_paths  # imports pandas, which an export lacks

    items: Any = [tables] if isinstance(tables, str | os.PathLike) or hasattr(tables, "columns") else tables
    return [item if hasattr(item, "columns") else to_paths(item)[0] for item in items]


def list_table_paths(tables: Iterable[TableSource]) -> list[Path]:
    """Return those of `tables` that are files."""
    return [table for table in tables if isinstance(table, Path)]


def get_table_path(table: TableSource) -> Path:
    """Return the path that names `table` in messages."""
    return table if isinstance(table, Path) else DATAFRAME_PATH


def _format_cell(value: Any) -> str:
    # As when a text file is read. Before Python 3.13, the csv module leaves a lone carriage return unquoted.
    return format_cell(value).replace("\r\n", "\n").replace("\r", "\n")


def _read_dataframe(frame: "pd.DataFrame") -> list[Sequence[str]]:
    """Return the header and rows of `frame`. An index that is named, or holds text, counts as a column."""
    if any(frame.index.names) or frame.index.dtype.kind == "O":
        frame = frame.reset_index(allow_duplicates=True)
    columns = (map(_format_cell, column.tolist()) for _, column in frame.items())
    return [list(map(_format_cell, frame.columns)), *zip(*columns, strict=True)]


def _read_workbook(path: Path) -> dict[str, list[Parsing]]:
    openpyxl = import_optional("openpyxl", "Reading .xlsx tables")
    try:
        workbook = openpyxl.load_workbook(path, data_only=True)
    except (BadZipFile, KeyError, ValueError, SyntaxError, OSError) as error:
        raise UserError(f"{path} is not a readable .xlsx file. Save it again, or as CSV") from error
    sheets = {}
    for sheet in workbook.worksheets:
        rows = [list(map(_format_cell, row)) for row in sheet.values]
        for area in sheet.merged_cells.ranges:  # only the first cell of a merged range holds the value
            for row in rows[area.min_row : area.max_row]:
                row[area.min_col - 1] = rows[area.min_row - 1][area.min_col - 1]
        if rows:
            sheets[sheet.title] = [Parsing(rows)]
    return sheets


def _parse_json_lines(path: Path, text: str) -> list[list[str]]:
    objects = []
    for line_number, line in enumerate(text.split("\n"), start=1):
        try:
            objects.append({**json.loads(line.strip() or "{}")})
        except (ValueError, TypeError, RecursionError) as error:
            raise UserError(f"{path} line {line_number} is not a JSON object. Fix that line") from error
    header = list(dict.fromkeys(chain.from_iterable(objects)))
    return [header, *([_format_cell(item.get(key)) for key in header] for item in objects)]


def _parse_delimited(path: Path, text: str, separator: str) -> Iterator[list[str]]:
    reader = csv.reader(chain(io.StringIO(text), [END_MARKER]), delimiter=separator, skipinitialspace=True)
    line_number = 1
    try:
        for row in reader:
            if row == [END_MARKER]:
                return
            yield row
            start, line_number = line_number, reader.line_num + 1
    except csv.Error:  # a cell exceeds the csv module's size limit
        start = line_number
    raise UserError(f"{path} has an unclosed quote on line {start}. Close or remove the quote")


def read_sheets(path: TableSource) -> dict[str, list[Parsing]]:
    """Return the candidate parsings of each sheet of `path`. A text file has one sheet, with an empty name."""
    if not isinstance(path, Path):
        return {"": [Parsing(_read_dataframe(path))]}
    suffix = path.suffix.lower()
    if suffix in UNSUPPORTED_TABLE_SUFFIXES:
        raise UserError(f"{path} is in a format that tfmel does not read. Save it as .xlsx or CSV, and remove it")
    if suffix == ".xlsx":
        return _read_workbook(path)
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text. Save it as 'CSV UTF-8' or as .xlsx") from error
    if suffix == ".jsonl":
        return {"": [Parsing(_parse_json_lines(path, text))]}
    return {"": [Parsing(_parse_delimited(path, text, separator), separator) for separator in SEPARATORS]}
