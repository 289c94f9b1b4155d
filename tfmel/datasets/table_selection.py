"""Choosing the tables that describe a source's images, and joining those that describe its lesions or patients."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import compress
from pathlib import Path

import pandas as pd

from tfmel.datasets.discovery import get_parent_name, list_name_keys, normalize_name
from tfmel.datasets.headers import HEADERS, SCORE_HEADERS, list_headers, normalize_header
from tfmel.datasets.labels import find_diagnosis_headers, find_one_hot_columns, infer_label_column, is_labelled
from tfmel.datasets.parsing import parse_identifier, parse_number, split_words
from tfmel.datasets.rows import map_unique
from tfmel.datasets.table_files import SEPARATORS, UNSUPPORTED_TABLE_SUFFIXES, TableSource, get_table_path
from tfmel.datasets.tables import NUMBER_PATTERN, NamePredicate, Table, read_tables
from tfmel.utils.errors import UserError, format_list
from tfmel.utils.logs import logger

LABEL_FILE_PATTERN = re.compile("label|truth|meta|train", re.IGNORECASE)
KEY_HEADER_PATTERN = re.compile(r"(id|key|number|num|code)$|accession|specimen|biopsy|^(visit|encounter|sample)$")
MIN_PATIENT_AGREEMENT = 0.75


@dataclass
class SelectedTables:
    """The tables of a source."""

    tables: list[Table] = field(default_factory=list)  # those that name images
    unmatched: list[Table] = field(default_factory=list)  # those that name none
    supplements: list[Table] = field(default_factory=list)  # those that only add columns to the images of `tables`
    errors: list[UserError] = field(default_factory=list)  # of unreadable files that may hold labels


def is_prediction_table(table: Table) -> bool:
    """Return whether `table` holds predictions or a submission's placeholders, and not labels."""
    words = split_words(table.path.stem)
    is_submission = any(word.endswith(("submission", "submissions")) for word in words)
    if is_submission and (len(table.cells.columns) <= 2 or "sample" in words):
        return True
    if (is_submission or "oof" in words) and any(header in table.cells for header in SCORE_HEADERS):
        return True
    if LABEL_FILE_PATTERN.search(table.path.stem) or find_diagnosis_headers(table):
        return False
    targets = map_unique(table.get_role_column("target"), parse_number, float)
    return bool(targets.between(0, 1, inclusive="neither").mean() > 0.5)


def _may_describe_images(path: Path, is_image_name: NamePredicate) -> bool:
    """Return whether the unreadable text file at `path` names an image, or has headers for a key and a label."""
    text = path.read_bytes().replace(b"\0", b"").decode("ascii", "ignore")
    cells = {cell.strip('" ') for cell in re.split(f"[{SEPARATORS}\r\n]", text)}
    headers = set(map(normalize_header, cells))
    has_key, has_label = (
        any(headers.intersection(list_headers(role, {})) for role in roles)
        for roles in (("name", "lesion", "patient"), ("target", "diagnosis", "malignancy"))
    )
    return (has_key and has_label) or any(not NUMBER_PATTERN.fullmatch(cell) and is_image_name(cell) for cell in cells)


def _normalize_key(text: str) -> str:
    return re.sub(r"^0+(?=\d)", "", parse_identifier(text).lower())


def _list_join_keys(image_table: Table, keyed_table: Table) -> list[tuple[str | None, str | None]]:
    """Return the pairs of headers that may join the two tables, the most specific first."""
    # In a database export, lesion_id refers to the id of lesions.csv, and each table numbers its own rows.
    entity_names = split_words(f"{keyed_table.path.stem} {keyed_table.detail}")
    foreign_keys = [header for name in entity_names if (header := f"{name.removesuffix('s')}id") in image_table.cells]
    has_foreign_key = any(header != "id" and header.endswith("id") for header in image_table.cells)
    is_row_number = has_foreign_key and image_table.get_column("id").tolist() == [
        str(number + 1) for number in range(len(image_table.cells))
    ]
    patient_header = keyed_table.find_header("patient")
    shared_headers = [header for header in keyed_table.cells if KEY_HEADER_PATTERN.search(header)]
    return [
        (image_table.find_header("lesion"), keyed_table.find_header("lesion")),
        *((header, "id") for header in foreign_keys if header not in keyed_table.cells and "id" in keyed_table.cells),
        *((header, header) for header in shared_headers if header not in ("id", patient_header)),
        *([("id", "id")] if "id" in shared_headers and not is_row_number else []),
        (image_table.find_header("patient"), patient_header),
    ]


def _have_different_patients(image_table: Table, patient_cells: pd.Series) -> bool:
    """Return whether the joined `patient_cells` contradict the patient ids of `image_table`."""
    own, joined = (
        map_unique(cells, _normalize_key) for cells in (image_table.get_role_column("patient"), patient_cells)
    )
    is_comparable = (own != "") & (joined != "") & joined.isin(own)
    return bool((own == joined)[is_comparable].mean() < MIN_PATIENT_AGREEMENT)


def join_table(image_table: Table, keyed_table: Table) -> Table | None:
    """Return the cells of `keyed_table` for each row of `image_table`, or None if they share no unique key."""
    for image_header, keyed_header in _list_join_keys(image_table, keyed_table):
        if not image_header or not keyed_header or image_header not in image_table.cells:
            continue
        image_keys = map_unique(image_table.get_column(image_header), _normalize_key)
        keys = map_unique(keyed_table.get_column(keyed_header), _normalize_key)
        if not keys[keys != ""].is_unique or not image_keys.isin(keys[keys != ""]).any():
            continue
        cells, raw_cells = (
            frame.set_axis(keys)[(keys != "").to_numpy()].reindex(image_keys, fill_value="").set_axis(image_keys.index)
            for frame in (keyed_table.cells, keyed_table.raw_cells)
        )
        if _have_different_patients(image_table, replace(keyed_table, cells=cells).get_role_column("patient")):
            continue
        dropped = keyed_table.find_headers("name")
        lesion_counts = image_table.get_role_column("lesion").groupby(image_keys).nunique()
        if (
            is_labelled(keyed_table)
            and (
                keyed_header == keyed_table.find_header("patient") or image_header == image_table.find_header("patient")
            )
            and (is_labelled(image_table) or (lesion_counts > 1).any())
        ):  # a patient's diagnosis is not that of each lesion
            dropped += [*keyed_table.find_headers("target"), *keyed_table.find_headers("malignancy")]
            dropped += [*find_diagnosis_headers(keyed_table), *find_one_hot_columns(keyed_table)]
            if keyed_table.is_overridden("target"):  # the user has named a patient's attribute as the target
                dropped.remove(keyed_table.find_headers("target")[0])
            else:
                logger.warning(f"{keyed_table.path.name} has one row for each patient, so its labels are not used")
        cells = cells.drop(columns=dropped)
        for role in ("name", "split"):
            if header := image_table.find_header(role):
                cells[header] = image_table.get_column(header)
        inferred = {**keyed_table.inferred, "name": image_table.find_header("name") or ""}
        detail = f"{image_table.detail} (joined with {keyed_table.path.name}{keyed_table.detail})"
        return replace(image_table, cells=cells, inferred=inferred, detail=detail, raw_cells=raw_cells)
    return None


def _list_directory_tables(keyed_table: Table, images: Sequence[str]) -> list[Table]:
    """Return a table that gives each of `images` its directory's name as the key of `keyed_table`, if it has a key."""
    header = keyed_table.find_header("lesion") or keyed_table.find_header("patient")
    if header is None or keyed_table.find_header("name") not in (None, "id"):
        return []
    cells = pd.DataFrame({"imagename": images, header: list(map(get_parent_name, images))}, dtype=object)
    return [Table(keyed_table.path, cells.set_axis(range(1, len(images) + 1)), keyed_table.overrides)]


def _join_unmatched_tables(selected: SelectedTables, images: Sequence[str]) -> None:
    """Move each unmatched table of `selected` that joins its tables, directly or through another, to those."""
    partners = list(selected.tables)
    while True:
        table_count, unmatched = len(selected.tables), []
        for table in selected.unmatched:
            candidates = partners or _list_directory_tables(table, images)
            joined = list(filter(None, (join_table(partner, table) for partner in candidates)))
            selected.tables += joined
            unmatched += [] if joined else [table]
        selected.unmatched, partners = unmatched, selected.tables[table_count:]
        if not partners:
            return


def _has_one_row_per_image(table: Table, is_image_name: NamePredicate) -> bool:
    """Return whether `table` names each image once, and in one column only."""
    others = (column for header, column in table.sample_columns() if header != table.find_header("name"))
    has_pairs = any(
        sum(not NUMBER_PATTERN.fullmatch(cell) and is_image_name(cell) for cell in column) > len(column) / 2
        for column in others
    )
    return table.get_role_column("name").is_unique and not has_pairs


def check_overrides(tables: Sequence[Table], overrides: Mapping[str, str]) -> None:
    """Raise `UserError` if a header in `overrides` is in none of `tables`."""
    for role, header in overrides.items():
        if not any(table.is_overridden(role) for table in tables):
            headers = format_list(sorted({header for table in tables for header in table.cells}), 20)
            raise UserError(f"--{role}-column: no table has a column {header!r}. Their columns are: {headers}")


def select_tables(
    sources: Sequence[TableSource], overrides: Mapping[str, str], images: Sequence[str], are_given: bool
) -> SelectedTables:
    """Read the table files of a source.

    Args:
        sources: The table files or DataFrames.
        overrides: Headers by role, from the user's flags.
        images: The paths or names of the source's images.
        are_given: Whether the user named `sources`, so that none may be passed over.
    """
    keys = set(map(normalize_name, images)) - {""} if sources else set()

    def is_image_name(name: str) -> bool:
        return not keys.isdisjoint(list_name_keys(name))

    selected, tables = SelectedTables(), []
    for source in sources:
        path = get_table_path(source)
        if source is path and not path.is_file():
            raise UserError(f"No table at {path}. Check the path given to --labels")
        try:
            tables += read_tables(source, overrides, is_image_name)
        except UserError as error:
            is_text = path.suffix.lower() not in (".xlsx", *UNSUPPORTED_TABLE_SUFFIXES)
            if are_given or (is_text and _may_describe_images(path, is_image_name)):
                raise
            logger.warning(f"Not used: {error}")
            selected.errors += [] if is_text else [error]
    check_overrides(tables, overrides)

    for table in tables:
        if not are_given and not table.is_overridden("target") and is_prediction_table(table):
            logger.info(f"{table.path.name}{table.detail} holds predictions or placeholders, so it is not used")
        elif table.find_header("name") and any(map(is_image_name, table.get_role_column("name"))):
            selected.tables.append(table)
        elif len(table.cells):
            selected.unmatched.append(table)
    _join_unmatched_tables(selected, images)
    selected.tables = list(map(infer_label_column, selected.tables))
    # A list of names under an unknown header, such as ISIC 2020's duplicate pairs, adds no images to another table.
    is_informative = [
        "name" not in table.inferred or is_labelled(table) or any(map(table.find_header, HEADERS.keys() - {"name"}))
        for table in selected.tables
    ]
    if any(is_informative):
        others = (table for table, is_kept in zip(selected.tables, is_informative, strict=True) if not is_kept)
        selected.supplements = [table for table in others if _has_one_row_per_image(table, is_image_name)]
        selected.tables = list(compress(selected.tables, is_informative))
    return selected
