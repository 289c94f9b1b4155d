"""Encoding metadata as features, for the network and the tabular model. Exports include it, so it needs only NumPy."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from tfmel.config.categories import SEXES, SITE, SITES
from tfmel.datasets.parsing import is_blank, is_missing, normalize_category, parse_boolean, parse_signed_number
from tfmel.records.columns import Columns, find_column, format_cell, match_columns
from tfmel.utils.errors import UserError, format_count, format_list
from tfmel.utils.logs import logger

MISSING = -1.0
AGE_SCALE = 90
SITE_COLUMNS = [f"site={site}" for site in SITES]
NETWORK_COLUMNS = ["sex", "age", "patient_images", "file_size", *SITE_COLUMNS]
# The table column that each standard feature is computed from, and how.
STANDARD_FEATURES = {
    "sex": ("sex", f"0 for {SEXES[0]}, 1 for {SEXES[1]}"),
    "age": ("age_approx", f"the age in years, divided by {AGE_SCALE}"),
    "patient_images": ("patient_images", "ln(1 + the number of the patient's images)"),
    "file_size": ("file_size", "ln(1 + the size of the original file in bytes)"),
    "width": ("width", "the width of the original in pixels"),
    "height": ("height", "the height of the original in pixels"),
    **{name: (SITE, f"1 if the site is {site}, else 0") for name, site in zip(SITE_COLUMNS, SITES, strict=True)},
}
DIGIT_GROUP_PATTERN = re.compile(r"(?<=\d)\s(?=\d{3}(?!\d))")
STORED_KEY = "metadata_encoder"


def parse_measurement(text: str, unit: str = "") -> float:
    """Return the number in `text`, which may end in `unit`: 1 or 0 for a boolean, and the bound of `<0.5`."""
    if (value := parse_boolean(text)) >= 0:
        return value
    return parse_signed_number(DIGIT_GROUP_PATTERN.sub("", text).removesuffix(unit).lstrip("<>≤≥~=").strip())


def map_cells(cells: Any, parse: Callable[[str], float]) -> np.ndarray:
    """Return `parse` of the text of each of `cells`, calling it once for each distinct text."""
    texts = list(map(format_cell, cells))
    values = {text: parse(text.strip()) for text in set(texts)}
    return np.array([values[text] for text in texts], float)


def count_rows(table: Columns) -> int:
    """Return the number of rows of `table`."""
    return next((len(table[name]) for name in table), 0)


def encode_standard_feature(table: Columns, name: str) -> np.ndarray:
    """Return the feature `name` of `STANDARD_FEATURES` for each row of `table`, with NaN where it is missing."""
    if (column := STANDARD_FEATURES[name][0]) not in table:
        return np.full(count_rows(table), np.nan)
    if name == "sex":
        return map_cells(table[column], lambda text: SEXES.index(text) if text in SEXES else math.nan)
    if column == SITE:
        return map_cells(table[column], lambda text: name == f"site={text}" if text else math.nan)
    values = np.asarray(table[column])
    values = values.astype(float) if values.dtype.kind in "fiu" else map_cells(values, parse_signed_number)
    return values / AGE_SCALE if name == "age" else values if name in ("width", "height") else np.log1p(values)


@dataclass(frozen=True)
class ColumnEncoder:
    """Maps one of `metadata_columns` to features from 0 to 1, or NaN.

    A number is interpolated between `quantiles`, which bounds outliers and removes its sign and scale. A category is
    one-hot, and missing if it is not one of `categories`. With a single category, as for a tick box, all else is 0.
    """

    name: str
    categories: tuple[str, ...] = ()
    quantiles: tuple[float, ...] = ()
    unit: str = ""  # followed every number in training

    def describe_features(self) -> dict[str, str]:
        """Return how each feature is computed, by its name."""
        if self.categories:
            return {f"{self.name}: {value}": f"1 if {self.name} is {value}, else 0" for value in self.categories}
        quantiles = ", ".join(f"{value:g}" for value in self.quantiles)
        return {
            f"{self.name}: rank": f"{self.name} interpolated from ({quantiles}) to evenly spaced values from 0 to 1"
        }

    def find_category_indices(self, cells: np.ndarray) -> np.ndarray:
        """Return the index in `categories` of each of `cells`: NaN if it is blank, and -1 if it is unknown."""
        indices = {normalize_category(value): index for index, value in enumerate(self.categories)}
        return map_cells(cells, lambda text: math.nan if is_blank(text) else indices.get(normalize_category(text), -1))

    def parse_number(self, text: str) -> float:
        """Return the number in the cell `text`, or NaN if it is missing. Raises `UserError` for any other text."""
        if math.isnan(value := parse_measurement(text, self.unit)) and not is_missing(text) and not is_blank(text):
            raise UserError(f"The column {self.name!r} holds numbers, and {text!r} is not one. Correct or clear it")
        return value

    def encode(self, table: Columns) -> np.ndarray:
        """Return the features of `table`, of shape (rows, features)."""
        if (cells := find_column(table, self.name)) is None:
            return np.full((count_rows(table), len(self.categories) or 1), np.nan)
        if not self.categories:
            levels = np.linspace(0, 1, len(self.quantiles))
            return np.interp(map_cells(cells, self.parse_number), self.quantiles, levels)[:, None]
        indices = self.find_category_indices(cells)[:, None]
        is_known = indices >= 0 if len(self.categories) > 1 else np.array([[cell is not None] for cell in cells], bool)
        return np.where(is_known.reshape(-1, 1), indices == np.arange(len(self.categories)), np.nan)


@dataclass(frozen=True)
class MetadataEncoder:
    """Maps table rows to features: those of `standard_features`, then those of `columns`."""

    standard_features: tuple[str, ...] = tuple(NETWORK_COLUMNS)
    columns: tuple[ColumnEncoder, ...] = ()
    digest: str = ""  # of the values that `columns` were fitted to

    @classmethod
    def from_stored(cls, parent: Mapping[str, Any]) -> "MetadataEncoder":
        """Return the encoder in `parent`, such as the `data` entry of a fold's manifest. The default is not stored."""
        if (stored := parent.get(STORED_KEY)) is None:
            return cls()
        columns = tuple(
            ColumnEncoder(
                column["name"], tuple(column["categories"]), tuple(column["quantiles"]), column.get("unit", "")
            )
            for column in stored["columns"]
        )
        return cls(tuple(stored["standard_features"]), columns, stored["digest"])

    def to_stored(self) -> dict[str, Any]:
        """Return the entry that `from_stored` reads, equal to what JSON gives back."""
        if self == MetadataEncoder():
            return {}
        columns = [
            asdict(column) | {"categories": list(column.categories), "quantiles": list(column.quantiles)}
            for column in self.columns
        ]
        stored = {"standard_features": list(self.standard_features), "columns": columns, "digest": self.digest}
        return {STORED_KEY: stored}

    @property
    def uses_standard_columns(self) -> bool:
        return bool(self.standard_features)

    @property
    def input_columns(self) -> list[str]:
        """The table columns that `encode` reads."""
        standard_columns = (STANDARD_FEATURES[name][0] for name in self.standard_features)
        return list(dict.fromkeys([*standard_columns, *(column.name for column in self.columns)]))

    @property
    def feature_names(self) -> list[str]:
        return [*self.standard_features, *(name for column in self.columns for name in column.describe_features())]

    def describe_features(self) -> dict[str, str]:
        """Return how each feature is computed, by its name."""
        descriptions = {name: STANDARD_FEATURES[name][1] for name in self.standard_features}
        return descriptions | {
            name: text for column in self.columns for name, text in column.describe_features().items()
        }

    def list_missing_columns(self, table: Columns) -> list[str]:
        """Return the names of the `columns` that `table` lacks."""
        return [column.name for column in self.columns if not match_columns(table, column.name)]

    def warn_about_unknown_categories(self, table: Columns) -> None:
        """Warn of the values in `table` that training never saw, or saw too rarely to learn."""
        for column in self.columns:
            if len(column.categories) > 1 and (cells := find_column(table, column.name)) is not None:
                unknown = cells[column.find_category_indices(cells) < 0]
                if len(unknown):
                    logger.warning(
                        f"{format_count(len(unknown), 'value')} of {column.name!r} that the model does not know, "
                        f"treated as missing: {format_list(map(repr, dict.fromkeys(unknown)), 3)}"
                    )

    def encode_features(self, table: Columns) -> np.ndarray:
        """Return the float32 features of `table`. Missing values are NaN, and all others are non-negative."""
        parts = [encode_standard_feature(table, name)[:, None] for name in self.standard_features]
        parts += [column.encode(table) for column in self.columns]
        return np.concatenate([np.zeros((count_rows(table), 0)), *parts], axis=1).astype("float32")

    def encode(self, table: Columns) -> np.ndarray:
        """Return the network's input: `encode_features(table)` with `MISSING` for missing values."""
        return np.nan_to_num(self.encode_features(table), nan=MISSING)
