"""Reading a table as people save it: finding its header row and its column of image names."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, islice
from pathlib import Path

import numpy as np
import pandas as pd

from tfmel.datasets.headers import HEADERS, PATIENT_HEADER_PATTERN, list_headers, normalize_header
from tfmel.datasets.ontology import find_diagnosis
from tfmel.datasets.public_sets import apply_public_layout
from tfmel.datasets.table_columns import build_raw_cells
from tfmel.datasets.table_files import Parsing, TableSource, get_table_path, read_sheets
from tfmel.records.layout import INDEX_COLUMNS
from tfmel.utils.errors import UserError, format_list
from tfmel.utils.logs import logger
from tfmel.utils.spreadsheets import unescape_formula

MAX_HEADER_ROW = 30
SAMPLE_ROW_COUNT = 5000
NUMBER_PATTERN = re.compile(r"[\d.,]*")
NUMBER_HEADER_PATTERN = re.compile(r"(id|no|nr|num|number|code|^\d+)$|photo|foto|pic|img|image|file")
# What a spreadsheet's summary row has in place of a name.
SUMMARY_WORDS = ("total", "totals", "grand total", "subtotal", "sum", "average", "mean", "count", "gesamt", "summe")
SUMMARY_LABELS = [
    spell(word) + end
    for word in SUMMARY_WORDS
    for spell in (str, str.title, str.capitalize, str.upper)
    for end in ("", ":")
]

NumberedRow = tuple[int, tuple[str, ...]]
NamePredicate = Callable[[str], bool]


@dataclass(frozen=True)
class Table:
    """One sheet of a table file."""

    path: Path
    cells: pd.DataFrame  # text under normalised headers, indexed by line number
    overrides: Mapping[str, str]  # role to header, from the user's flags
    inferred: Mapping[str, str] = field(default_factory=dict)  # role to header, from the values or a public layout
    detail: str = ""  # follows the path in messages, such as the name of the sheet
    raw_cells: pd.DataFrame = field(default_factory=pd.DataFrame)  # every column, with its header and text as written

    @property
    def has_index_layout(self) -> bool:
        """Whether this is the `index.csv` of some records, or a copy of it."""
        return set(map(normalize_header, INDEX_COLUMNS[:6])) <= set(map(normalize_header, self.raw_cells))

    def get_written_header(self, header: str) -> str:
        """Return the normalised `header` as the file spells it."""
        return next((text for text in self.raw_cells if normalize_header(text) == header), header)

    def find_header(self, role: str) -> str | None:
        """Return the header of the column with `role`, or None."""
        return next(iter(self.find_headers(role)), None)

    def find_headers(self, role: str) -> list[str]:
        """Return the headers of all columns with `role`, in order of precedence."""
        overrides = {name: header for name, header in self.overrides.items() if self.is_overridden(name)}
        overrides = {**self.inferred, **overrides}
        headers = [header for header in list_headers(role, overrides) if header in self.cells]
        if role == "fold" and role in self.overrides:  # another table's folds must not override the named column
            return headers[:1] if self.is_overridden(role) else []
        if role == "patient":
            used_headers = {*headers, *map(normalize_header, overrides.values())}
            headers += filter(PATIENT_HEADER_PATTERN.fullmatch, sorted(set(self.cells.columns) - used_headers))
        return headers

    def is_overridden(self, role: str) -> bool:
        """Return whether a flag names a column of this table for `role`."""
        return role in self.overrides and normalize_header(self.overrides[role]) in self.cells

    def get_role_column(self, role: str) -> pd.Series:
        """Return the column with `role`, which is blank if there is none."""
        return self.get_column(self.find_header(role) or "")

    def get_column(self, header: str) -> pd.Series:
        """Return the column under `header`, which is blank if there is none."""
        if normalize_header(header) not in self.cells:
            return pd.Series("", self.cells.index, dtype=object)
        column = self.cells[normalize_header(header)]
        if isinstance(column, pd.DataFrame):
            if (column.nunique(axis=1) > 1).any():
                raise UserError(f"{self.path} has two different columns called {header!r}. Remove or rename one")
            return column.iloc[:, 0]
        return column

    def sample_columns(self) -> Iterator[tuple[str, pd.Series]]:
        """Yield each header with the non-blank cells of evenly spaced rows."""
        for header, column in self.cells.iloc[:: len(self.cells) // SAMPLE_ROW_COUNT + 1].items():
            yield header, column[column != ""]


def _mask_digits(text: str) -> str:
    return re.sub(r"\d+", "0", text.strip())


def _select_header(parsings: Sequence[Parsing], overrides: Mapping[str, str]) -> tuple[list[NumberedRow], str]:
    """Return the rows of the best parsing from its header on, and its separator."""
    name_headers = set(list_headers("name", overrides))
    known = {header for role in HEADERS for header in list_headers(role, overrides)}
    candidates, errors = [], []
    for parsing in parsings:
        rows = enumerate(map(tuple, parsing.rows), start=1)  # the garbage collector would rescan lists
        top: list[NumberedRow] = []
        try:
            top.extend(islice(rows, MAX_HEADER_ROW))
        except UserError as error:  # matters only if this parsing is the best
            errors.append((rows, error))
        headers = [[normalize_header(cell) for cell in row] for _, row in top]
        widths = [sum(map(bool, header)) for header in headers]
        for index, header in enumerate(headers):
            names = name_headers.intersection(header)
            if names and names == name_headers.intersection(chain(*headers[index + 1 : index + 2])):
                continue  # a header merged over two rows, of which the lower is the more specific
            # Without a name header, a cell such as "melanoma" is more likely to be data.
            known_count = sum(bool(names) or not find_diagnosis(cell) for cell in known.intersection(header))
            is_wide = 2 * widths[index] > max(widths)
            score = (bool(names), known_count, max(widths), is_wide)
            candidates.append((score, top[index:], rows, parsing.separator))
    if not candidates:
        return [], ""
    _, top, rows, separator = max(candidates, key=lambda candidate: candidate[0])
    for failed_rows, failure in errors:
        if failed_rows is rows:
            raise failure
    return [*top, *rows], separator


def _build_cells(path: Path, header: Sequence[str], rows: Sequence[NumberedRow]) -> pd.DataFrame:
    width = len(header)
    if overlong_lines := [line for line, row in rows if len(row) > width and "".join(row[width:]).strip()]:
        raise UserError(
            f"{path} has more cells than headers on line {format_list(overlong_lines)}. "
            "Quote the cells that hold a separator"
        )
    blank = ("",) * width
    filled = {
        line: row if len(row) == width else (row + blank)[:width]
        for line, row in rows
        if "".join(row).strip() and row != header  # concatenated files repeat their header
    }
    cells = np.array(list(map(str.strip, chain.from_iterable(filled.values()))), object)
    for index in np.flatnonzero(cells.astype("U1") == "'"):
        cells[index] = unescape_formula(cells[index])
    headers = list(map(normalize_header, header))
    return pd.DataFrame(cells.reshape(len(filled), width), np.fromiter(filled, int), headers, dtype=object)


def _infer_name_position(table: Table, is_image_name: NamePredicate) -> int | None:
    """Return the position of the column whose values name the most images, or None to go by the headers."""
    default = table.find_header("name")
    if table.is_overridden("name") or "name" in table.inferred:
        return None
    other_roles = {table.find_header(role) for role in HEADERS if role != "name"}
    scores, matches = {}, {}
    for position, (header, column) in sorted(enumerate(table.sample_columns()), key=lambda item: item[1][0] != default):
        matches[position] = {value for value in column.unique() if is_image_name(value)}
        number_count = sum(NUMBER_PATTERN.fullmatch(value) is not None for value in matches[position])
        # Row numbers and ages match numbered files by chance.
        is_plausible = header == default or (
            header not in other_roles and NUMBER_HEADER_PATTERN.search(header) and number_count > 0.8 * len(column)
        )
        score = len(matches[position]) - number_count * (0.5 if is_plausible else 1)
        if header == default and score > 0.5 * len(column):
            return None
        scores[position] = score * (1.5 if header == default else 1)
    best = [position for position, score in scores.items() if score == max(scores.values()) > 0]
    if len(best) > 1 and not table.cells.iloc[:, best[0]].equals(table.cells.iloc[:, best[1]]):
        texts = table.cells.iloc[0, best]
        if len({Path(text).stem for text in texts}) > 1 and any(other_roles):
            headers = format_list(table.cells.columns[best])
            raise UserError(f"{table.path}: the columns {headers} all name images. Choose one with --name-column")
    return best[0] if best else None


def _check_quotes(
    table: Table, rows: Sequence[NumberedRow], separator: str, is_image_name: NamePredicate | None
) -> None:
    """Raise `UserError` if a cell spans rows of the table, as it does between two stray quotes."""
    headers = list(map(normalize_header, rows[0][1]))
    position = headers.index(name) if (name := table.find_header("name")) in headers else 0
    for line, row in rows[1:]:
        if "\n" not in "".join(row) or len(row) <= position:
            continue
        for text in separator.join(row).split("\n")[1:]:
            cells = text.split(separator)
            if len(cells) > max(1, position) and (value := cells[position].strip()):
                is_name = _mask_digits(value) == _mask_digits(row[position])
                if is_name or (is_image_name and is_image_name(value)):
                    raise UserError(f"{table.path} has an unclosed quote on line {line}. Close or remove the quote")


def _drop_summary_rows(table: Table, is_image_name: NamePredicate | None) -> Table:
    """Return `table` without rows such as a spreadsheet's `Total`, unless that could be the name of an image."""
    if table.cells.empty:
        return table
    names = table.get_role_column("name")
    labels = names.where(names != "", table.cells.iloc[:, 0])
    is_summary = labels.isin(SUMMARY_LABELS)
    if is_image_name:
        is_summary &= ~labels.isin(list(filter(is_image_name, labels[is_summary])))
    elif is_summary.any() and not labels[~is_summary].head(SAMPLE_ROW_COUNT).str.contains(r"\d").all():
        is_summary &= is_summary[::-1].cummin()  # among names that are words, only the last rows are summaries
    if is_summary.any():
        logger.info(f"{table.path.name}: skipped the summary row on line {format_list(labels.index[is_summary])}")
    return replace(table, cells=table.cells[~is_summary]) if is_summary.any() else table


def _read_sheet(
    path: Path, parsings: Sequence[Parsing], overrides: Mapping[str, str], is_image_name: NamePredicate | None
) -> Table:
    rows, separator = _select_header(parsings, overrides)
    if not rows:
        return Table(path, pd.DataFrame(), overrides)
    header = rows[0][1]
    written_headers = [unescape_formula(text.strip()) for text in header]
    cells, inferred = apply_public_layout(path, raw_cells := _build_cells(path, header, rows[1:]))
    table = Table(path, cells, overrides, inferred)
    if is_image_name and (position := _infer_name_position(table, is_image_name)) is not None:
        headers = list(cells.columns)
        first_name, columns = header[position].strip(), cells.iloc[:SAMPLE_ROW_COUNT].to_numpy().T
        is_repeated = not table.find_header("name") and any(
            find_diagnosis(text) and text in column for text, column in zip(header, columns, strict=True)
        )
        if is_image_name(first_name) or is_repeated or _mask_digits(first_name) == _mask_digits(columns[position][0]):
            headers = [f"column{index + 1}" for index in range(len(header))]  # the first row is data
            written_headers, cells = headers, (raw_cells := _build_cells(path, headers, rows))
        headers[position] = headers[position] or f"column{position + 1}"
        table = Table(path, cells.set_axis(headers, axis=1), overrides, {**inferred, "name": headers[position]})
    if separator:
        _check_quotes(table, rows, separator, is_image_name)
    table = _drop_summary_rows(table, is_image_name)
    raw_cells = build_raw_cells(written_headers, raw_cells.loc[table.cells.index])
    return replace(table, cells=table.cells.loc[:, table.cells.columns != ""], raw_cells=raw_cells)


def read_tables(
    source: TableSource, overrides: Mapping[str, str], is_image_name: NamePredicate | None = None
) -> list[Table]:
    """Return a table for each sheet of a file, whether or not it has a column of image names.

    Args:
        source: The table file, or a DataFrame.
        overrides: Headers by role, from the user's flags.
        is_image_name: Tells whether a cell names an image. With it, the name column is found by its values.
    """
    path, sheets = get_table_path(source), read_sheets(source)
    return [
        replace(_read_sheet(path, parsings, overrides, is_image_name), detail=f" sheet {name!r}" * (len(sheets) > 1))
        for name, parsings in sheets.items()
    ]


def build_missing_name_error(path: Path) -> UserError:
    """Return the error for a table at `path` that has no column of image names."""
    return UserError(f"{path} has no header such as image_name. Name its column with --name-column")


def read_table(source: TableSource, overrides: Mapping[str, str]) -> Table:
    """Return the rows of all sheets of `source` that have a name header. `overrides` maps roles to headers."""
    path, tables = (
        get_table_path(source),
        [table for table in read_tables(source, overrides) if table.find_header("name")],
    )
    if not tables:
        raise build_missing_name_error(path)
    if len(tables) == 1:
        return tables[0]
    parts = []
    for table in tables:
        # Sheets may spell one role's header differently.
        renames = {table.find_header(role): tables[0].find_header(role) for role in HEADERS}
        part = pd.DataFrame({renames.get(header) or header: table.get_column(header) for header in table.cells})
        parts.append(part.set_axis([f"{line} of{table.detail}" for line in part.index]))
    cells, raw_cells = pd.concat(parts).fillna(""), pd.concat([table.raw_cells for table in tables]).fillna("")
    return Table(path, cells, overrides, raw_cells=raw_cells.set_axis(cells.index))
