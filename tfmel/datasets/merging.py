"""Merging the rows of several sources into one row for each image, collecting every error."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
import pandas as pd

from tfmel.datasets.discovery import normalize_name
from tfmel.datasets.labelling import Labelling
from tfmel.datasets.parsing import ISIC_ID_PATTERN, PATIENT_PATH_PATTERN
from tfmel.datasets.public_sets import VARIANT_NAME_PATTERN
from tfmel.datasets.reconciliation import reconcile_labels
from tfmel.datasets.rows import NUMBER_COLUMNS, TEXT_COLUMNS
from tfmel.datasets.sources import NOT_FOUND, SourceRows
from tfmel.datasets.table_columns import merge_table_columns
from tfmel.datasets.targets import convert_class_texts
from tfmel.imaging.names import build_unique_names, get_stem, strip_image_suffix
from tfmel.records.columns import format_cell, list_table_columns
from tfmel.records.flow import Exclusion
from tfmel.records.layout import LOCKED
from tfmel.utils.errors import format_list
from tfmel.utils.logs import logger


def _concatenate_sources(sources: Sequence[SourceRows]) -> pd.DataFrame:
    """Return the rows of all `sources`, with the `origin` and `line` that messages cite, in tfmel's columns."""
    labelled = pd.concat([source.rows.image_index[source.rows.target.notna()] for source in sources])
    labelled = labelled[labelled >= 0]
    parts, metadata_parts = [], []
    for source in sources:
        rows = source.rows.drop(columns=list_table_columns(source.rows))
        rows = rows.assign(origin=source.origin, line=source.rows.index if source.by_line else "")
        rows["is_repeat"] = rows.image_index.duplicated()
        rows["is_fallback"] = source.is_fallback
        if not source.is_labelled and rows.image_index.isin(labelled).any():
            metadata_parts.append(rows[rows.image_index != NOT_FOUND])  # it may cover more than the data set
        else:
            parts.append(rows)
    # Labelled tables go first, so that their order and their values win.
    return pd.concat([part for part in (*parts, *metadata_parts) if len(part)], ignore_index=True)


def _remove_invalid_rows(rows: pd.DataFrame) -> tuple[pd.DataFrame, list[str]]:
    """Return the `rows` of the images that no error rules out, and a message for each error."""
    messages = rows.error.mask(rows.image_index == NOT_FOUND, "no such image")
    is_unusable = messages != ""
    messages = messages.mask(rows.is_repeat & ~is_unusable, "repeats an earlier row")
    errors = [
        f"{row.origin}{f' line {row.line}' if row.line else ''}, {row.image_name}: {row.error}"
        for row in rows.assign(error=messages)[messages != ""].itertuples()
    ]
    return rows[~rows.image_index.isin(rows.image_index[is_unusable])].copy(), errors


def select_names(table_names: pd.Series, paths: list[str]) -> list[str]:
    """Return the file name of each of `paths`, or its entry in `table_names` if that is an id such as `H24/0101`."""
    is_id = table_names.map(lambda name: "/" in name and name == strip_image_suffix(name)).astype(bool)
    return np.where(is_id & ~table_names.duplicated(keep=False), table_names, build_unique_names(paths)).tolist()


def _assign_names(table: pd.DataFrame, images: Sequence[str]) -> pd.Series:
    """Return the name of each image of `table`, unique among the test images or among the others."""
    names = []
    for part in (table[table.split != "test"], table[table.split == "test"]):
        names += select_names(part.image_name, [images[index] for index in part.image_index])
    return pd.Series(names, dtype=object)


def _count_images(rows: pd.DataFrame) -> int:
    """Return the number of images that `rows` refer to, counting each name that matches no single file."""
    return rows.image_index[rows.image_index >= 0].nunique() + rows.image_name[rows.image_index < 0].nunique()


def merge_sources(
    sources: Sequence[SourceRows],
    images: Sequence[str],
    labelling: Labelling,
) -> tuple[pd.DataFrame, list[str], Counter[Exclusion]]:
    """Return one row for each usable image of `sources`, test images last, the errors, and the excluded counts.

    Args:
        sources: The rows to merge. For `multiclass`, `target` remains the name of the class.
        images: The paths that the column `image_index` indexes.
        labelling: The task that `sources` were read for.
    """
    excluded_counts: Counter[Exclusion] = Counter()
    listed = _concatenate_sources([source for source in sources if not source.is_supplement])
    reconciled = reconcile_labels(listed, labelling)
    rows, errors = _remove_invalid_rows(
        convert_class_texts(reconciled, labelling) if labelling.reads_class_names else reconciled
    )
    excluded_counts[Exclusion.INDETERMINATE] += _count_images(listed) - _count_images(reconciled)
    excluded_counts[Exclusion.NO_FILE] += _count_images(reconciled[reconciled.image_index < 0])
    excluded_counts[Exclusion.INVALID_LABEL] += _count_images(reconciled[reconciled.image_index >= 0]) - _count_images(
        rows
    )

    # The Archive's exports overlap: one ISIC name is one image, whichever directory holds it.
    stems = pd.Series([get_stem(images[index]) for index in rows.image_index], rows.index, dtype=object)
    first_index = rows.image_index.groupby(stems).transform("first")
    is_isic = stems.map(lambda stem: ISIC_ID_PATTERN.fullmatch(stem) is not None).astype(bool)
    has_target = rows.target.notna().groupby(rows.image_index).transform("any")
    is_same_role = has_target == has_target.groupby(stems).transform("first")
    merged_indices = np.arange(len(images))
    merged_indices[rows.image_index[is_isic & is_same_role]] = first_index[is_isic & is_same_role]
    image_count, rows["image_index"] = _count_images(rows), merged_indices[rows.image_index]
    excluded_counts[Exclusion.DUPLICATE] += image_count - _count_images(rows)

    is_conflicting = rows.groupby("image_index").target.transform("nunique") > 1
    for index, conflict in rows[is_conflicting].groupby("image_index"):
        targets = " and ".join(map(format_cell, sorted(conflict.target.dropna().unique())))
        errors.append(f"{images[index]}: labelled both {targets}, in {format_list(conflict.origin.unique())}")
        excluded_counts[Exclusion.CONFLICTING_LABELS] += 1
    rows = rows[~is_conflicting]

    known = rows.assign(**{name: rows[name].where(rows[name] != "") for name in TEXT_COLUMNS})
    groups = known.groupby("image_index", sort=False)
    table = groups[[*TEXT_COLUMNS, *NUMBER_COLUMNS, "source", "image_name"]].first()
    table[TEXT_COLUMNS] = table[TEXT_COLUMNS].astype(object).where(table[TEXT_COLUMNS].notna(), "")
    table["diagnosis"] = table.diagnosis.mask((table.diagnosis == "") & table.target.notna(), "unknown")
    is_test = table.target.isna() | groups.test.any()
    is_held_out = groups.held_out.all()
    if (~is_test & ~is_held_out).any():  # a labelled test set beside a training set stays a test set
        is_test |= is_held_out
    table["split"] = np.where(is_test, "test", np.where(groups.locked.any(), LOCKED, "train"))
    table = table.sort_values("split", key=lambda split: split == "test", kind="stable").reset_index()
    table["image_name"] = _assign_names(table, images)
    originals = [match[1] if (match := VARIANT_NAME_PATTERN.match(get_stem(name))) else "" for name in table.image_name]
    table["lesion_id"] = table.lesion_id.where(table.lesion_id != "", pd.Series(originals, dtype=object))

    if (table.patient_id == "").all():  # directories or files may be named after patients, as in patient_12/a.jpg
        matches = (PATIENT_PATH_PATTERN.search(images[index]) for index in table.image_index.tolist())
        table["patient_id"] = pd.Series([match[0] if match else "" for match in matches], dtype=object)

    is_duplicate = ((table.fold == "-1") | (table.tfrecord == "-1")) & (table.split == "train")
    if is_duplicate.any():
        logger.warning(f"Left out {is_duplicate.sum():,} images that the table marks with fold -1")
    excluded_counts[Exclusion.DUPLICATE] += int(is_duplicate.sum())
    table = table[~is_duplicate].reset_index(drop=True)
    # Labelled tables go first, so that their columns keep their headers.
    parts = [
        source.rows[source.rows.image_index >= 0] for source in sorted(sources, key=lambda item: not item.is_labelled)
    ]
    parts = [part.assign(image_index=merged_indices[part.image_index.to_numpy(int)]) for part in parts]
    return pd.concat([table, merge_table_columns(parts, table.image_index)], axis=1), errors, excluded_counts


def list_unlisted(sources: Sequence[SourceRows], images: Sequence[str]) -> list[str]:
    """Return the `images` that no source lists. Another format of a listed image does not count."""
    indices = {
        index
        for source in sources
        if not source.is_supplement
        for index in source.rows.image_index.tolist()
        if index >= 0
    }
    if len(indices) == len(images):
        return []
    listed = {normalize_name(images[index]) for index in indices}
    return [image for image in images if normalize_name(image) not in listed]
