"""Atomic writes, checksums, directory locks, and CSVs that are safe to open in a spreadsheet."""

import hashlib
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from filelock import FileLock, Timeout

from tfmel.utils.errors import UserError
from tfmel.utils.spreadsheets import FORMULA_INITIALS, escape_formula, escape_name, unescape_formula

PathLike = str | os.PathLike[str]

# One slash is enough, since `Path("gs://bucket")` is "gs:/bucket".
URL_PATTERN = re.compile(r"(?P<scheme>[A-Za-z][A-Za-z0-9+.-]+)://?")


def to_paths(paths: PathLike | Sequence[PathLike]) -> list[Path]:
    """Convert one path or several to a list of `Path`, expanding `~`. Raises `UserError` for a URL."""
    texts = [os.fspath(path) for path in ([paths] if isinstance(paths, str | os.PathLike) else paths)]
    for text in texts:
        if match := URL_PATTERN.match(text):
            raise UserError(
                f"{match['scheme']}://{text[match.end() :]} is a URL, and tfmel reads and writes only local paths. "
                "Use a local directory and copy it (as with `gcloud storage rsync`), or mount the bucket (as with "
                "gcsfuse) and pass the mount point"
            )
    return [Path(text).expanduser() for text in texts]


@contextmanager
def handle_write_errors(path: Path) -> Iterator[None]:
    """Convert an `OSError` raised while writing `path`, such as a full disk, to a `UserError`."""
    try:
        yield
    except OSError as error:
        raise UserError(
            f"Cannot write {path}: {error.strerror or error}. What was saved before is intact; "
            "free some space or choose a writable directory, then run the command again"
        ) from error


def write_bytes(path: Path, content: bytes) -> None:
    """Write `content` to `path` atomically, creating its parent directories."""
    temporary_path = path.with_name(f".{path.name}.partial")
    with handle_write_errors(path):
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with temporary_path.open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            temporary_path.replace(path)
        finally:
            with suppress(OSError):
                temporary_path.unlink()


def serialize_json(value: object) -> bytes:
    """Return `value` as indented JSON."""
    return (json.dumps(value, indent=2) + "\n").encode()


def write_json(path: Path, value: object) -> None:
    """Write `value` to `path` as JSON, atomically."""
    write_bytes(path, serialize_json(value))


def read_json(path: Path) -> Any:
    """Parse the JSON file at `path`. Raises `UserError` if it is invalid."""
    try:
        return json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is damaged ({error}). Restore it from a copy") from error


def map_formulas(
    column: pd.Series, function: Callable[[Any], Any], initials: Sequence[str] = FORMULA_INITIALS
) -> pd.Series:
    """Apply `function` to the cells of `column` that start with `initials`. A large table has millions of others."""
    cells = column.to_numpy(object, copy=True)
    for row in np.flatnonzero(np.isin(cells.astype("U1"), initials)):
        cells[row] = function(cells[row])
    return pd.Series(cells, column.index, object)


def serialize_csv(table: pd.DataFrame, verbatim_names: bool = False) -> bytes:
    """Return `table` as CSV, with formulas escaped.

    `verbatim_names` is for predictions, which other programs join by `image_name`: see `escape_name`.
    """
    escaped = table.copy(deep=False)
    for name, column in table.items():
        if not pd.api.types.is_numeric_dtype(column):
            escaped[name] = map_formulas(
                column, escape_name if verbatim_names and name == "image_name" else escape_formula
            )
    return escaped.to_csv(index=False, lineterminator="\n").encode()


def write_csv(path: Path, table: pd.DataFrame, verbatim_names: bool = False) -> None:
    """Write `serialize_csv(table, verbatim_names)` to `path` atomically."""
    write_bytes(path, serialize_csv(table, verbatim_names))


def read_csv(path: Path, text_columns: Sequence[str] = ("image_name",)) -> pd.DataFrame:
    """Read a file of `write_csv`. Values of `text_columns`, such as `007` and `NA`, remain strings."""
    table = pd.read_csv(path, dtype=dict.fromkeys(text_columns, object), keep_default_na=False, na_values=[""])
    for name in text_columns:
        table[name] = map_formulas(table[name].fillna(""), unescape_formula, ["'"])
    return table


def compute_checksum(path: Path) -> str:
    """Return the SHA-256 of the file at `path`, in hexadecimal."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def compute_digest(parts: Iterable[str]) -> str:
    """Return a 16-character hash of the concatenated `parts`."""
    return hashlib.sha256("".join(parts).encode()).hexdigest()[:16]


@contextmanager
def lock_directory(directory: Path, busy_message: str | None = None) -> Iterator[None]:
    """Create and lock `directory`. If another process has it, raise `busy_message`, or wait if that is None.

    The operating system releases the lock when its process exits, so a killed run needs no cleanup.
    """
    lock = FileLock(directory / ".lock", timeout=0 if busy_message else -1)
    with handle_write_errors(directory):
        directory.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire()
        except Timeout as error:
            raise UserError(busy_message) from error
    try:
        yield
    finally:
        lock.release()
