"""The labels of the task `malignancy`: 1 for any skin cancer."""

import math
from collections.abc import Sequence

from tfmel.datasets.labels import Label, LabelCells, LabelStatus, get_target_diagnosis, parse_indicator
from tfmel.datasets.ontology import Diagnosis, combine_diagnoses, find_diagnosis
from tfmel.datasets.parsing import is_missing, parse_boolean
from tfmel.datasets.tables import Table


def resolve_malignancy(cells: LabelCells, is_melanoma_column: bool) -> Label:
    """Return the label of one row. `is_melanoma_column` says that the header of its target column names melanoma."""
    target_value, malignancy_value = parse_indicator(cells.target), parse_boolean(cells.malignancy)
    if math.isnan(target_value) and not is_missing(cells.target) and not find_diagnosis(cells.target):
        return Label(math.nan, "", LabelStatus.INVALID, f"no recognised label ({cells.describe()})")
    texts = [*cells.diagnoses, cells.target * math.isnan(target_value), cells.malignancy * math.isnan(malignancy_value)]
    texts = [text for text in texts if not is_missing(text)]
    diagnoses = list(filter(None, map(find_diagnosis, texts)))
    category = (combine_diagnoses(diagnoses) or Diagnosis()).category
    flags = {item.is_malignant for item in diagnoses} - {None}
    flags |= {bool(malignancy_value)} if malignancy_value >= 0 else set()
    # A target of 1 is a cancer whether the column means melanoma or any cancer. A target of 0 depends on which.
    flags |= {True} if target_value == 1 else set()
    if len(flags) > 1 or (target_value == 0 and any(item.is_melanoma for item in diagnoses)):
        return Label(math.nan, "", LabelStatus.INVALID, f"the label columns disagree ({cells.describe()})")
    if flags == {True}:
        if target_value == 0:
            return Label(1.0, category, LabelStatus.CONTRADICTS_COLUMN)
        category = category or "melanoma" * (target_value == 1 and is_melanoma_column)
        return Label(1.0, category, LabelStatus.FINAL if category == "melanoma" else LabelStatus.OTHER_CANCER)
    # As in ISIC 2024, actinic keratoses and other indeterminate lesions are not cancers.
    if flags or any(item.root == "Indeterminate" for item in diagnoses):
        return Label(0.0, category, LabelStatus.FINAL)
    if target_value == 0 and not is_melanoma_column:
        return Label(0.0, category, LabelStatus.ASSUMED)
    reason = "not known to be benign or malignant" if diagnoses or target_value == 0 else "no recognised label"
    status = LabelStatus.UNDETERMINED if texts or target_value == 0 else LabelStatus.MISSING
    return Label(math.nan, "", status, f"{reason} ({cells.describe()})")


def resolve_malignancy_labels(table: Table, rows: Sequence[LabelCells]) -> list[Label]:
    """Return the label of each of the distinct `rows` of `table`."""
    header_diagnosis = get_target_diagnosis(table)
    if not table.is_overridden("target"):
        return [resolve_malignancy(row, bool(header_diagnosis and header_diagnosis.is_melanoma)) for row in rows]
    labels = []
    for row in rows:  # the flag makes the column the target, whatever the diagnoses say
        label = resolve_malignancy(LabelCells(row.target, "", ()), False)
        if not math.isnan(float(label.target)):
            diagnosis = combine_diagnoses(filter(None, map(find_diagnosis, row.diagnoses))) or Diagnosis()
            label = Label(label.target, diagnosis.category or label.diagnosis, LabelStatus.FINAL)
        labels.append(label)
    return labels
