"""Settling the labels that one row does not determine, from the other rows of its image and of its table."""

import numpy as np
import pandas as pd

from tfmel.datasets.labelling import Labelling
from tfmel.datasets.labels import LabelStatus
from tfmel.utils.errors import format_count, format_list
from tfmel.utils.logs import logger

# By task: what a table's target column turned out to mean, and the error of a row that has nothing else.
CONTRADICTED_COLUMN_MESSAGES = {
    "melanoma": (
        "marks other cancers as positive too. The target is 1 only for a diagnosis of melanoma",
        "a cancer with no recognised diagnosis, among cancers of several kinds",
    ),
    "malignancy": (
        "marks only melanomas as positive. The target is 1 for the other cancers too",
        "not melanoma, with no recognised diagnosis, among other cancers",
    ),
}


def reconcile_labels(rows: pd.DataFrame, labelling: Labelling) -> pd.DataFrame:
    """Return `rows` with each `LabelStatus` settled, and without the images of indeterminate diagnosis."""

    def has_row(is_selected: pd.Series) -> pd.Series:
        return rows.image_index.isin(rows.image_index[is_selected & (rows.image_index >= 0)])

    def clear_labels(is_selected: pd.Series) -> None:
        rows.loc[is_selected, ["target", "diagnosis", "label_status"]] = [np.nan, "", LabelStatus.FINAL]

    rows = rows.copy()
    clear_labels(rows.is_fallback & has_row(~rows.is_fallback & rows.target.notna()))
    is_assumed = rows.label_status == LabelStatus.ASSUMED
    is_other_cancer = rows.label_status.isin([LabelStatus.OTHER_CANCER, LabelStatus.CONTRADICTS_COLUMN])
    has_target_conflict = (
        is_assumed & has_row(is_other_cancer) & ~rows.duplicated(["image_index", "origin"], keep=False)
    )
    is_contradicted = rows.origin.isin(
        rows.origin[has_target_conflict | (rows.label_status == LabelStatus.CONTRADICTS_COLUMN)]
    )
    if is_contradicted.any():
        meaning, error = CONTRADICTED_COLUMN_MESSAGES[labelling.task_name]
        for origin in rows.origin[is_contradicted].unique():
            logger.info(f"{origin} {meaning}")
        is_unspecified = is_assumed & is_contradicted
        clear_labels(is_unspecified)
        rows.loc[is_unspecified, ["error", "label_status"]] = [error, LabelStatus.UNDETERMINED]

    has_target = has_row(rows.target.notna())
    is_missing = rows.label_status == LabelStatus.MISSING
    is_labelled_elsewhere = (is_missing | (rows.label_status == LabelStatus.UNDETERMINED)) & has_target
    rows.loc[
        (is_labelled_elsewhere | (is_missing & (rows.test | rows.held_out))) & (rows.image_index >= 0), "error"
    ] = ""
    is_indeterminate = has_row(rows.label_status == LabelStatus.INDETERMINATE) & ~has_target
    if is_indeterminate.any():
        names = rows.image_name[is_indeterminate & ~rows.image_index.duplicated()]
        logger.warning(
            f"Left out {format_count(len(names), 'image')} diagnosed as indeterminate, neither melanoma nor benign: "
            + format_list(names)
        )
    return rows[~is_indeterminate].copy()
