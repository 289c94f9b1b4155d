"""The statistics of a report."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from tfmel.ensembling.run_rules import fit_run_rules
from tfmel.metrics.calibration import (
    Calibration,
    calibrate_out_of_fold,
    compute_calibration_curve,
    compute_calibration_metrics,
    iterate_held_out_masks,
)
from tfmel.metrics.curves import ThresholdCurve
from tfmel.metrics.decisions import DEFAULT_SENSITIVITY, REPORTED_SENSITIVITIES, list_thresholds, select_threshold
from tfmel.metrics.diagnostic import (
    compute_confusion_matrix,
    compute_net_benefit,
    estimate_brier_score,
    estimate_multiclass_metrics,
    summarize_decisions,
)
from tfmel.metrics.intervals import ClusterBootstrap, Estimate, estimate_curve_metrics
from tfmel.reporting.cohort import Rows
from tfmel.reporting.scored_set import ScoredSet
from tfmel.utils.errors import format_count

MAX_CURVE_POINTS, RISK_COUNT = 2000, 100


class OperatingPoint(NamedTuple):
    """A threshold, and the rows that it flags."""

    target_sensitivity: float | None  # None for the user's own threshold
    threshold: float
    is_flagged: np.ndarray


def compute_held_out_flags(rows: pd.DataFrame, scores: np.ndarray) -> np.ndarray:
    """Return the flags of `scores` at each of REPORTED_SENSITIVITIES, by thresholds from the other folds of `rows`."""
    flags, targets = np.empty((len(REPORTED_SENSITIVITIES), len(rows)), bool), rows.target.to_numpy()
    for is_held_out in iterate_held_out_masks(rows):
        is_fitted = ~is_held_out & rows.main.to_numpy()
        thresholds = list_thresholds(targets[is_fitted], scores[is_fitted])
        flags[:, is_held_out] = [scores[is_held_out] >= select_threshold(thresholds, s) for s in REPORTED_SENSITIVITIES]
    return flags


def tabulate_curve(is_positive: np.ndarray, scores: np.ndarray) -> pd.DataFrame:
    """Return the ROC and precision-recall curves of `scores`, at up to MAX_CURVE_POINTS evenly spaced points."""
    curve = ThresholdCurve.from_scores(is_positive, scores)
    columns = {"sensitivity": curve.sensitivity, "specificity": curve.specificity, "ppv": curve.precision}
    table = pd.DataFrame({"threshold": curve.thresholds} | columns)
    if len(table) <= MAX_CURVE_POINTS:
        return table
    distances = curve.sensitivity + (1 - curve.specificity)
    return table.iloc[np.unique(np.searchsorted(distances, np.linspace(0, 2, MAX_CURVE_POINTS)))]


@dataclass(frozen=True)
class Findings:
    """The statistics of `scored`, each computed once. `threshold` is the user's, and precedes the fitted ones."""

    scored: ScoredSet
    threshold: float | None = None

    @cached_property
    def rows(self) -> pd.DataFrame:
        """The columns that assign the rows to folds, with numbers for the groups."""
        rows = self.scored.rows
        return rows[["target", "fold", "main"]].assign(group=pd.factorize(rows.group.to_numpy(), sort=True)[0])

    @cached_property
    def bootstrap(self) -> ClusterBootstrap:
        return ClusterBootstrap.from_groups(self.rows.group.to_numpy())

    @cached_property
    def predict_rules(self) -> Mapping[str, Any] | None:
        """The calibration and thresholds for new images, as `DecisionRules.summarize` gives them."""
        scored = self.scored
        if scored.results is None or scored.kind == "evaluation":
            return scored.fixed_rules
        rules = fit_run_rules(scored.results, unit=scored.unit)
        return rules.summarize() if rules else None

    @cached_property
    def operating_points(self) -> list[OperatingPoint]:
        scored, scores = self.scored, self.scored.scores
        if scored.task.is_multiclass:
            return []
        points = [] if self.threshold is None else [OperatingPoint(None, self.threshold, scores >= self.threshold)]
        if rules := scored.fixed_rules:
            fixed = rules["thresholds"].items()
            return points + [OperatingPoint(float(aim), threshold, scores >= threshold) for aim, threshold in fixed]
        is_main = self.rows.main.to_numpy()
        thresholds = list_thresholds(scored.targets[is_main], scores[is_main])
        return points + [
            OperatingPoint(aim, select_threshold(thresholds, aim), is_flagged)
            for aim, is_flagged in zip(REPORTED_SENSITIVITIES, compute_held_out_flags(self.rows, scores), strict=True)
        ]

    @cached_property
    def primary_point(self) -> OperatingPoint:
        """The operating point of the headline metrics and of the subgroups."""
        return next(point for point in self.operating_points if point.target_sensitivity in (None, DEFAULT_SENSITIVITY))

    @cached_property
    def probabilities(self) -> dict[str, np.ndarray]:
        """The scores as given, and calibrated without their own labels. Empty if they are not probabilities."""
        scores, rules = self.scored.scores, self.scored.fixed_rules
        if not self.has_probabilities:
            return {}
        calibrated = Calibration.from_stored(rules)(scores) if rules else calibrate_out_of_fold(self.rows, scores)
        return {"as scored": scores, "calibrated": calibrated}

    @cached_property
    def has_probabilities(self) -> bool:
        return self.scored.has_probabilities

    def summarize_rows(self, rows: np.ndarray) -> dict[str, Any]:
        """Return the counts and the metrics of the indices `rows`."""
        targets, scores, bootstrap = self.scored.targets[rows], self.scored.scores[rows], self.bootstrap[rows]
        if self.scored.task.is_multiclass:
            counts = {"count": len(rows), "classes": len(np.unique(targets))}
            return counts | estimate_multiclass_metrics(targets, scores, bootstrap)
        return {
            "count": len(rows),
            "positives": int(targets.sum()),
            **estimate_curve_metrics(targets == 1, scores, bootstrap),
            "brier": estimate_brier_score(targets, scores, bootstrap) if self.has_probabilities else Estimate(),
            **summarize_decisions(targets == 1, self.primary_point.is_flagged[rows], bootstrap),
        }

    @cached_property
    def overall(self) -> dict[str, Any]:
        summary, rows = self.summarize_rows(np.arange(len(self.rows))), self.scored.rows
        if "is_ood" in rows and self.scored.unit == "image":
            summary["ood_share"] = self.bootstrap.estimate_proportion(rows.is_ood.to_numpy(bool))
        return summary

    @property
    def metrics(self) -> dict[str, Estimate]:
        return {name: value for name, value in self.overall.items() if isinstance(value, Estimate)}

    @cached_property
    def subgroups(self) -> Rows:
        return [
            {"column": title, "value": name} | self.summarize_rows(np.flatnonzero(labels.codes == code))
            for title, labels in self.scored.subgroups.items()
            for code, name in enumerate(labels.categories)
        ]

    @cached_property
    def thresholds(self) -> Rows:
        """The results of each operating point. A run's also have the threshold that `predict` uses."""
        is_positive, rows = self.scored.targets == 1, []
        for aim, threshold, is_flagged in self.operating_points:
            row: dict[str, Any] = {"target_sensitivity": aim, "threshold": threshold}
            if self.predict_rules and not self.scored.fixed_rules:
                row["predict_threshold"] = self.predict_rules["thresholds"].get(str(aim))
            rows.append(row | summarize_decisions(is_positive, is_flagged, self.bootstrap))
        return rows

    @cached_property
    def classes(self) -> Rows:
        """For multiclass, the metrics of each class against the rest."""
        targets, scores, rows = self.scored.targets, self.scored.scores, []
        if not self.scored.task.is_multiclass:
            return []
        predictions = scores.argmax(axis=1)
        for index, name in enumerate(self.scored.task.classes):
            row = {"class": name, "count": int(np.sum(targets == index))}
            row |= estimate_curve_metrics(targets == index, scores[:, index], self.bootstrap)
            rows.append(row | summarize_decisions(targets == index, predictions == index, self.bootstrap))
        return rows

    @cached_property
    def confusion_matrix(self) -> np.ndarray:
        return compute_confusion_matrix(self.scored.targets, self.scored.scores)

    @cached_property
    def calibration(self) -> Rows:
        return [
            {"probabilities": name} | compute_calibration_metrics(self.scored.targets, probabilities)
            for name, probabilities in self.probabilities.items()
        ]

    @cached_property
    def curves(self) -> dict[str, pd.DataFrame]:
        """The `tabulate_curve` of the positive class, or of each class that has images."""
        task, targets, scores = self.scored.task, self.scored.targets, self.scored.scores
        if not task.is_multiclass:
            return {task.positive_class: tabulate_curve(targets == 1, scores)}
        return {task.classes[index]: tabulate_curve(targets == index, scores[:, index]) for index in np.unique(targets)}

    @cached_property
    def calibration_curves(self) -> dict[str, pd.DataFrame]:
        return {
            name: pd.DataFrame(compute_calibration_curve(self.scored.targets, probabilities))
            for name, probabilities in self.probabilities.items()
        }

    @cached_property
    def decision_curves(self) -> dict[str, pd.DataFrame]:
        """The net benefit of each of `probabilities`, and of flagging every row, up to a multiple of the prevalence."""
        if self.scored.task.is_multiclass or not self.probabilities:
            return {}
        is_positive = self.scored.targets == 1
        max_risk = np.clip(round(5 * is_positive.mean(), 1), 0.2, 0.9)
        risks = (np.arange(1, RISK_COUNT + 1) * max_risk / RISK_COUNT).round(6)
        return {
            name: pd.DataFrame({"risk": risks, "net_benefit": compute_net_benefit(is_positive, probabilities, risks)})
            for name, probabilities in (self.probabilities | {"flag all": np.ones(len(is_positive))}).items()
        }

    def describe_headline(self) -> str:
        """Return the main metrics as one line."""
        names = ("balanced_accuracy", "macro_auc") if self.scored.task.is_multiclass else ("auc",)
        texts = [
            f"{name.replace('_', ' ').replace('auc', 'AUC')} {value:.4f}"
            + f" ({low:.4f} to {high:.4f})" * (low <= high)
            for name in names
            for value, low, high in [self.overall[name]]
        ]
        return f"{format_count(len(self.rows), self.scored.unit)}: {', '.join(texts)}"

    def describe_rules(self) -> dict[str, Any] | None:
        """Return the content of `calibration.json`: the rules that `predict` applies, with their held-out results."""
        if not (rules := self.predict_rules) or self.scored.unit != "image":
            return None
        calibration = Calibration.from_stored(rules)
        points = [
            {
                "aim": row["target_sensitivity"],
                "threshold": (threshold := rules["thresholds"][str(row["target_sensitivity"])]),
                "calibrated_threshold": float(calibration(np.array(threshold))),
                "sensitivity": row["sensitivity"].value,
                "specificity": row["specificity"].value,
                "precision": row["tp"] / max(1, row["tp"] + row["fp"]),
                "flagged": (row["tp"] + row["fp"]) / len(self.rows),
            }
            for row in self.thresholds
            if row["target_sensitivity"]
        ]
        metrics = ({name: value for name, value in row.items() if name != "probabilities"} for row in self.calibration)
        held_out = dict(zip(("before", "after"), metrics, strict=False))
        return calibration._asdict() | {"held_out": held_out, "operating_points": points}
