"""Deriving each row's target and diagnosis from the label columns of a table, for melanoma by default."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from enum import StrEnum
from typing import NamedTuple

import pandas as pd

from tfmel.datasets.headers import HEADERS, HIERARCHY_HEADERS, normalize_header
from tfmel.datasets.ontology import Diagnosis, combine_diagnoses, find_diagnosis, mentions_other_cancer
from tfmel.datasets.parsing import is_missing, parse_boolean, parse_number
from tfmel.datasets.public_sets import find_implicit_class
from tfmel.datasets.tables import Table
from tfmel.utils.errors import UserError, format_list

POSITIVE_MARKERS = ("x", "✓", "✔")
ONE_HOT_ALIASES = {"unk": "other"}  # ISIC 2019's class for none of the other diagnoses
# A column with a matching header may contain diagnoses, but not the ground truth.
NON_LABEL_HEADER_PATTERN = re.compile(
    r"pred|histor|previous|prior|past|family|suspect|differential|referr|model|guess|impression|provisional"
)
MIN_PARSEABLE_FRACTION = 0.5


class LabelStatus(StrEnum):
    """Whether a row determines its target. `reconcile_labels` resolves the others across rows and tables."""

    FINAL = "final"
    # A target with no diagnosis, where it matters whether its column means melanoma or any cancer.
    ASSUMED = "assumed"
    OTHER_CANCER = "other cancer"  # diagnosed with a lesion that is or may be a cancer, but not melanoma
    CONTRADICTS_COLUMN = "contradicts column"  # OTHER_CANCER in a row whose target column gives the opposite target
    UNDETERMINED = "undetermined"  # an error, unless another table labels the image
    MISSING = "missing"  # empty label cells: as UNDETERMINED, but valid in a test set
    INDETERMINATE = "indeterminate"  # diagnosed as neither melanoma nor benign
    INVALID = "invalid"


class Label(NamedTuple):
    """The label columns of one row."""

    target: float | str  # for `binary` and `multiclass`, the class as written
    diagnosis: str
    label_status: LabelStatus
    error: str = ""


class LabelCells(NamedTuple):
    """The label cells of one row. One-hot columns are decoded into `diagnoses`."""

    target: str
    malignancy: str
    diagnoses: Sequence[str]

    def describe(self) -> str:
        """Return the cells as one text, for a message."""
        return " ".join(filter(None, (self.target, self.malignancy, *self.diagnoses))) or "empty"


NO_LABEL = Label(math.nan, "", LabelStatus.FINAL)


def parse_indicator(text: str) -> float:
    """Return 1 or 0 if `text` is a boolean or a tick, and NaN otherwise."""
    return 1.0 if text.lower() in POSITIVE_MARKERS else parse_boolean(text)


def _is_class(diagnosis: Diagnosis) -> bool:
    """Return whether `diagnosis` is a lesion class, as opposed to an annotation such as a scar or a tattoo."""
    return bool(diagnosis.category) or diagnosis.name in ("Benign", "Malignant")


def find_one_hot_columns(table: Table) -> dict[str, Diagnosis]:
    """Map the header of each one-hot column of `table` to its diagnosis. Empty unless there are several."""
    columns = {}
    for header in table.cells.columns.unique():
        if diagnosis := find_diagnosis(ONE_HOT_ALIASES.get(header, header)):
            cells = table.get_column(header)
            if (
                cells.isin([text for text in cells.unique() if is_missing(text) or parse_indicator(text) >= 0]).mean()
                > 0.5
            ):
                columns[header] = diagnosis
    is_one_hot = len(columns) > 1 and any(map(_is_class, columns.values()))
    return columns if is_one_hot and not table.is_overridden("diagnosis") else {}


def _decode_one_hot_row(diagnoses: Sequence[Diagnosis], cells: Sequence[str]) -> list[str]:
    """Return the names of the `diagnoses` that the one-hot `cells` of a row select."""
    if not all(is_missing(cell) or parse_indicator(cell) >= 0 for cell in cells):
        return []
    indicators = list(zip(diagnoses, map(parse_indicator, cells), strict=True))
    selected_diagnoses = [item for item, value in indicators if value == 1]
    if any(item.is_malignant for item in selected_diagnoses):
        selected_diagnoses = [item for item in selected_diagnoses if item.is_malignant or _is_class(item)]
    # ISIC 2017 has no column for nevi, so a nevus is an all-zero row.
    has_default_class = not any(item.category == "nevus" or item.name == "Benign" for item in diagnoses)
    melanoma_indicators = {value for item, value in indicators if item.is_melanoma}
    malignancy_indicators = {value for item, value in indicators if item.name == "Malignant"}
    is_melanoma_excluded = (melanoma_indicators or malignancy_indicators) == {0} and (
        bool(selected_diagnoses) or has_default_class
    )
    return [item.name for item in selected_diagnoses] + ["not melanoma"] * is_melanoma_excluded


def find_diagnosis_headers(table: Table) -> list[str]:
    """Return the headers of the columns of `table` that contain diagnoses as text."""
    headers = table.find_headers("diagnosis")
    if table.is_overridden("diagnosis"):
        return headers[:1]
    return headers + [header for header in HIERARCHY_HEADERS if header in table.cells]


def is_labelled(table: Table) -> bool:
    """Return whether `table` has any label column."""
    has_label_column = table.find_header("target") or table.find_header("malignancy")
    return bool(has_label_column or find_diagnosis_headers(table) or find_one_hot_columns(table))


def _contains_class_names(table: Table, header: str) -> bool:
    """Return whether the column `header` maps one to one to the class indices of a `label` or `class` column."""
    if table.find_header("target") not in ("label", "class") or table.is_overridden("target"):
        return False
    pairs = set(zip(table.get_role_column("target").tolist(), table.get_column(header).tolist(), strict=True))
    numbers, names = {number for number, _ in pairs}, {name for _, name in pairs}
    is_one_to_one = 1 < len(pairs) == len(numbers) == len(names)
    return is_one_to_one and all(map(str.isdigit, numbers)) and all(parse_target(name) >= 0 for name in names)


def infer_label_column(table: Table) -> Table:
    """Return `table` with the column whose values are labels, if no header identifies a diagnosis.

    If `table` has a target or malignancy column, a candidate column must distinguish other cancers from melanoma, or
    contain the names of the class indices.
    """
    target_diagnoses = map(find_diagnosis, table.get_role_column("target").unique())
    if (
        find_diagnosis_headers(table)
        or find_one_hot_columns(table)
        or any(item and item.category for item in target_diagnoses)
    ):
        return table
    used_headers, has_label_column = {table.find_header(role) for role in HEADERS}, is_labelled(table)
    headers = []
    for header, column in table.sample_columns():
        if header in used_headers or NON_LABEL_HEADER_PATTERN.search(header) or column.empty:
            continue
        if len(table.cells.columns) == 2 and header == "column2" and column.map(parse_boolean).notna().all():
            return replace(table, inferred={**table.inferred, "target": header})
        diagnoses = list(filter(None, map(find_diagnosis, column[column.str.contains("[A-Za-z]{2}")])))
        has_other_cancer = any(item.is_malignant and item.is_melanoma is False for item in diagnoses)
        is_specific = any(item.name != "Not melanoma" for item in diagnoses)  # "other" occurs in non-label columns too
        if len(diagnoses) >= MIN_PARSEABLE_FRACTION * len(column) and (
            has_other_cancer or (is_specific and (not has_label_column or _contains_class_names(table, header)))
        ):
            headers.append(header)
    if len(headers) > 1 and table.is_overridden("target"):
        return table
    if len(headers) > 1:
        raise UserError(
            f"{table.path}: the columns {format_list(headers)} all hold diagnoses. Choose one with --diagnosis-column"
        )
    return replace(table, inferred={**table.inferred, "diagnosis": headers[0]}) if headers else table


def resolve_label(
    target_text: str,
    malignancy: str,
    diagnosis_texts: Sequence[str],
    *,
    is_melanoma_column: bool,
    assume_melanoma: bool,
) -> Label:
    """Return the label derived from the cells of one row.

    Args:
        target_text: The cell of the target column.
        malignancy: The cell of the malignancy column, which is positive for any cancer.
        diagnosis_texts: The cells of the diagnosis columns.
        is_melanoma_column: Whether the target column's header names melanoma.
        assume_melanoma: Whether "malignant" with no diagnosis counts as melanoma.
    """
    cell_text = LabelCells(target_text, malignancy, diagnosis_texts).describe()
    target_value = parse_indicator(target_text)
    texts = [text for text in (*diagnosis_texts, target_text * math.isnan(target_value)) if not is_missing(text)]
    if math.isnan(target_value) and not is_missing(target_text) and not find_diagnosis(target_text):
        return Label(math.nan, "", LabelStatus.INVALID, f"no recognised label ({cell_text})")
    parsed_diagnoses = list(map(find_diagnosis, texts))
    malignancy_diagnosis = find_diagnosis({1.0: "malignant", 0.0: "benign"}.get(parse_boolean(malignancy), malignancy))
    combined_diagnosis = combine_diagnoses(filter(None, [*parsed_diagnoses, malignancy_diagnosis]))
    has_target_conflict = bool(combined_diagnosis and target_value == 1 and combined_diagnosis.is_melanoma is False)
    if (
        combined_diagnosis is None
        or (target_value == 0 and combined_diagnosis.is_melanoma)
        or (
            has_target_conflict
            and (
                is_melanoma_column
                or combined_diagnosis.is_malignant is False
                or combined_diagnosis.root == "Not melanoma"
            )
        )
    ):
        return Label(math.nan, "", LabelStatus.INVALID, f"the label columns disagree ({cell_text})")
    if combined_diagnosis.is_melanoma or (target_value == 1 and is_melanoma_column):
        return Label(1.0, "melanoma", LabelStatus.FINAL)
    if (
        combined_diagnosis.is_melanoma is False
        and combined_diagnosis.is_malignant is not False
        and combined_diagnosis.root != "Not melanoma"
    ):
        is_positive = has_target_conflict or bool(malignancy_diagnosis and malignancy_diagnosis.is_malignant)
        return Label(
            0.0,
            combined_diagnosis.category,
            LabelStatus.CONTRADICTS_COLUMN if is_positive else LabelStatus.OTHER_CANCER,
        )
    if combined_diagnosis.is_melanoma is False or target_value == 0:
        return Label(0.0, combined_diagnosis.category, LabelStatus.FINAL)
    if target_value == 1 and any(map(mentions_other_cancer, texts)):
        return Label(math.nan, "", LabelStatus.UNDETERMINED, f"a cancer with no recognised diagnosis ({cell_text})")
    if target_value == 1 or (combined_diagnosis.name == "Malignant" and assume_melanoma and all(parsed_diagnoses)):
        return Label(1.0, "melanoma", LabelStatus.ASSUMED)
    if combined_diagnosis.is_indeterminate:
        return Label(math.nan, "", LabelStatus.INDETERMINATE)
    reason = "a cancer with no recognised diagnosis" if combined_diagnosis.is_malignant else "no recognised label"
    status = LabelStatus.UNDETERMINED if texts or not is_missing(malignancy) else LabelStatus.MISSING
    return Label(math.nan, "", status, f"{reason} ({cell_text})")


def parse_target(text: str) -> float:
    """Parse the single cell `text` as a target: 1, 0 or NaN."""
    return float(resolve_label(text, "", (), is_melanoma_column=False, assume_melanoma=True).target)


def resolve_overridden_label(target_text: str, diagnosis_texts: Sequence[str]) -> Label:
    """Return the label of a row whose `target_text` comes from `--target-column`, which takes precedence.

    The diagnosis comes from `diagnosis_texts`. A positive row without one has the status ASSUMED.
    """
    label = resolve_label(target_text, "", (), is_melanoma_column=False, assume_melanoma=True)
    if pd.isna(label.target):
        return label
    combined_diagnosis = combine_diagnoses(filter(None, map(find_diagnosis, diagnosis_texts))) or Diagnosis()
    if combined_diagnosis.is_melanoma is not None:
        return Label(
            label.target, combined_diagnosis.category or label.diagnosis * (label.target == 0), LabelStatus.FINAL
        )
    return label


def _read_target_cells(table: Table, one_hot_columns: Sequence[str], has_diagnoses: bool) -> pd.Series:
    """Return the target column, or empty cells if it is in `one_hot_columns` or a diagnosis column supersedes it."""
    header, cells = table.find_header("target"), table.get_role_column("target")
    class_indices = sorted(text for text in cells.unique() if parse_number(text) > 1)
    has_class_indices = cells.isin(class_indices).sum() > max(1, len(cells) / 10)
    should_ignore_target = header in ("label", "class") and not any(parse_target(text) >= 0 for text in cells.unique())
    should_ignore_target = should_ignore_target or any(
        _contains_class_names(table, name) for name in find_diagnosis_headers(table)
    )
    if not table.is_overridden("target") and (
        header in one_hot_columns or (has_diagnoses and (has_class_indices or should_ignore_target))
    ):
        return table.get_column("")
    if has_class_indices:
        raise UserError(
            f"{table.path}: the column {header!r} contains class indices ({format_list(class_indices)}). "
            "Provide a column of 0 and 1, or of the names of the diagnoses, or add --task multiclass"
        )
    return cells


def map_label_rows(
    columns: Sequence[pd.Series], resolve: Callable[[list[tuple[str, ...]]], Sequence[Label]], target_type: type = float
) -> pd.DataFrame:
    """Return the `Label` fields of each row of `columns`. `resolve` labels their distinct rows."""
    code_by_row: dict[tuple[str, ...], int] = {}
    codes = [code_by_row.setdefault(row, len(code_by_row)) for row in zip(*map(pd.Series.tolist, columns), strict=True)]
    frame = pd.DataFrame(resolve(list(code_by_row)), columns=Label._fields, dtype=object)
    return frame.astype({"target": target_type}).take(codes).set_axis(columns[0].index)


def parse_header_diagnosis(header: str) -> Diagnosis | None:
    """Return the diagnosis that a `header` such as `is_bcc` names."""
    return find_diagnosis(re.sub(r"^(is|has)", "", normalize_header(header)))


def get_target_diagnosis(table: Table) -> Diagnosis | None:
    """Return the diagnosis that the header of the target column of `table` names."""
    return parse_header_diagnosis(table.find_header("target") or "")


def resolve_melanoma_labels(table: Table, rows: Sequence[LabelCells]) -> list[Label]:
    """Return the label of each of the distinct `rows` of `table`, for the task `melanoma`."""
    header_diagnosis = get_target_diagnosis(table)
    if table.is_overridden("target"):
        labels = [resolve_overridden_label(row.target, row.diagnoses) for row in rows]
        is_non_melanoma_target = any((item.target == 1) != (item.diagnosis == "melanoma") for item in labels)
        default_diagnosis = (
            header_diagnosis.category if header_diagnosis else "" if is_non_melanoma_target else "melanoma"
        )
        return [
            Label(1.0, default_diagnosis, LabelStatus.FINAL) if item.label_status == LabelStatus.ASSUMED else item
            for item in labels
        ]
    # "malignant" denotes any cancer in the ISIC Archive, and in a column that also has a specific cancer class.
    has_hierarchy = any(header in HIERARCHY_HEADERS for header in find_diagnosis_headers(table))
    is_isic_archive = table.find_header("name") == "isicid" or has_hierarchy
    has_cancer_class = any(
        item and item.is_malignant and item.category for item in map(find_diagnosis, {row.target for row in rows})
    )
    is_melanoma_column = bool(header_diagnosis and header_diagnosis.is_melanoma)
    assume_melanoma = not is_isic_archive and not has_cancer_class
    return [resolve_label(*row, is_melanoma_column=is_melanoma_column, assume_melanoma=assume_melanoma) for row in rows]


def read_labels(table: Table, resolve: Callable[[Table, Sequence[LabelCells]], Sequence[Label]]) -> pd.DataFrame:
    """Return the `Label` fields of each row of the labelled `table`, which `resolve` derives from its cells."""
    one_hot_columns, headers = find_one_hot_columns(table), find_diagnosis_headers(table)
    columns = [
        _read_target_cells(table, list(one_hot_columns), bool(one_hot_columns or headers)),
        table.get_column("")
        if table.find_header("malignancy") in one_hot_columns
        else table.get_role_column("malignancy"),
        *map(table.get_column, [*headers, *one_hot_columns]),
    ]
    # An all-zero row of ISIC 2017 is known to be benign, which matters only beyond melanoma.
    implicit_class = find_implicit_class(one_hot_columns) if resolve is not resolve_melanoma_labels else ""

    def decode_row(target_text: str, malignancy: str, *cells: str) -> LabelCells:
        selected = _decode_one_hot_row(list(one_hot_columns.values()), cells[len(headers) :])
        selected = [implicit_class] if implicit_class and selected == ["not melanoma"] else selected
        return LabelCells(target_text, malignancy, [*cells[: len(headers)], *selected])

    return map_label_rows(columns, lambda rows: resolve(table, [decode_row(*row) for row in rows]))
