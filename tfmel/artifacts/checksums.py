"""The SHA-256 checksums of a run's result files, which its manifests store."""

from collections.abc import Iterable
from pathlib import Path

from tfmel.utils.files import compute_checksum

CHECKSUMS_KEY = "checksums"


def compute_checksums(directory: Path, patterns: Iterable[str]) -> dict[str, str]:
    """Return the checksum of each file in `directory` that matches one of the glob `patterns`, by relative path."""
    paths = sorted(path for pattern in patterns for path in directory.glob(pattern))
    return {path.relative_to(directory).as_posix(): compute_checksum(path) for path in paths}


def matches_checksum(path: Path, checksum: str) -> bool:
    """Return whether the file at `path` exists and has `checksum`."""
    return path.is_file() and compute_checksum(path) == checksum
