"""The default input and output paths, in a clone and in a hosted notebook."""

import os
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path

from tfmel.utils.errors import UserError, format_list
from tfmel.utils.files import to_paths

REPOSITORY_ROOT = Path(__file__).resolve().parents[2]
SEARCH_DEPTH = 8
# A directory with more entries than this holds images, and iterator it all is slow on Kaggle's disks.
MAX_DIRECTORY_ENTRIES = 500


def get_input_directory() -> Path:
    """Return the directory of attached data sets: `TFMEL_INPUT`, else Kaggle's."""
    return to_paths(os.environ.get("TFMEL_INPUT", "/kaggle_directory/input"))[0]


def get_working_directory() -> Path:
    """Return the root of default outputs: `TFMEL_WORKING`, else Kaggle's, else the current directory."""
    kaggle_directory = Path("/kaggle_directory/working")
    return to_paths(os.environ.get("TFMEL_WORKING") or (kaggle_directory if kaggle_directory.is_dir() else "."))[0]


def find_attached_files(pattern: str) -> list[Path]:
    """Return the files in the input directory whose names match the glob `pattern`."""

    def search_directory(directory: Path, depth: int) -> Iterator[Path]:
        with os.scandir(directory) as iterator:
            entries = list(islice(iterator, MAX_DIRECTORY_ENTRIES))
        for entry in entries:
            if entry.is_dir():
                if depth and not entry.name.startswith(".") and os.access(entry.path, os.R_OK):
                    yield from search_directory(Path(entry.path), depth - 1)
            elif Path(entry.name).match(pattern):
                yield Path(entry.path)

    return sorted(search_directory(get_input_directory(), SEARCH_DEPTH)) if get_input_directory().is_dir() else []


def get_default_records_directory() -> Path:
    """Return the default `--out` of `pack`: in the clone, unless that is read-only or tfmel is installed."""
    is_writable_clone = (REPOSITORY_ROOT / "tfrecords" / "create.py").exists() and os.access(REPOSITORY_ROOT, os.W_OK)
    return (
        (REPOSITORY_ROOT if is_writable_clone and get_working_directory() == Path() else get_working_directory())
        / "tfrecords"
        / "data"
    )


def require_unique(directories: Iterable[Path], description: str, hint: str) -> Path | None:
    """Return the only one of `directories`, or None. Several raise a `UserError` with `description` and `hint`."""
    unique_directories = sorted(set(directories))
    if len(unique_directories) > 1:
        raise UserError(f"Several {description} are attached ({format_list(unique_directories)}). {hint}")
    return unique_directories[0] if unique_directories else None


def find_packed_records() -> Path | None:
    """Return the records that `pack` wrote to its default directory, else attached ones, else None."""
    if (get_default_records_directory() / "manifest.json").exists():
        return get_default_records_directory()
    record_directories = [path.parent for path in find_attached_files("lookup.safetensors")]
    return require_unique(record_directories, "sets of records", "Choose one with --records")


def find_attached_shards() -> Path | None:
    """Return the attached directory that contains TFRecord shards, or None."""
    return require_unique(
        (shard.parent for shard in find_attached_files("*.tfrec")), "sets of records", "Name the one to use"
    )


def find_records() -> Path:
    """Return the default `--records`."""
    # Opening the default directory reports whether it is missing or unfinished.
    return find_packed_records() or find_attached_shards() or get_default_records_directory()


def find_source() -> Path:
    """Return the default source of `pack`: the only attached data set."""
    tables = find_attached_files("train.csv") + find_attached_files("HAM10000_metadata*")
    if (
        source := require_unique((table.parent for table in tables), "data sets", "Name the one to pack")
        or find_attached_shards()
    ):
        return source
    raise UserError("Name the directory of images to pack: tfmel pack SOURCE")
