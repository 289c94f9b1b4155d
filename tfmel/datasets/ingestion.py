"""Reading a source of any kind into one table of images and labels."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import pandas as pd

from tfmel.config.task import Task
from tfmel.datasets.class_directories import drop_duplicate_directories
from tfmel.datasets.containers import CONTAINER_SUFFIXES, Container, open_containers
from tfmel.datasets.discovery import SourceFiles, scan_directory
from tfmel.datasets.labelling import MELANOMA_LABELLING, Labelling
from tfmel.datasets.merging import list_unlisted, merge_sources
from tfmel.datasets.sources import SourceRows, read_cell_source, read_directory_sources, read_record_sources
from tfmel.datasets.table_files import TABLE_SUFFIXES, TableSource
from tfmel.datasets.targets import resolve_task
from tfmel.datasets.tfrecord_source import scan_shards
from tfmel.imaging.names import get_stem
from tfmel.records.flow import Exclusion
from tfmel.records.layout import SHARD_SUFFIXES
from tfmel.records.locations import ImageLocations
from tfmel.records.record_set import find_packed_manifest
from tfmel.records.staging import StagedImages
from tfmel.utils.errors import UserError, format_count, format_list
from tfmel.utils.logs import logger


@dataclass(frozen=True)
class DatasetIndex:
    """The usable images of a source, and the errors that ruled out the others."""

    root: Path
    table: pd.DataFrame  # one row for each image; `image_index` indexes `names`
    names: Sequence[str]
    errors: list[str]
    task: Task
    labelling: Labelling
    excluded_counts: Counter[Exclusion]
    records: ImageLocations | None = None  # the image of each name, if the source is TFRecords
    containers: Mapping[str, Container] = field(default_factory=dict)  # by path; their images are named PATH/KEY

    @cached_property
    def image_indices(self) -> list[int]:
        """The `image_index` column as a list, which is faster to index one row at a time."""
        return self.table.image_index.tolist()

    def get_image_source(self, row: int) -> Path | bytes:
        """Return the path or the encoded bytes of the image in `row` of the table."""
        index = self.image_indices[row]
        if self.records is not None:
            return self.records.read(index)
        path, _, key = self.names[index].rpartition("/")
        return self.containers[path].read_image(key) if path in self.containers else self.root / self.names[index]

    def list_errors(self, staged: StagedImages) -> list[str]:
        """Return the label errors, then the decoding errors of `staged`."""
        return self.errors + [f"{self.names[self.image_indices[row]]}: {error}" for row, error in staged.errors.items()]

    def raise_on_errors(self, staged: StagedImages, skip_bad: bool, verb: str) -> None:
        """Raise `UserError` for `list_errors(staged)`, or log them if `skip_bad`. `verb` names the caller's action."""
        if errors := self.list_errors(staged):
            if not skip_bad:
                hint = f"Fix them, or add --skip-bad to {verb} the rest"
                raise UserError(f"{format_count(len(errors), 'error')} in {self.root}. {hint}:{format_errors(errors)}")
            logger.warning(f"Skipped {format_count(len(errors), 'error')}:{format_errors(errors)}")


def _list_source_files(source: Path) -> SourceFiles:
    if source.is_dir():
        return scan_directory(source)
    if not source.exists():
        raise UserError(f"No directory at {source}. Check the path")
    if source.suffix.lower() in TABLE_SUFFIXES:
        return scan_directory(source.parent)
    files = SourceFiles(source.parent, tables=sorted(source.parent.glob("*.csv")))
    if source.suffix.lower() in SHARD_SUFFIXES:
        return replace(files, shards=[source])
    if source.suffix.lower() in CONTAINER_SUFFIXES:
        return replace(files, containers=[source])
    raise UserError(f"{source} is a file. Name the directory that holds the images")


def _list_images(
    files: SourceFiles, containers: Mapping[str, Container], labelling: Labelling
) -> tuple[list[str], list[SourceRows]]:
    """Return the loose images followed by those only in `containers`, and the labels that containers hold."""
    images, embedded = list(files.images), []
    loose_stems = set(map(get_stem, images)) if containers else set()
    for path, container in containers.items():
        names = [f"{path}/{key}" for key in container.keys if container.cells or get_stem(key) not in loose_stems]
        if container.cells:
            cells = pd.DataFrame({"name": container.keys, **container.cells})
            source = read_cell_source(path, cells, range(len(images), len(images) + len(names)), labelling)
            embedded.append(replace(source, is_fallback=True))
        images += names
    return images, embedded


def _remove_rare_classes(table: pd.DataFrame, min_class_size: int) -> pd.DataFrame:
    counts = table.target[table.split != "test"].value_counts()
    is_rare = table.target.notna() & ~table.target.isin(counts.index[counts >= min_class_size])
    if is_rare.any():
        logger.warning(
            f"Left out {format_count(is_rare.sum(), 'image')} of the classes with fewer than {min_class_size:,}: "
            + format_list(sorted(table.target[is_rare].unique()), 10)
        )
    return table[~is_rare].reset_index(drop=True)


def build_dataset(
    root: Path, sources: Sequence[SourceRows], names: Sequence[str], labelling: Labelling
) -> DatasetIndex:
    """Merge `sources`, which describe the images `names` below `root`, and resolve the task of `labelling`."""
    table, errors, excluded_counts = merge_sources(sources, names, labelling)
    if labelling.min_class_size > 1:
        image_count, table = len(table), _remove_rare_classes(table, labelling.min_class_size)
        excluded_counts[Exclusion.RARE_CLASS] = image_count - len(table)
    try:
        task = resolve_task(table, labelling)
    except UserError as error:
        raise UserError(
            f"{error}. The first of {format_count(len(errors), 'error')} is {errors[0]}" if errors else error
        ) from error
    table["target"] = task.encode_targets(table.target).astype(float)
    return DatasetIndex(root, table, names, errors, task, labelling, excluded_counts)


def ingest_label_tables(
    root: Path, names: list[str], labels: Sequence[TableSource], overrides: Mapping[str, str], labelling: Labelling
) -> DatasetIndex:
    """Read what the tables `labels` say of the images `names`, which need not be files. See `ingest_dataset`."""
    labelling = replace(labelling, target_column=overrides.get("target", labelling.target_column))
    sources = read_directory_sources(SourceFiles(root, names), labels, overrides, labelling)
    return build_dataset(root, sources, names, labelling)


def _resolve_labelling(root: Path, labelling: Labelling, overrides: Mapping[str, str]) -> Labelling:
    """Return `labelling` with the target column of `overrides`. By default, the records at `root` keep their task."""
    if "target" in overrides:
        return replace(labelling, target_column=overrides["target"])
    manifest = find_packed_manifest(root) if labelling.is_default else None
    return Labelling.from_stored(manifest) if manifest else labelling


def ingest_dataset(
    source: Path,
    labels: Sequence[TableSource] = (),
    overrides: Mapping[str, str] | None = None,
    labelling: Labelling = MELANOMA_LABELLING,
) -> DatasetIndex:
    """Read the names, labels and metadata of a source, without decoding its images.

    Args:
        source: A directory, or one table, TFRecord shard, HDF5 or .npz file.
        labels: Tables to read instead of those in `source`.
        overrides: Headers by role, such as `{"name": "photo"}`.
        labelling: The task to read labels for.
    """
    files, overrides = _list_source_files(source), overrides or {}
    labelling = _resolve_labelling(files.root, labelling, overrides)
    if source.is_file() and source.suffix.lower() in TABLE_SUFFIXES:
        labels = [source, *labels]
    containers = {
        path.relative_to(files.root).as_posix(): item
        for path, item in open_containers(files.containers, not (files.images or files.shards)).items()
    }
    distinct_images, records, unlisted = drop_duplicate_directories(files.root, files.images), None, []
    names, embedded = _list_images(replace(files, images=distinct_images), containers, labelling)
    if sources := read_directory_sources(replace(files, images=names), labels, overrides, labelling, embedded):
        if unlisted := list_unlisted(sources, names):
            count = format_count(len(unlisted), "image")
            logger.warning(f"Left out {count} that no table lists: {format_list(unlisted, 3)}")
    else:
        features, records = scan_shards(files.shards)
        names = list(features["name"])
        sources = read_record_sources(files, features, labels, overrides, labelling)
    dataset = build_dataset(files.root, sources, names, labelling)
    dataset.excluded_counts[Exclusion.DUPLICATE] += len(files.images) - len(distinct_images)
    dataset.excluded_counts[Exclusion.UNLISTED] += len(unlisted)
    return replace(dataset, records=records, containers=containers)


def format_errors(errors: Sequence[str]) -> str:
    """Return `errors` as indented lines, to follow a colon."""
    return "".join(f"\n  {error}" for error in errors)
