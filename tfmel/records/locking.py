"""A readers-writer lock on a records directory, so that `pack` cannot replace shards that a command is reading."""

import fcntl
import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from tfmel.utils.errors import UserError


@contextmanager
def _lock_descriptor(directory: Path, operation: int, busy_message: str) -> Iterator[None]:
    # Locking the directory itself needs no lock file, so read-only records work too.
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        with suppress(OSError):  # some network file systems cannot lock a directory
            try:
                fcntl.flock(descriptor, operation | fcntl.LOCK_NB)
            except BlockingIOError as error:
                raise UserError(busy_message) from error
        yield
    finally:
        os.close(descriptor)


def _list_shard_versions(directory: Path) -> set[tuple[str, int]]:
    with suppress(OSError):
        return {(path.name, path.stat().st_mtime_ns) for path in directory.glob("*.tfrec*")}
    return set()


@contextmanager
def lock_for_packing(directory: Path) -> Iterator[None]:
    """Lock `directory` exclusively. Raises `UserError` if a command is reading its records."""
    message = f"Another command is reading the records in {directory}. Wait for it, or give --out another directory"
    with _lock_descriptor(directory, fcntl.LOCK_EX, message):
        yield


@contextmanager
def lock_for_reading(paths: Iterable[Path]) -> Iterator[None]:
    """Take a shared lock on each directory of shards among `paths`.

    If the body fails after other means have deleted or replaced the shards, a `UserError` reports that cause.
    """
    with ExitStack() as locks:
        versions = {path: shards for path in paths if path.is_dir() and (shards := _list_shard_versions(path))}
        for directory in versions:
            message = f"`pack` is replacing the records in {directory}. Wait for it to finish"
            locks.enter_context(_lock_descriptor(directory, fcntl.LOCK_SH, message))
        try:
            yield
        except UserError:
            raise
        except Exception as error:  # each input pipeline and decoder has its own error types
            for directory, shards in versions.items():
                if not shards <= _list_shard_versions(directory):
                    raise UserError(
                        f"The records in {directory} were deleted or replaced while in use. Restore them and run the "
                        "same command again, or give --out a new directory"
                    ) from error
            raise
