"""The overwrite guard: no command replaces one of its inputs, or a file that tfmel did not write."""

import hashlib
import os
from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path

from tfmel.utils.errors import UserError
from tfmel.utils.files import compute_checksum, handle_write_errors, write_bytes

# One SHA-256 per line, of each file that `write_output` wrote in this directory. A file's content cannot show its
# origin: a label table and a table of predictions have the same header.
OUTPUT_LOG_FILE = ".tfmel-outputs"


def _read_logged_checksums(directory: Path) -> set[bytes]:
    log_path = directory / OUTPUT_LOG_FILE
    return set(log_path.read_bytes().split()) if log_path.is_file() else set()


def _get_file_id(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_dev, status.st_ino


def check_outputs(
    paths: Iterable[Path], inputs: Iterable[Path] = (), is_own: Callable[[Path], bool] | None = None
) -> None:
    """Raise `UserError` unless every one of `paths` can be written without losing data.

    Args:
        paths: The files that a command will write or delete. Each must be absent, empty, or written by `write_output`
            and unchanged since.
        inputs: The files that the command reads. They are never replaced, whoever wrote them.
        is_own: Accepts further existing files, such as those of a directory with its own manifest.
    """
    input_ids = {_get_file_id(path) for path in inputs if path.is_file()}
    read_logged_checksums = cache(_read_logged_checksums)
    for path in paths:
        if not os.path.lexists(path):
            if not (ancestor := next(parent for parent in path.absolute().parents if parent.exists())).is_dir():
                raise UserError(f"{ancestor} is a file. Give --out a directory")
        elif path.is_dir():
            raise UserError(f"{path} is a directory, and the output is a file. Choose another --out")
        elif path.is_file() and _get_file_id(path) in input_ids:
            raise UserError(f"{path} is one of the inputs. Choose another --out")
        elif not path.is_file() or not (
            path.stat().st_size == 0
            or (is_own is not None and is_own(path))
            or compute_checksum(path).encode() in read_logged_checksums(path.parent)
        ):
            raise UserError(
                f"{path} exists, and is not an unchanged output of this command. Move it, or choose another --out"
            )


def write_output(path: Path, content: bytes) -> None:
    """Write `content` to `path` atomically, and log its checksum so that a later command may replace it."""
    with handle_write_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        # Logged first, so that an interruption never leaves an unlogged output.
        with (path.parent / OUTPUT_LOG_FILE).open("a") as log_file:
            log_file.write(hashlib.sha256(content).hexdigest() + "\n")
    write_bytes(path, content)
