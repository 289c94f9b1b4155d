"""Choosing the locked test set: whole groups of labelled images, at random or by the values of columns."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from tfmel.datasets.class_names import sort_naturally
from tfmel.datasets.parsing import normalize_category
from tfmel.datasets.rows import map_unique
from tfmel.records.columns import format_cell, get_column
from tfmel.records.layout import LOCKED
from tfmel.splits.stratification import UNASSIGNED, stratify_groups
from tfmel.utils.errors import UserError, format_count, format_list
from tfmel.utils.logs import logger

Conditions = str | Sequence[str] | Mapping[str, object]


@dataclass(frozen=True)
class LockedSelection:
    """The rule that selects the locked test set. By default it selects nothing."""

    fraction: float | None = None
    conditions: tuple[tuple[str, str], ...] = ()  # column and value

    @classmethod
    def from_options(cls, fraction: float | None, where: Conditions) -> "LockedSelection":
        """Validate `--test-fraction` and `--test-where`: `COLUMN=VALUE` texts, or values by column."""
        if isinstance(where, Mapping):
            lists = {name: value if isinstance(value, list | tuple) else [value] for name, value in where.items()}
            conditions = [(name, format_cell(value)) for name, values in lists.items() for value in values]
        else:
            texts = [where] if isinstance(where, str) else where
            if invalid := [text for text in texts if not text.partition("=")[0].strip() or "=" not in text]:
                raise UserError(f"--test-where takes COLUMN=VALUE, such as clinic=B, not {invalid[0]!r}")
            conditions = [(name.strip(), value.strip()) for name, _, value in (text.partition("=") for text in texts)]
        if fraction is not None and conditions:
            raise UserError("--test-fraction and --test-where each choose the test set. Give one of them")
        if fraction is not None and not 0 < fraction < 1:
            raise UserError(f"--test-fraction must be between 0 and 1, such as 0.2, not {fraction}")
        return cls(fraction, tuple(conditions))

    def describe(self) -> str | None:
        """Return the rule as text, or None if it selects nothing."""
        if self.fraction:
            return f"fraction {self.fraction:g}"
        return ", ".join(f"{column}={value}" for column, value in self.conditions) or None

    def match_rows(self, table: pd.DataFrame) -> np.ndarray:
        """Return whether each row of `table` is locked already, or is labelled and meets the conditions.

        A row must have one of the given values in each column that the conditions name.
        """
        is_labelled, is_locked = table.target.notna().to_numpy(), (table.split == LOCKED).to_numpy()
        if not self.conditions:
            return is_locked
        is_match = is_labelled
        for column in dict.fromkeys(column for column, _ in self.conditions):
            cells = pd.Series(get_column(table, column), dtype=object)
            keys = map_unique(cells, normalize_category)
            values = [value for name, value in self.conditions if name == column]
            for value in values:
                if not (keys[is_labelled] == normalize_category(value)).any():
                    choices = format_list(sort_naturally(set(cells[is_labelled]) - {""}), 20)
                    raise UserError(f"--test-where: no labelled image has {column}={value}. Its values are: {choices}")
            is_match = is_match & keys.isin(map(normalize_category, values)).to_numpy()
        if not is_match.any():
            raise UserError(f"--test-where: no labelled image has all of {self.describe()}. Remove a condition")
        return is_match | is_locked

    def select_rows(self, rows: pd.DataFrame, groups: np.ndarray, is_match: np.ndarray, seed: int) -> np.ndarray:
        """Return whether each of the labelled `rows` is locked.

        Args:
            rows: The images to divide.
            groups: The group of each, numbered from 0. A group is locked whole.
            is_match: The result of `match_rows` for each.
            seed: The seed of the random selection.
        """
        is_locked = np.isin(groups, groups[is_match])
        if (is_linked := is_locked & ~is_match).any():
            logger.warning(
                f"Also locked {format_count(is_linked.sum(), 'image')} of the same patient, lesion or duplicate as a "
                f"locked one: {format_list(rows.image_name[is_linked])}"
            )
        if self.fraction:
            predefined, shares = np.where(is_locked, 1, UNASSIGNED), (1 - self.fraction, self.fraction)
            is_locked = stratify_groups(groups, rows.target.to_numpy(int), predefined, shares, seed) == 1
        if self.describe() and (is_locked.all() or not is_locked.any()):
            flag = f"--test-fraction {self.fraction:g}" if self.fraction else f"--test-where {self.describe()}"
            raise UserError(
                f"{flag} locks {is_locked.sum():,} of the {len(rows):,} labelled images, once each patient's are kept "
                f"together. Select {'fewer' if is_locked.all() else 'more'}, so that both sets have images"
            )
        return is_locked


NO_SELECTION = LockedSelection()
