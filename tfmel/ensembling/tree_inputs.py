"""The inputs and the output correction of the tabular model. Exports include this module, so it needs only NumPy."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tfmel.datasets.metadata_encoder import SITE_COLUMNS, MetadataEncoder
from tfmel.ensembling.blend import compute_logits
from tfmel.metrics.probabilities import adjust_prevalence
from tfmel.records.columns import Columns


def expand_features(names: Iterable[str]) -> tuple[str, ...]:
    """Return the standard features that the `features` setting `names` stands for: `site` is one-hot."""
    return tuple(feature for name in names for feature in (SITE_COLUMNS if name == "site" else [name]))


@dataclass(frozen=True)
class TreeInputs:
    """What one fold's trees need beside themselves. It is stored in their attribute `tfmel`.

    `member_scores` are those of the stacked runs, each of shape (rows,) or (rows, classes).
    """

    encoder: MetadataEncoder
    odds_ratio: float | list[float]  # undoes the class weights; see `adjust_prevalence`
    member_weights: tuple[float, ...] = ()  # of the stacked runs' logits
    intercept: float = 0.0

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any]) -> "TreeInputs":
        """Invert `to_stored`. Format 1 names its `features` and has no encoder."""
        if "features" in stored:
            return cls(MetadataEncoder(expand_features(stored["features"])), stored["odds_ratio"])
        weights = tuple(stored.get("member_weights", ()))
        return cls(MetadataEncoder.from_stored(stored), stored["odds_ratio"], weights, stored.get("intercept", 0.0))

    def to_stored(self) -> dict[str, Any]:
        """Return the fields as JSON values."""
        stacking = {"member_weights": list(self.member_weights), "intercept": self.intercept}
        return self.encoder.to_stored() | {"odds_ratio": self.odds_ratio} | stacking

    def build_features(self, table: Columns) -> np.ndarray:
        """Return the float32 features of `table`. Missing values are NaN, which the trees handle natively."""
        return self.encoder.encode_features(table)

    def compute_base_margin(self, member_scores: Sequence[np.ndarray]) -> np.ndarray | None:
        """Return the weighted logits of `member_scores`, to which the trees add, or None if there are none.

        The trees never split on these scores. Those of their training rows come from models that saw the validation
        fold, and a tree could recover its labels from how they differ between similar rows.
        """
        if len(member_scores) != len(self.member_weights):
            raise ValueError(f"Expected the scores of {len(self.member_weights)} runs, got {len(member_scores)}")
        if not self.member_weights:
            return None
        logits = np.moveaxis(compute_logits(np.stack(member_scores, axis=1)), 1, -1)
        return logits @ self.member_weights + self.intercept - np.log(self.odds_ratio)

    def adjust_probabilities(self, probabilities: np.ndarray) -> np.ndarray:
        """Return the trees' `probabilities` at the training prevalence, or for multiclass at an equal prior."""
        return adjust_prevalence(probabilities.astype(float), self.odds_ratio)
