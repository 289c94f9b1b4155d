"""Listing the files of a source directory, and resolving a table's names to its images."""

import filecmp
import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from unicodedata import normalize

from tfmel.datasets.containers import CONTAINER_SUFFIXES
from tfmel.datasets.masks import find_masks
from tfmel.datasets.public_sets import EXTRA_TABLE_NAMES
from tfmel.datasets.table_files import TABLE_SUFFIXES, UNSUPPORTED_TABLE_SUFFIXES
from tfmel.imaging.decoding import DICOM_SUFFIXES, IMAGE_SUFFIXES
from tfmel.imaging.names import get_stem, strip_image_suffix
from tfmel.records.layout import SHARD_SUFFIXES
from tfmel.utils.errors import format_count, format_list
from tfmel.utils.logs import logger

UNSUPPORTED_IMAGE_SUFFIXES = (".arw", ".cr2", ".cr3", ".dng", ".jxl", ".nef", ".orf", ".psd", ".raf", ".rw2")
OVERLAY_SUFFIX = ".gradcam.jpg"  # of the files that `explain` writes
# Labels in a format that tfmel does not read, such as YOLO's and COCO's.
ANNOTATION_PATH_PATTERN = re.compile(r"(label|annotation|truth).*\.(txt|json|xml|mat)$", re.IGNORECASE)
SPLIT_PATTERN = re.compile(r"(?<![a-z])(test|train|val)(?:ing|set|id|idation)?(?![a-z])")
NUMBERED_NAME_PATTERN = re.compile(r"0*(\d+)(?:[.,]0+)?")


@dataclass
class SourceFiles:
    """The files below `root`, by kind."""

    root: Path
    images: list[str] = field(default_factory=list)  # relative to the root, with forward slashes
    tables: list[Path] = field(default_factory=list)
    shards: list[Path] = field(default_factory=list)
    containers: list[Path] = field(default_factory=list)
    annotations: list[str] = field(default_factory=list)  # label files that are not tables, relative to the root


def scan_directory(root: Path) -> SourceFiles:
    """List the files at any depth below `root`, except hidden files, masks and tfmel's own output."""
    found, visited, unsupported = SourceFiles(root), set(), []
    for parent, directories, files in os.walk(root, followlinks=True):
        directory = Path(parent)
        directories[:] = sorted(name for name in directories if not name.startswith((".", "__MACOSX")))
        is_tfmel_output = {"manifest.json", "index.csv"} <= set(files) or {"config.yaml", ".lock"} <= set(files)
        if (is_tfmel_output and directory != root) or directory.resolve() in visited:
            directories.clear()
            continue
        visited.add(directory.resolve())
        prefix = "" if directory == root else f"{directory.relative_to(root).as_posix()}/"
        for name in sorted(files):
            if name.startswith((".", "~$")) or name.endswith(OVERLAY_SUFFIX):
                continue
            if name.lower().endswith(IMAGE_SUFFIXES):
                found.images.append(prefix + name)
            elif name.lower().endswith(SHARD_SUFFIXES):
                found.shards.append(directory / name)
            elif name.lower().endswith(TABLE_SUFFIXES + UNSUPPORTED_TABLE_SUFFIXES) or name in EXTRA_TABLE_NAMES:
                found.tables.append(directory / name)
            elif name.lower().endswith(CONTAINER_SUFFIXES):
                found.containers.append(directory / name)
            elif name.lower().endswith(UNSUPPORTED_IMAGE_SUFFIXES):
                unsupported.append(prefix + name)
            elif ANNOTATION_PATH_PATTERN.search(prefix + name):
                found.annotations.append(prefix + name)
    if unsupported:
        count = format_count(len(unsupported), "image")
        logger.warning(f"Left out {count} in an unsupported format (convert to JPEG): {format_list(unsupported)}")
    if masks := find_masks(root, found.images):
        logger.info(f"Left out {format_count(len(masks), 'mask')}: {format_list(sorted(masks), 3)}")
        found.images = [image for image in found.images if image not in masks]
    return found


def normalize_name(name: str) -> str:
    """Return the stem of `name` without what a spreadsheet may change: case, leading zeros and `.0`."""
    stem = normalize("NFC", get_stem(name)).lower()  # macOS decomposes the accents in file names
    return match[1] if (match := NUMBERED_NAME_PATTERN.fullmatch(stem)) else stem.removesuffix("_downsampled")


def list_name_keys(name: str) -> list[str]:
    """Return the `normalize_name` of each file that a table's `name` may stand for, the most specific first."""
    name = name.replace("\\", "/")
    # A file name cannot hold a slash, so the id H24/0101 is saved as H24_0101.jpg or the like.
    flattened = [name.replace("/", separator) for separator in ("_", "-", " ", "")] if "/" in name else []
    return list(map(normalize_name, [*flattened, name]))


@lru_cache(4096)
def is_test_path(path: str) -> bool:
    """Return whether the innermost part of `path` that names a split names the test split."""
    splits = [set(SPLIT_PATTERN.findall(part)) for part in reversed(path.lower().split("/"))]
    return "test" in next((names for names in splits if len(names) == 1), set().union(*splits))


def is_dicom(image: str) -> bool:
    """Return whether the path `image` has a DICOM extension."""
    return image.lower().endswith(DICOM_SUFFIXES)


def drop_duplicate_dicoms(images: list[str]) -> list[int]:
    """Return the indices of `images`, except DICOMs that are also there in another format, as on Kaggle."""
    other_stems = {get_stem(image) for image in images if not is_dicom(image)}
    return [index for index, image in enumerate(images) if not is_dicom(image) or get_stem(image) not in other_stems]


def get_parent_name(path: str) -> str:
    """Return the name of the directory of `path`, in lower case."""
    return path.rpartition("/")[0].rpartition("/")[2].lower()


class ImageResolver:
    """Finds images by the names that one table gives them.

    Args:
        root: The source directory.
        images: The paths of the images, relative to `root`.
        table_path: The path of the table, relative to `root`.
    """

    def __init__(self, root: Path, images: list[str], table_path: str) -> None:
        self.root, self.images = root, images
        # A table describes its own directory and split. A file of the same name elsewhere is another image.
        indices: Sequence[int] = range(len(images))
        if directory := posixpath.dirname(table_path):
            indices = [index for index in indices if images[index].startswith(f"{directory}/")] or indices
        self.is_test_table = is_test_path(table_path)
        if self.is_test_table != ("train" in table_path.lower()):
            indices = [index for index in indices if self._is_in_split(images[index])] or indices

        self.indices_by_key: dict[str, list[int]] = defaultdict(list)
        for index in indices:
            self.indices_by_key[normalize_name(images[index])].append(index)
        self.directories = {get_parent_name(images[index]) for index in indices}

    def _is_in_split(self, image: str) -> bool:
        return is_test_path(image.rpartition("/")[0]) == self.is_test_table

    def find_indices(self, name: str) -> list[int]:
        """Return the indices of the images that `name` may stand for: one, if it is unambiguous."""
        name = name.replace("\\", "/").removeprefix("./")
        *flattened_keys, key = list_name_keys(name)
        indices = self.indices_by_key.get(key, [])
        if "/" in name:
            in_directory = [index for index in indices if get_parent_name(self.images[index]) == get_parent_name(name)]
            flattened = next(filter(None, map(self.indices_by_key.get, flattened_keys)), [])
            indices = in_directory or flattened or ([] if get_parent_name(name) in self.directories else indices)
        if len(indices) < 2:
            return indices
        for predicate in (
            lambda image: f"/{image}".endswith(f"/{name}"),
            lambda image: f"/{strip_image_suffix(image)}".endswith(f"/{strip_image_suffix(name)}"),
            lambda image: not is_dicom(image),
            self._is_in_split,
        ):
            indices = [index for index in indices if predicate(self.images[index])] or indices
        first, *others = paths = [self.root / self.images[index] for index in indices]
        are_identical = all(map(Path.is_file, paths)) and all(
            filecmp.cmp(first, path, shallow=False) for path in others
        )
        return indices[:1] if are_identical else indices
