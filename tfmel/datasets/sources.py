"""The kinds of source. Each gives `SourceRows`: rows in tfmel's columns, linked to the images that they describe.

A new spelling of a table needs only its headers in `headers.HEADERS`, or an entry in `public_sets`. A new kind of
source is a function here that returns `SourceRows`, called from `read_directory_sources`.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import pandas as pd

from tfmel.datasets.class_directories import (
    find_unknown_classes,
    parse_class_name,
    read_directory_classes,
    read_directory_labels,
)
from tfmel.datasets.discovery import (
    ImageResolver,
    SourceFiles,
    drop_duplicate_dicoms,
    get_parent_name,
    is_test_path,
)
from tfmel.datasets.headers import HEADERS, normalize_header
from tfmel.datasets.labelling import MELANOMA_LABELLING, NO_LABELS, Labelling
from tfmel.datasets.labels import LabelStatus, find_diagnosis_headers
from tfmel.datasets.ontology import Diagnosis
from tfmel.datasets.rows import has_labels, read_rows
from tfmel.datasets.table_files import TableSource, get_table_path
from tfmel.datasets.table_selection import select_tables
from tfmel.datasets.tables import Table, build_missing_name_error
from tfmel.records.layout import INDEX
from tfmel.records.record_set import find_packed_task
from tfmel.utils.errors import UserError, format_list
from tfmel.utils.logs import logger

NOT_FOUND = -1
AMBIGUOUS = -2
LABEL_TABLE_PATTERN = re.compile("label|truth|diagnos", re.IGNORECASE)


@dataclass(frozen=True)
class SourceRows:
    """The rows of one table, or of what stands in for a table."""

    origin: str  # its name in messages
    rows: pd.DataFrame  # the columns of `read_rows`, and `image_index`, `source` and `held_out`
    is_labelled: bool
    by_line: bool = True  # whether the index of `rows` holds line numbers
    is_fallback: bool = False  # whether its labels yield to those of any other source
    is_supplement: bool = False  # whether it only adds columns to the images of other sources


def _is_packed_index(table: Table) -> bool:
    return table.path.name == INDEX and table.has_index_layout


def _apply_packed_task(table: Table, labelling: Labelling) -> Table:
    """Return the packed index `table` with its targets as final, or without them if they are another task's."""
    task = find_packed_task(table.path.parent)
    if task is None or table.is_overridden("target"):
        return table
    if task.name == labelling.task_name and (labelling.task == task or not labelling.positive):
        return replace(table, overrides={**table.overrides, "target": "target"})
    if task.name == "melanoma" and labelling.task_name == "malignancy":
        return table
    return replace(table, cells=table.cells.drop(columns="target"))


def _is_other_cancer(diagnosis: Diagnosis) -> bool:
    return bool(diagnosis.is_malignant) and diagnosis.is_melanoma is False


def _apply_directory_diagnoses(table: Table, rows: pd.DataFrame, images: Sequence[str], task_name: str) -> None:
    """Correct the `rows` of a binary column that the class directories of `images` show to mean another task.

    The table decides single images. Only a directory whose images all have one value is evidence about the column.
    """
    is_assumed = rows.label_status == LabelStatus.ASSUMED
    if not is_assumed.any():
        return
    directories = pd.Series([get_parent_name(images[index]) if index >= 0 else "" for index in rows.image_index])
    classes = {name: diagnosis for name in directories.unique() if (diagnosis := parse_class_name(name))}
    counts = is_assumed.groupby(directories.to_numpy()).agg(["sum", "size"])
    assumed = [name for name in classes if counts["sum"][name] == counts["size"][name]]
    opposite = [name for name in classes if counts["sum"][name] == 0 and counts["size"][name] > 1]
    is_melanoma_task = task_name == "melanoma"  # it assumes the positive rows, and `malignancy` the negative ones
    positive, negative = (assumed, opposite) if is_melanoma_task else (opposite, assumed)
    is_binary = not find_diagnosis_headers(table)
    inverted = [name for name in negative if classes[name].is_melanoma or classes[name].name == "Malignant"]
    if is_binary and inverted and any(classes[name].is_melanoma is False for name in positive):
        raise UserError(
            f"{table.path} gives 0 to every image in {inverted[0]}/ and 1 to every image in {positive[0]}/. "
            f"Use 1 for {task_name}, or remove the label column to read the labels from the directories"
        )
    cancers = [name for name in assumed if _is_other_cancer(classes[name])]
    confirmed = [
        name
        for name, diagnosis in classes.items()
        if cancers and (diagnosis.is_melanoma if is_melanoma_task else diagnosis.is_malignant is False)
    ]
    for name in cancers + confirmed:
        status = LabelStatus.CONTRADICTS_COLUMN if name in cancers else LabelStatus.FINAL
        is_selected = is_assumed & (directories == name).to_numpy()
        label = [float((name in cancers) != is_melanoma_task), classes[name].category, status]
        rows.loc[is_selected, ["target", "diagnosis", "label_status"]] = label


def read_table_source(
    table: Table, root: Path, images: list[str], given: bool, labelling: Labelling = MELANOMA_LABELLING
) -> SourceRows:
    """Return the rows of `table`, resolved to `images` below `root`. `given` says that the user named the table."""
    is_inside = table.path.resolve().is_relative_to(root := root.resolve())
    path = table.path.resolve().relative_to(root).as_posix() if is_inside else table.path.name
    # A sheet's name may give the split, as a file's does.
    scope = path + table.detail.partition(" (joined")[0]
    if _is_packed_index(table):
        table = _apply_packed_task(table, labelling)
    rows = read_rows(table, labelling)
    found = list(map(ImageResolver(root, images, scope).find_indices, rows.image_name))
    rows["image_index"] = [
        indices[0] if len(indices) == 1 else AMBIGUOUS if indices else NOT_FOUND for indices in found
    ]
    errors = [
        f"could be any of {format_list(images[index] for index in indices)}" if len(indices) > 1 else error
        for indices, error in zip(found, rows.error, strict=True)
    ]
    rows["error"] = pd.Series(errors, rows.index, dtype=object)
    _apply_directory_diagnoses(table, rows, images, labelling.task_name)
    rows["source"] = "" if given else path.rpartition("/")[0]
    rows["held_out"] = is_test_path(scope) and "train" not in scope.lower()
    return SourceRows(path + table.detail, rows, has_labels(table, labelling), is_fallback=_is_packed_index(table))


def read_cell_source(
    origin: str,
    cells: pd.DataFrame,
    image_indices: Sequence[int],
    labelling: Labelling,
    overrides: Mapping[str, str] | None = None,
) -> SourceRows:
    """Return the rows of `cells`, which come from no table file. `origin` names them in messages."""
    table = Table(Path(origin), cells.astype(object).rename(columns=normalize_header), overrides or {})
    rows = read_rows(table, labelling).assign(image_index=image_indices, source="", held_out=False)
    return SourceRows(origin, rows, has_labels(table, labelling), by_line=False)


def read_class_directories(images: list[str], tables: Sequence[SourceRows], labelling: Labelling) -> SourceRows | None:
    """Return the rows that the directories of `images` give, or None if no directory names a class.

    Each of the labelled `tables` accounts for the top-level directories that hold it or its images.
    """
    if any((table.rows.source == "").any() for table in tables):  # at the root, or given with --labels
        return None
    if labelling.reads_class_names and labelling.requires_target_column:
        return None
    covered = {table.origin.partition("/")[0] for table in tables}
    covered |= {images[index].partition("/")[0] for table in tables for index in table.rows.image_index if index >= 0}
    indices = [index for index in drop_duplicate_dicoms(images) if images[index].partition("/")[0] not in covered]
    names = [images[index] for index in indices]
    read_labels = read_directory_classes if labelling.reads_class_names else read_directory_labels
    if not names or (labels := read_labels(names)) is None:
        return None
    cells = pd.DataFrame({"name": names, "class": labels})
    overrides = {"target": "class"} if labelling.reads_class_names else {}
    source = read_cell_source("class directories", cells, indices, labelling, overrides)
    source.rows["held_out"] = [is_test_path(name.rpartition("/")[0]) for name in names]
    return source


def _build_unmatched_error(table: Table, root: Path) -> UserError:
    if not table.find_header("name"):
        return build_missing_name_error(table.path)
    return UserError(
        f"No name in {table.path.name}{table.detail}, such as {table.get_role_column('name').iloc[0]!r}, is that of an "
        f"image in {root}. Check the directory, or choose another column with --name-column"
    )


def _check_unlabelled(directory: SourceFiles, tables: Sequence[Table]) -> None:
    """Raise `UserError` if `directory`, whose `tables` gave no labels, appears to hold labels that were not read."""
    hint = "give --labels a table, with only image names if there are no labels"
    if unknown := find_unknown_classes(directory.images):
        raise UserError(
            f"The directories {format_list(unknown)} in {directory.root} look like classes, but name no diagnosis. "
            f"Rename them (as melanoma, nevus and so on), add --task multiclass, or {hint}"
        )
    if directory.annotations:
        raise UserError(
            f"{directory.root} has labels in a format that tfmel does not read "
            f"({format_list(directory.annotations, 3)}). Convert them to CSV, or {hint}"
        )
    for table in tables:
        used_headers = {header for role in HEADERS for header in table.find_headers(role)}
        headers = [header for header in table.cells if header not in used_headers]
        if headers and LABEL_TABLE_PATTERN.search(table.path.stem):
            raise UserError(
                f"{table.path} has no recognised label column among {format_list(headers)}. Name a column of "
                f"targets with --target-column, or one of diagnoses with --diagnosis-column, or {hint}"
            )


def _read_supplements(tables: Sequence[Table], root: Path, images: list[str]) -> list[SourceRows]:
    return [replace(read_table_source(table, root, images, True, NO_LABELS), is_supplement=True) for table in tables]


def read_directory_sources(
    directory: SourceFiles,
    given: Sequence[TableSource],
    overrides: Mapping[str, str],
    labelling: Labelling = MELANOMA_LABELLING,
    embedded: Sequence[SourceRows] = (),
) -> list[SourceRows]:
    """Return the sources of a directory of images, or none if it has only records.

    Args:
        directory: The files of the source.
        given: The tables that the user named, which replace those in `directory`.
        overrides: Headers by role, from the user's flags.
        labelling: The task to read labels for.
        embedded: The labels that container files hold.
    """
    root, images = directory.root, directory.images
    if not images:
        if directory.shards:
            return []
        raise UserError(f"No images or TFRecords in {root}. Name the directory that holds them")
    selected = select_tables(given or directory.tables, overrides, images, bool(given))
    sources = [read_table_source(table, root, images, bool(given), labelling) for table in selected.tables]
    unmatched = selected.unmatched + [
        table
        for table, source in zip(selected.tables, sources, strict=True)
        if (source.rows.image_index == NOT_FOUND).all()
    ]
    sources = [source for source in sources if (source.rows.image_index != NOT_FOUND).any()]
    if directory.shards and not sources:
        return []

    labelled = [source for source in sources if source.is_labelled and (given or not source.is_fallback)]
    classes = read_class_directories(images, [*labelled, *embedded], labelling)
    if (labelled or embedded or classes) and not given and any(source.is_fallback for source in sources):
        logger.info(f"{INDEX} is the output of an earlier `pack`, so it is not used")
        sources = [source for source in sources if not source.is_fallback]
    sources += [*embedded, *filter(None, [classes])]
    is_labelled = any(source.is_labelled for source in sources)
    used_paths = {table.path for table in selected.tables}
    for table in unmatched:
        is_required = has_labels(table, labelling) or (not sources and table.find_header("name"))
        if (given and table.path not in used_paths) or (not is_labelled and is_required):
            raise _build_unmatched_error(table, root)
        logger.warning(f"{table.path.name}{table.detail} names no image in {root}, so it is not used")
    listed_count = len({index for source in sources if source.is_labelled for index in source.rows.image_index})
    if selected.errors and listed_count < len(drop_duplicate_dicoms(images)):
        raise selected.errors[0]
    if not is_labelled and not given:
        _check_unlabelled(directory, selected.tables)
    if sources:
        return sources + _read_supplements(selected.supplements, root, images)
    if given:
        raise UserError(f"{get_table_path(given[0])} has no rows. Check the path given to --labels")
    indices = drop_duplicate_dicoms(images)
    return [
        read_cell_source("directory", pd.DataFrame({"name": [images[index] for index in indices]}), indices, labelling)
    ]


def read_record_sources(
    directory: SourceFiles,
    features: pd.DataFrame,
    given: Sequence[TableSource],
    overrides: Mapping[str, str],
    labelling: Labelling,
) -> list[SourceRows]:
    """Return the sources of TFRecords: the tables beside them, which take precedence, then their own `features`.

    The other arguments are those of `read_directory_sources`.
    """
    names = list(features["name"])
    first_index = {name: index for index, name in reversed(list(enumerate(names)))}
    if (task := find_packed_task(directory.root)) and (task.is_multiclass or task.name != labelling.task_name):
        features = features.assign(target="")  # only `index.csv` tells what these numbers mean
    stored = read_cell_source("records", features, [first_index[name] for name in names], labelling)
    stored.rows.loc[features["target"] == "", "error"] = ""  # a record with no target is a test image

    # Kaggle keeps the competition's tables one directory above its records.
    parent = directory.root.resolve().parent
    nearby = directory.tables or [path for name in ("train.csv", "test.csv") if (path := parent / name).is_file()]
    selected = select_tables(given or nearby, overrides, names, bool(given))
    if given and not selected.tables and selected.unmatched:
        raise _build_unmatched_error(selected.unmatched[0], directory.root)
    unique_names = [name if first_index[name] == index else "" for index, name in enumerate(names)]
    sources = [read_table_source(table, directory.root, unique_names, True, labelling) for table in selected.tables]
    # A table may describe more shards than are here.
    sources = [
        replace(source, rows=source.rows[source.rows.image_index != NOT_FOUND].assign(held_out=False))
        for source in sorted(sources, key=lambda source: source.is_fallback)
    ]
    return [
        *sources,
        replace(stored, is_fallback=True),
        *_read_supplements(selected.supplements, directory.root, unique_names),
    ]
