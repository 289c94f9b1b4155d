"""Fitting the encoding and the scaling of metadata to the training images."""

import re
from collections.abc import Collection, Sequence

import numpy as np
import pandas as pd

from tfmel.config.categories import SITE
from tfmel.config.schema import METADATA_EXTRAS, TrainConfig
from tfmel.config.task import Task
from tfmel.datasets.class_names import sort_naturally, unify_spellings
from tfmel.datasets.label_leaks import find_label_leak
from tfmel.datasets.metadata_encoder import NETWORK_COLUMNS, ColumnEncoder, MetadataEncoder, parse_measurement
from tfmel.datasets.parsing import is_blank, is_missing
from tfmel.datasets.rows import map_unique
from tfmel.records.columns import build_unknown_column_error, get_column, list_table_columns, match_columns
from tfmel.records.layout import INDEX_COLUMNS, ORIGINAL_SIZE_COLUMNS
from tfmel.utils.errors import UserError, format_list
from tfmel.utils.files import compute_digest

FIXED_METADATA_COLUMNS = ("sex", "age_approx", SITE, *ORIGINAL_SIZE_COLUMNS)
QUANTILE_COUNT = 33
MAX_CATEGORY_COUNT = 64
# A rarer category cannot be learnt, and storing it in a model could single out a patient.
MIN_CATEGORY_GROUP_COUNT = 3
MAX_CODE_COUNT = 12  # a column with text and more distinct numbers is a measurement, and not codes such as 1, 2, 3a
THOUSANDS_PATTERN = re.compile(r"-?[1-9]\d{0,2}[,.]\d{3}")
UNIT_PATTERN = re.compile(r"[<>≤≥~=\u2212-]?\s?[\d.,\s]+([^\W\d_]{1,12}[23²³]?|[%°]\w?)")
HINT = "Remove it from metadata_columns"


def add_patient_image_counts(table: pd.DataFrame) -> pd.DataFrame:
    """Return `table` with `patient_images`: the patient's image count within the row's source and split."""
    counts = table.groupby(["source", "split", "patient_id"]).patient_id.transform("size")
    return table.assign(patient_images=counts.where(table.patient_id != ""))


def _find_unit(cells: pd.Series) -> str:
    """Return the unit, such as `mm`, that follows a number in every one of `cells`, or the empty string."""
    matches = [UNIT_PATTERN.fullmatch(text) for text in cells.unique() if not is_missing(text) and not is_blank(text)]
    units = {match[1] if match else "" for match in matches}
    return units.pop() if len(units) == 1 else ""


def _parse_numbers(name: str, cells: pd.Series, unit: str) -> pd.Series | None:
    """Return the `cells` of the column `name` as numbers in `unit`, or None if they are categories."""
    numbers = map_unique(cells, lambda text: parse_measurement(text, unit), float)
    texts = [text for text in cells[numbers.isna()].unique() if not is_missing(text) and not is_blank(text)]
    if texts and numbers.nunique() > max(MAX_CODE_COUNT, len(texts)):
        raise UserError(
            f"The column {name!r} mixes numbers with text ({format_list(map(repr, texts), 3)}). "
            "Correct or clear those cells, and pack again"
        )
    separated = [text for text in cells[numbers.notna()].unique() if "," in text or "." in text]
    if (
        separated
        and all(map(THOUSANDS_PATTERN.fullmatch, separated))
        and (numbers[~cells.isin(separated)].abs() >= 100).any()
    ):
        raise UserError(
            f"In the column {name!r}, {separated[0]!r} may have a thousands separator or decimals. "
            "Write the numbers without thousands separators, or all with decimals, and pack again"
        )
    return None if texts or numbers.nunique() < 2 else numbers


def _select_categories(name: str, values: pd.Series, groups: pd.Series) -> tuple[str, ...]:
    """Return the most frequent of the `values` of the column `name`, counted by their `groups`."""
    counts = groups.groupby(values).nunique().sort_values(ascending=False, kind="stable")
    categories = counts.index[counts >= MIN_CATEGORY_GROUP_COUNT][:MAX_CATEGORY_COUNT]
    if values.nunique(dropna=False) < 2:
        raise UserError(f"The column {name!r} is blank, or the same for every training image. {HINT}")
    if categories.empty:
        raise UserError(
            f"The column {name!r} is an identifier or free text: no value occurs for {MIN_CATEGORY_GROUP_COUNT} "
            f"patients. {HINT}"
        )
    return tuple(sort_naturally(categories))


def fit_column_encoder(table: pd.DataFrame, name: str, task: Task) -> ColumnEncoder:
    """Return the encoder of the column `name` of the labelled rows `table`. Refuses one that reveals the target."""
    matches = match_columns([*INDEX_COLUMNS, *list_table_columns(table)], name)
    if not matches:
        raise build_unknown_column_error(table, name)
    if matches[0] in ("target", "diagnosis"):
        raise UserError(f"The column {name!r} gives the label away: it is the {matches[0]} itself. {HINT}")
    if matches[0] in INDEX_COLUMNS and matches[0] not in FIXED_METADATA_COLUMNS:
        raise UserError(f"The column {name!r} identifies images or their split, and says nothing of a lesion. {HINT}")
    rows = pd.DataFrame({"cell": pd.Series(get_column(table, name), table.index, object)})
    rows = rows.assign(target=table.target.astype(int), group=table.group).dropna()  # external records may lack it
    numbers = _parse_numbers(name, rows.cell, unit := _find_unit(rows.cell))
    if numbers is None:
        spellings = unify_spellings([text for text in rows.cell.tolist() if not is_blank(text)])
        rows["value"] = rows.cell.map(spellings).astype(object)
    else:
        rows["value"] = numbers
    if leak := find_label_leak(name, rows, task):
        raise UserError(f"The column {name!r} gives the label away: {leak}. {HINT}")
    if numbers is None:
        return ColumnEncoder(name, categories=_select_categories(name, rows.value, rows.group))
    quantiles = np.quantile(numbers.dropna(), np.linspace(0, 1, QUANTILE_COUNT), method="nearest")
    return ColumnEncoder(name, quantiles=tuple(np.unique(quantiles).tolist()), unit=unit)


def fit_metadata_encoder(
    table: pd.DataFrame, standard_features: Sequence[str], column_names: Sequence[str], task: Task
) -> MetadataEncoder:
    """Return the encoder of `standard_features` and of the columns `column_names` of the labelled rows `table`."""
    columns = tuple(fit_column_encoder(table, name, task) for name in dict.fromkeys(column_names))
    values = MetadataEncoder((), columns).encode(table)
    return MetadataEncoder(tuple(standard_features), columns, compute_digest([values.tobytes().hex()]) * bool(columns))


def fit_network_encoder(table: pd.DataFrame, config: TrainConfig, task: Task) -> MetadataEncoder:
    """Return the encoder of the metadata head of `config`, for the labelled rows `table`."""
    uses_standard_columns = config.metadata or not config.metadata_columns
    return fit_metadata_encoder(table, NETWORK_COLUMNS * uses_standard_columns, config.metadata_columns, task)


def fit_metadata_scaling(
    training_metadata: np.ndarray, extras: Collection[str], feature_names: Sequence[str] = NETWORK_COLUMNS
) -> dict[str, np.ndarray]:
    """Return the weights that standardize each column of `training_metadata`, whose names are `feature_names`.

    Constant columns, and those of `METADATA_EXTRAS` that are not in `extras`, get scale 0. The weights therefore
    determine which inputs affect a score, in predictions and exports alike.
    """
    is_enabled = [name not in METADATA_EXTRAS or name in extras for name in feature_names]
    known_values = pd.DataFrame(training_metadata, dtype=float).where((training_metadata >= 0) & is_enabled)
    std = known_values.std(ddof=0)
    scale = (1 / std.where(std > 1e-6)).fillna(0)
    return {
        "metadata.mean": known_values.mean().fillna(0).to_numpy("float32"),
        "metadata.scale": scale.to_numpy("float32"),
    }


def restore_extras_scaling(
    inherited: dict[str, np.ndarray], scaling: dict[str, np.ndarray], feature_names: Sequence[str] = NETWORK_COLUMNS
) -> dict[str, np.ndarray]:
    """Return a teacher's `inherited` weights with the student's `scaling` of the extras, which may differ."""
    is_extra = np.isin(feature_names, METADATA_EXTRAS)
    return inherited | {key: np.where(is_extra, values, inherited[key]) for key, values in scaling.items()}
