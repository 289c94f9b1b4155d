"""Combining the scores of images into those of lesions or patients."""

import numpy as np
import pandas as pd

from tfmel.utils.errors import UserError

UNITS = ("image", "lesion", "patient")


def has_unit_ids(rows: pd.DataFrame, unit: str) -> bool:
    """Return whether the lesion or the patient, as `unit` says, of any of `rows` is known."""
    return bool((rows[f"{unit}_index"] >= 0).any())


def assign_units(rows: pd.DataFrame, unit: str) -> np.ndarray:
    """Return the index of the lesion or patient of each of `rows`, in order of appearance.

    `rows` has `group`, `patient_index` and `lesion_index`, which are negative where unknown. An image of an unknown
    patient counts with the others of its lesion, and one of an unknown lesion alone.
    """
    patients, lesions = rows.patient_index.to_numpy(), rows.lesion_index.to_numpy()
    lesions = np.where(lesions < 0, -1 - np.arange(len(rows)), lesions)
    keys = [rows.group.to_numpy(), patients, lesions if unit == "lesion" else np.where(patients < 0, lesions, 0)]
    return rows.groupby(keys, sort=False).ngroup().to_numpy()


def aggregate_targets(rows: pd.DataFrame, unit: str, is_multiclass: bool) -> np.ndarray:
    """Return the target of each lesion or patient of `rows`, which is positive if any of its images is."""
    targets = rows.target.groupby(assign_units(rows, unit))
    if is_multiclass and (mixed_count := (targets.min() != targets.max()).sum()):
        hint = "--unit lesion" if unit == "patient" else "--unit image"
        raise UserError(f"--unit {unit} needs one class for each {unit}, and {mixed_count:,} have several. Use {hint}")
    return targets.max().to_numpy()


def aggregate_scores(rows: pd.DataFrame, scores: np.ndarray, unit: str) -> np.ndarray:
    """Return the mean of each lesion's `scores`, or each patient's highest such mean (multiclass: their mean)."""
    lesions = assign_units(rows, "lesion")
    table = pd.DataFrame(scores).groupby(lesions).mean()
    if unit == "patient":
        patients = assign_units(rows, "patient")[np.unique(lesions, return_index=True)[1]]
        table = table.groupby(patients).agg("mean" if scores.ndim == 2 else "max")
    return table.to_numpy().reshape(-1, *scores.shape[1:])
