"""Dividing rows into subgroups by the values of a column."""

from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path

import numpy as np
import pandas as pd

from tfmel.artifacts.results import RunResults
from tfmel.datasets.class_names import sort_naturally, unify_spellings
from tfmel.datasets.discovery import normalize_name
from tfmel.datasets.ingestion import ingest_dataset
from tfmel.datasets.labelling import NO_LABELS
from tfmel.datasets.parsing import is_missing, parse_signed_number
from tfmel.datasets.standalone_tables import read_metadata_rows
from tfmel.datasets.table_files import TableSource, get_table_path
from tfmel.records.columns import FIXED_METADATA_NAMES, get_column, match_columns, normalize_header
from tfmel.records.layout import LOCKED, is_records_directory
from tfmel.records.record_set import read_records_index
from tfmel.utils.errors import UserError, format_count, format_list
from tfmel.utils.logs import logger

AGE_BANDS = {"under 40": 0, "40 to 54": 40, "55 to 69": 55, "70 and over": 70}
MAX_SUBGROUPS = 50
MAX_NUMERIC_CATEGORIES = 20  # a column with more distinct numbers is a measurement
MISSING_LABEL, OTHERS_LABEL, MIXED_LABEL = "not given", "all others", "several"
RECORDS_HINT = "Give their directory, or a table with the column, with --records"


def fill_missing_labels(labels: pd.Categorical, label: str) -> pd.Categorical:
    """Return `labels` with `label` where they have none, and only the categories in use."""
    labels = labels if label in labels.categories else labels.add_categories(label)
    return labels.fillna(label).remove_unused_categories()


def label_ages(ages: pd.Series) -> pd.Categorical:
    """Return the band of each of `ages`."""
    bands = pd.cut(ages.to_numpy(float), [*AGE_BANDS.values(), np.inf], right=False, labels=list(AGE_BANDS))
    return fill_missing_labels(bands, MISSING_LABEL)


def label_quartiles(numbers: np.ndarray) -> pd.Categorical:
    """Return the range that holds each of `numbers`, from among their quartiles."""
    edges = np.unique(np.nanquantile(numbers, [0.25, 0.5, 0.75], method="nearest"))
    texts = [f"{edge:.15g}" for edge in edges]
    names = [f"up to {texts[0]}", *(f"over {low} to {high}" for low, high in pairwise(texts)), f"over {texts[-1]}"]
    return fill_missing_labels(pd.cut(numbers, [-np.inf, *edges, np.inf], labels=names, ordered=False), MISSING_LABEL)


def label_values(cells: pd.Series | np.ndarray, is_categorical: bool = False) -> pd.Categorical:
    """Return the subgroup of each of the text `cells`: its value, or unless `is_categorical` a number's quartile."""
    codes, texts = pd.factorize(pd.Series(cells, dtype=object).fillna("").to_numpy())
    # "None" and -1 may be categories of their own.
    is_given = np.array([not is_missing(text) or text.lower() in ("none", "-1") for text in texts])
    if not is_categorical and is_given.sum() > MAX_NUMERIC_CATEGORIES:
        numbers = np.array(list(map(parse_signed_number, texts)))
        if np.isfinite(numbers[[not is_missing(text) for text in texts]]).all():
            return label_quartiles(numbers[codes])
    spellings = unify_spellings(texts[codes][is_given[codes]].tolist())
    values = pd.Series(np.array(list(map(spellings.get, texts)), object)[codes], dtype=object)
    names = sort_naturally(values.value_counts().index[:MAX_SUBGROUPS])
    values = values.where(values.isin(names) | values.isna(), OTHERS_LABEL)
    return fill_missing_labels(pd.Categorical(values, list(dict.fromkeys([*names, OTHERS_LABEL]))), MISSING_LABEL)


def label_column(table: pd.DataFrame, header: str) -> pd.Categorical:
    """Return the subgroup of each row of `table` by its column `header`."""
    if match_columns(table, header) == ["age_approx"]:
        return label_ages(table.age_approx)
    return label_values(get_column(table, header))


def merge_unit_labels(labels: pd.Categorical, units: np.ndarray) -> pd.Categorical:
    """Return the label that the rows of each of `units` share, or MIXED_LABEL."""
    codes = pd.Series(labels.codes).groupby(units)
    shared = pd.Categorical.from_codes(codes.min().where(codes.min() == codes.max(), -1), labels.categories)
    return fill_missing_labels(shared, MIXED_LABEL)


def read_source_rows(results: RunResults, records: TableSource | None) -> tuple[pd.DataFrame, Path]:
    """Return the rows and the path of `records`, or if that is None, of those that `results` was made from."""
    data, is_stored = results.summary["data"], records is None
    if is_stored and not (data.get("records") and (records := Path(data["records"])).exists()):
        cause = f"were at {records}, which is gone" if records else "are not known"
        raise UserError(f"--by reads the records of {results.path}, which {cause}. {RECORDS_HINT}")
    if not isinstance(records, Path) or not records.is_dir():
        return read_metadata_rows(records, None, NO_LABELS), get_table_path(records)
    if not is_records_directory(records):
        return ingest_dataset(records, labelling=NO_LABELS).table, records
    index, _, digest = read_records_index(records)
    if is_stored and results.kind in ("images", "evaluation") and digest != data.get("fingerprint", digest):
        raise UserError(f"{records} has been packed again since {results.path} was made. {RECORDS_HINT}")
    # A name is unique only within its split.
    scored_split = LOCKED if data.get("is_locked") else "train"
    return index.sort_values("split", key=lambda splits: splits != scored_split, kind="stable"), records


def read_record_columns(
    results: RunResults, headers: Sequence[str], records: TableSource | None
) -> dict[str, pd.Categorical]:
    """Return the subgroup of each out-of-fold row of `results` by each of the `headers` of `read_source_rows`."""
    oof, stored_path = results.get_oof(), results.summary["data"].get("records")
    if records is None and not (stored_path and Path(stored_path).exists()):
        headers = [header for header in headers if normalize_header(header) not in (*FIXED_METADATA_NAMES, "source")]
    if not headers:
        return {}
    table, path = read_source_rows(results, records)
    for normalize in (str, normalize_name):
        positions = pd.Series(np.arange(len(table)), table.image_name.map(normalize).to_numpy())
        positions = positions[~positions.index.duplicated()].reindex(oof.image_name.map(normalize))
        if not (is_absent := positions.isna().to_numpy() & oof.main.to_numpy()).any():
            break
    if is_absent.sum() == oof.main.sum():
        raise UserError(f"{path} lists none of the images of {results.path}. {RECORDS_HINT}")
    if is_absent.any():
        logger.warning(
            f"{path} lacks {format_count(is_absent.sum(), 'image')} ({format_list(oof.image_name[is_absent], 3)}), "
            f"whose subgroup is {MISSING_LABEL!r}"
        )
    rows = table.reset_index(drop=True).reindex(positions.where(oof.main.to_numpy()).fillna(-1).astype(int))
    return {header: label_column(rows, header) for header in headers}
