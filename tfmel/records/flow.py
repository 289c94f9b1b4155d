"""The counts that a paper reports about a data set: the flow of images, and the cohort. They name no one."""

from collections.abc import Mapping
from enum import StrEnum
from typing import Any

import pandas as pd

from tfmel.config.categories import SEXES, SITE, SITES
from tfmel.config.task import Task
from tfmel.records.layout import SPLITS


class Exclusion(StrEnum):
    """The reasons for which `pack` leaves out an image, in the order in which they apply."""

    DUPLICATE = "repeat of another image"
    UNLISTED = "not listed in a table"
    NO_FILE = "image file not found"
    INVALID_LABEL = "missing or invalid label"
    CONFLICTING_LABELS = "conflicting labels"
    INDETERMINATE = "indeterminate diagnosis"
    RARE_CLASS = "class with too few images"
    UNREADABLE = "unreadable image"
    NO_FOLD = "no value in the fold column"
    CROSS_FOLD = "patient, lesion or duplicate in another fold"


def _count_categories(values: pd.Series, categories: tuple[str, ...]) -> dict[str, int]:
    counts = values.value_counts()
    return {name or "missing": int(counts.get(name, 0)) for name in (*categories, "")}


def _summarize_rows(rows: pd.DataFrame) -> dict[str, Any]:
    # Lesion numbers may restart for each patient.
    lesions = rows[rows.lesion_id != ""].drop_duplicates(["patient_id", "lesion_id"])
    ages = rows.age_approx.dropna()
    quartiles = {"median": 0.5, "q1": 0.25, "q3": 0.75}
    return {
        "images": len(rows),
        "patients": rows.patient_id[rows.patient_id != ""].nunique() or None,
        "lesions": len(lesions) or None,
        "age": {name: float(ages.quantile(level)) if len(ages) else None for name, level in quartiles.items()}
        | {"missing": len(rows) - len(ages)},
        "sex": _count_categories(rows.sex, SEXES),
        "site": _count_categories(rows[SITE], SITES),
    }


def summarize_cohort(index: pd.DataFrame, task: Task) -> list[dict[str, Any]]:
    """Return the size, age, sex and site of each split of `index` (`class` None), and of each class within it."""
    index, cohort = index[["split", "target", "patient_id", "lesion_id", "age_approx", "sex", SITE]], []
    for split in SPLITS:
        if len(rows := index[index.split == split]):
            parts = [(None, rows), *((task.classes[int(target)], part) for target, part in rows.groupby("target"))]
            cohort += [{"split": split, "class": name} | _summarize_rows(part) for name, part in parts]
    return cohort


def summarize_flow(index: pd.DataFrame, task: Task, excluded_counts: Mapping[Exclusion, int]) -> dict[str, Any]:
    """Return the number of images read, excluded for each reason and kept in `index`, with the cohort."""
    excluded = {reason.value: int(count) for reason in Exclusion if (count := excluded_counts.get(reason))}
    read_count = len(index) + sum(excluded.values())
    return {"read": read_count, "excluded": excluded, "kept": len(index), "cohort": summarize_cohort(index, task)}
