"""The calibration and the thresholds that turn scores into probabilities and calls. Exports ship this module."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from tfmel.metrics.calibration import Calibration

MAX_THRESHOLD_COUNT = 1000
DEFAULT_SENSITIVITY = 0.9
REPORTED_SENSITIVITIES = (0.8, 0.9, 0.95, 0.99)


@dataclass(frozen=True)
class DecisionRules:
    """A calibration, and for a two-class task a threshold for every sensitivity. Both take uncalibrated scores."""

    calibration: Calibration
    thresholds: tuple[float, ...]  # descending; entry i has the sensitivity (i + 1) / len(thresholds)

    @classmethod
    def fit(cls, targets: np.ndarray, scores: np.ndarray) -> "DecisionRules":
        """Fit the rules to `scores` and their `targets`."""
        return cls(Calibration.fit(targets, scores), () if scores.ndim == 2 else list_thresholds(targets, scores))

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any]) -> "DecisionRules":
        """Invert `to_stored`."""
        return cls(Calibration.from_stored(stored), tuple(stored["thresholds"]))

    def to_stored(self) -> dict[str, Any]:
        """Return the rules as JSON values."""
        return self.calibration._asdict() | {"thresholds": list(self.thresholds)}

    def calibrate(self, scores: np.ndarray) -> np.ndarray:
        """Return `scores` as probabilities at the prevalence of the data that the rules were fitted on."""
        return self.calibration(scores)

    def find_threshold(self, sensitivity: float) -> float:
        """Return the highest threshold that reaches `sensitivity`. A score at or above it is flagged."""
        return select_threshold(self.thresholds, sensitivity)

    def summarize(self) -> dict[str, Any]:
        """Return the calibration and the thresholds of REPORTED_SENSITIVITIES, as an evaluation stores them."""
        sensitivities = REPORTED_SENSITIVITIES if self.thresholds else ()
        return self.calibration._asdict() | {
            "thresholds": {str(aim): self.find_threshold(aim) for aim in sensitivities}
        }


def list_thresholds(targets: np.ndarray, scores: np.ndarray) -> tuple[float, ...]:
    """Return the `scores` of the positive `targets` at evenly spaced sensitivities, as in `DecisionRules`."""
    descending = np.sort(scores[targets == 1])[::-1]
    count = min(len(descending), MAX_THRESHOLD_COUNT)
    return tuple(descending[(np.arange(1, count + 1) * len(descending) - 1) // max(count, 1)].tolist())


def select_threshold(thresholds: tuple[float, ...], sensitivity: float) -> float:
    """Return the first of `thresholds` that reaches `sensitivity`. Without any, everything is flagged."""
    return thresholds[max(math.ceil(sensitivity * len(thresholds) - 1e-9) - 1, 0)] if thresholds else -math.inf
