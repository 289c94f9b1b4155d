"""Detecting a metadata column that reveals the label. docs/leaks.md gives the rules and their measured error rates."""

import re
from collections.abc import Iterator

import numpy as np
import pandas as pd

from tfmel.config.task import Task
from tfmel.datasets.labels import NON_LABEL_HEADER_PATTERN, parse_header_diagnosis
from tfmel.datasets.ontology import find_diagnosis
from tfmel.records.columns import normalize_header

# Normalised headers of public data sets for what is recorded only during or after the work-up of a lesion.
WORKUP_HEADER_PATTERN = re.compile(
    r"dxtype|diagnosisconfirmtype|biops(i?ed)|concomitantbiopsy|management|mel(thickmm|mitoticindex|ulcer|type|class)"
)
RESULT_HEADER_PATTERN = re.compile(r"biops|histo|patholog|diagnos|^dx|iddx|malignan")
PRE_BIOPSY_HEADER_PATTERN = re.compile(rf"clinic|dermoscop|visual|{NON_LABEL_HEADER_PATTERN.pattern}")
SIGNIFICANCE = 1e-4
# The rate of a pattern outside a class, as a fraction of its rate inside, up to which it is exclusive to that class.
MAX_MISSINGNESS_RATIO, MAX_VALUE_RATIO = 0.05, 0.01
MIN_BLANK_COVERAGE, MIN_VALUE_COVERAGE = 0.25, 0.5  # of the class, for a blank or a value to count as its marker
# The AUC from which a column is refused. An honest measurement can come closer to 1 than an honest category.
RESULT_AUC, CATEGORY_AUC, MEASUREMENT_AUC = 0.8, 0.96, 0.99
MAX_NUMERIC_CATEGORY_COUNT = 10
MIN_CLASS_GROUP_COUNT, FOLD_COUNT = 5, 5


def _is_exclusive(
    is_marked: np.ndarray, is_inside: np.ndarray, groups: np.ndarray, max_ratio: float, min_coverage: float = 0
) -> bool:
    """Return whether the rows `is_marked` lie almost only among `is_inside`, and cover `min_coverage` of those."""
    from scipy.stats import hypergeom

    if is_inside.all() or not (is_marked & is_inside).any():
        return False
    coverage = is_marked[is_inside].mean()
    if coverage < min_coverage or is_marked[~is_inside].mean() > max_ratio * coverage:
        return False
    # A patient's images are not independent, so the pattern must also be significant with each patient counted once.
    codes = 4 * groups + 2 * is_inside + is_marked
    for sample in (codes, np.unique(codes)):
        _, outside_count, inside_blank, inside_count = np.bincount(sample % 4, minlength=4)
        marked_count = outside_count + inside_count
        if hypergeom.sf(inside_count - 1, len(sample), inside_blank + inside_count, marked_count) >= SIGNIFICANCE:
            return False
    return True


def _compute_significant_auc(scores: np.ndarray, is_inside: np.ndarray, groups: np.ndarray) -> float:
    """Return the AUC of the `scores` that are not NaN for `is_inside`, or 0.5 if it could be chance."""
    from scipy.stats import mannwhitneyu

    is_known = ~np.isnan(scores)
    masks = is_known & is_inside, is_known & ~is_inside
    if min(len(np.unique(groups[mask])) for mask in masks) < MIN_CLASS_GROUP_COUNT or np.ptp(scores[is_known]) == 0:
        return 0.5
    inside, outside = (scores[mask] for mask in masks)
    result = mannwhitneyu(inside, outside, method="asymptotic")
    return result.statistic / (len(inside) * len(outside)) if result.pvalue < SIGNIFICANCE else 0.5


def _compute_held_out_rates(codes: np.ndarray, is_inside: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Return for each row the rate of `is_inside` among other patients' rows with the same one of `codes`."""
    rates = np.empty(len(codes))
    for fold in range(FOLD_COUNT):
        is_held_out = groups % FOLD_COUNT == fold
        counts, inside_counts = (
            np.bincount(codes[mask], minlength=codes.max() + 1) for mask in (~is_held_out, ~is_held_out & is_inside)
        )
        rates[is_held_out] = ((inside_counts + is_inside.mean()) / (counts + 1))[codes[is_held_out]]
    return rates


def _is_result_column(name: str, values: pd.Series) -> bool:
    """Return whether the header `name` or the `values` are those of a final diagnosis."""
    if PRE_BIOPSY_HEADER_PATTERN.search(normalize_header(name)):
        return False
    texts = values.dropna().head(1000).map(str)
    has_diagnoses = sum(any(map(str.isalpha, text)) and bool(find_diagnosis(text)) for text in texts) > len(texts) / 2
    return has_diagnoses or bool(RESULT_HEADER_PATTERN.search(normalize_header(name)))


def _iterate_leaks(name: str, rows: pd.DataFrame, task: Task) -> Iterator[str]:
    is_diagnostic_task = any(map(find_diagnosis, task.classes))
    if is_diagnostic_task and WORKUP_HEADER_PATTERN.fullmatch(normalize_header(name)):
        yield "it is recorded with the diagnosis, so a new lesion does not have it yet"
    targets, groups = rows.target.to_numpy(), pd.factorize(rows.group, sort=True)[0]
    codes, values = pd.factorize(rows.value, use_na_sentinel=False)
    is_filled, is_numeric = rows.value.notna().to_numpy(), pd.api.types.is_numeric_dtype(rows.value)
    # Rare classes first, since a message about those is the more natural.
    classes = [(task.classes[target], targets == target) for target in rows.target.value_counts().index[::-1]]
    subsets = classes + [(f"classes other than {label}", ~mask) for label, mask in classes if len(classes) > 2]
    for label, is_inside in subsets:
        if _is_exclusive(is_filled, is_inside, groups, MAX_MISSINGNESS_RATIO):
            yield f"it is filled almost only for {label}"
    for label, is_inside in subsets:
        if _is_exclusive(~is_filled, is_inside, groups, MAX_MISSINGNESS_RATIO, MIN_BLANK_COVERAGE):
            yield f"it is blank almost only for {label}"

    header_diagnosis = parse_header_diagnosis(name)
    if is_diagnostic_task and header_diagnosis and header_diagnosis.category and set(rows.value.dropna()) == {0, 1}:
        for label, is_inside in classes:
            if _is_exclusive((rows.value == 1).to_numpy(), is_inside, groups, MAX_VALUE_RATIO):
                yield f"it marks a diagnosis that occurs only for {label}"

    max_auc = MEASUREMENT_AUC if is_numeric and len(values) > MAX_NUMERIC_CATEGORY_COUNT else CATEGORY_AUC
    max_auc = RESULT_AUC if is_diagnostic_task and _is_result_column(name, rows.value) else max_auc
    for label, is_inside in classes:
        auc = _compute_significant_auc(_compute_held_out_rates(codes, is_inside, groups), is_inside, groups)
        if is_numeric:
            auc = max(auc, 0.5 + abs(_compute_significant_auc(rows.value.to_numpy(), is_inside, groups) - 0.5))
        if auc >= max_auc:
            yield f"alone, it separates {label} from the rest with an AUC of {auc:.3f}"
        # A placeholder such as 0 or "not done" may stand for a blank.
        markers = codes == np.bincount(codes[is_inside]).argmax(), codes != np.bincount(codes).argmax()
        if is_inside.mean() <= 0.5 and any(
            _is_exclusive(is_marked, is_inside, groups, MAX_VALUE_RATIO, MIN_VALUE_COVERAGE) for is_marked in markers
        ):
            yield f"most images of {label} have a value that almost no other image has"


def find_label_leak(name: str, rows: pd.DataFrame, task: Task) -> str | None:
    """Return how the column `name` reveals the target of `task`, or None if it does not.

    `rows` has `target`, `group` and the column's `value`: a number or a category, or NaN if it is blank.
    """
    return next(_iterate_leaks(name, rows, task), None) if len(rows) else None
