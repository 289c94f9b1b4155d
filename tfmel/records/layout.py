"""The files of a records directory, and their atomic replacement."""

import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from tfmel.config.categories import SITE
from tfmel.records.locking import lock_for_packing
from tfmel.utils.errors import UserError
from tfmel.utils.files import compute_checksum, handle_write_errors, lock_directory, read_json
from tfmel.utils.outputs import check_outputs

SHARD_SUFFIXES = (".tfrec", ".tfrecord", ".tfrecords")
ORIGINAL_SIZE_COLUMNS = ["width", "height", "file_size"]
INDEX_COLUMNS = [
    *("image_name", "split", "fold", "group", "target", "diagnosis"),
    *("patient_id", "lesion_id", "sex", "age_approx", SITE, *ORIGINAL_SIZE_COLUMNS, "source"),
]
INDEX_TEXT_COLUMNS = ("image_name", "split", "group", "diagnosis", "patient_id", "lesion_id", "sex", SITE, "source")

LOCKED = "locked"  # the split of a test set with labels that only `evaluate` reads
SPLITS = ("train", LOCKED, "test")

FORMAT = 2
# The index columns that a run stores about each validated image, for its report.
ATTRIBUTE_TEXT_COLUMNS = ("image_name", "group", "sex", SITE, "source")
ATTRIBUTE_COLUMNS = [*ATTRIBUTE_TEXT_COLUMNS, "age_approx"]
MANIFEST, INDEX, LOOKUP = "manifest.json", "index.csv", "lookup.safetensors"
STAGING = ".staging"
SHARD_NAME_PATTERN = re.compile(r"(train\d{2,}|locked|test)_part\d{3,}-\d+\.tfrec")


def format_shard_name(split: str, fold: int, part: int, count: int) -> str:
    """Return the file name of shard `part` of `split`, which holds `count` records. Only `train` has a `fold`."""
    return f"{f'train{fold:02d}' if split == 'train' else split}_part{part:03d}-{count}.tfrec"


def is_records_directory(directory: Path) -> bool:
    """Return whether `pack` wrote to `directory`, even if it did not finish."""
    return (
        (directory / STAGING).is_dir()
        or (directory / LOOKUP).exists()
        or any(SHARD_NAME_PATTERN.fullmatch(path.name) for path in directory.glob("*.tfrec"))
    )


def _is_unedited_index(path: Path) -> bool:
    """Return whether the index at `path` matches its manifest, or belongs to a pack that did not finish."""
    if (path.parent / STAGING / MANIFEST).exists():
        return True
    try:
        return read_json(path.parent / MANIFEST)["files"][INDEX] == compute_checksum(path)
    except (UserError, OSError, LookupError, TypeError):
        return True


def check_replaceable(directory: Path, inputs: Iterable[Path] = ()) -> None:
    """Raise `UserError` if packing into `directory` would replace `inputs`, or files that `pack` did not write."""
    if directory.is_file():
        raise UserError(f"{directory} is a file. Give --out a directory")
    for path in directory.glob("*"):
        is_third_party_shard = path.suffix in SHARD_SUFFIXES and not SHARD_NAME_PATTERN.fullmatch(path.name)
        if is_third_party_shard or (path.name in (MANIFEST, INDEX) and not is_records_directory(directory)):
            raise UserError(f"{directory} holds {path.name}, which `pack` did not write. Give --out another directory")
    check_outputs([directory / INDEX], inputs, _is_unedited_index)


def publish_staged(directory: Path) -> None:
    """Move completely staged records into `directory`. The manifest moves last, so an interrupted call can repeat."""
    staging = directory / STAGING
    if not (staging / MANIFEST).exists():
        return
    files = read_json(staging / MANIFEST)["files"]
    with handle_write_errors(directory):
        for name in files:
            if (staging / name).exists():
                (staging / name).replace(directory / name)
        for path in directory.glob("*.tfrec"):
            if path.name not in files and SHARD_NAME_PATTERN.fullmatch(path.name):
                path.unlink()
        (staging / MANIFEST).replace(directory / MANIFEST)
        shutil.rmtree(staging)


@contextmanager
def replace_records(directory: Path) -> Iterator[Path]:
    """Lock `directory` and yield an empty staging directory, whose records replace the old ones on success."""
    staging = directory / STAGING
    message = f"Another process is packing into {directory}. Wait for it, or give --out another directory"
    with lock_directory(directory, message), lock_for_packing(directory):
        publish_staged(directory)
        with handle_write_errors(staging):
            shutil.rmtree(staging, ignore_errors=True)
            staging.mkdir()
        try:
            yield staging
            publish_staged(directory)
        finally:
            if not (staging / MANIFEST).exists():
                shutil.rmtree(staging, ignore_errors=True)
