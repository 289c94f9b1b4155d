"""The columns of a prediction, and the rule that an out-of-distribution image gets no call."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tfmel.config.task import Task
from tfmel.inference.scores import RunScores
from tfmel.metrics.decisions import DecisionRules
from tfmel.utils.errors import UserError


@dataclass(frozen=True)
class OutputOptions:
    """The flags of `predict` that select its columns."""

    calibrate: bool = False
    sensitivity: float | None = None
    threshold: float | None = None
    details: bool = True

    @property
    def needs_rules(self) -> bool:
        return self.calibrate or self.sensitivity is not None

    def check(self, task: Task, rules: DecisionRules | None) -> None:
        """Raise `UserError` unless the options are valid for a run with `task` and `rules`."""
        if self.sensitivity is not None and self.threshold is not None:
            raise UserError("--sensitivity and --threshold each set the threshold. Give one of them")
        if self.sensitivity is not None and not 0 < self.sensitivity <= 1:
            raise UserError(f"--sensitivity must be above 0 and at most 1, such as 0.95, not {self.sensitivity:g}")
        if self.threshold is not None and not 0 <= self.threshold <= 1:
            raise UserError(f"--threshold must be from 0 to 1, not {self.threshold:g}")
        if task.is_multiclass and (self.sensitivity, self.threshold) != (None, None):
            raise UserError("--sensitivity and --threshold need two classes. Here `target` names the likeliest class")
        if self.needs_rules and rules is None:
            raise UserError(
                "This model has no out-of-fold scores, which --calibrate and --sensitivity need. Use --threshold"
            )


def build_result_columns(
    names: Sequence[str], result: RunScores, task: Task, options: OutputOptions, rules: DecisionRules | None
) -> dict[str, Any]:
    """Return the columns for the images `names`, after `options.check`. A missing value is None, or NaN in floats."""
    scores = rules.calibrate(result.scores) if rules and options.calibrate else result.scores
    columns: dict[str, Any] = {"image_name": names, **task.format_scores(scores, "target")}
    if task.is_multiclass:  # calibration to the prevalence would make the predicted class favour the common ones
        columns["target"] = task.format_scores(result.scores, "target")["target"]
    is_ood = np.zeros(len(names), bool) if result.is_ood is None else result.is_ood
    if rules and options.sensitivity is not None:
        is_flagged = result.scores >= rules.find_threshold(options.sensitivity)
        columns["flagged"] = np.where(is_ood, None, is_flagged.astype(int))  # type: ignore[call-overload]
    elif options.threshold is not None:
        columns["flagged"] = np.where(is_ood, None, (scores >= options.threshold).astype(int))  # type: ignore[call-overload]
    if options.details:
        if task.is_multiclass:  # its `target` is a call. A plain submission keeps it, to stay complete
            columns["target"][is_ood] = None
        columns["fold_std"] = result.fold_std
        columns["ood_score"] = np.full(len(names), np.nan) if result.ood_scores is None else result.ood_scores
        columns["is_ood"] = np.full(len(names), None) if result.is_ood is None else is_ood
    return columns
