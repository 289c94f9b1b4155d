"""From the labels of all tables to one task, and each row's index into its classes."""

from collections.abc import Sequence
from itertools import permutations

import pandas as pd

from tfmel.config.task import MALIGNANCY_TASK, MELANOMA_TASK, Task
from tfmel.datasets.class_names import is_synonym_or_subtype, match_classes, sort_naturally, unify_spellings
from tfmel.datasets.labelling import Labelling
from tfmel.datasets.labels import parse_header_diagnosis, parse_indicator
from tfmel.datasets.ontology import find_diagnosis
from tfmel.datasets.parsing import normalize_category
from tfmel.utils.errors import UserError, format_list
from tfmel.utils.logs import logger

MAX_CLASS_COUNT = 256
MAX_CLASS_NAME_LENGTH = 120


def build_binary_task(labelling: Labelling) -> Task:
    """Return the task whose positive class is named after the positive values, or else after their column."""
    column, name = " ".join((labelling.target_column or "").split()), " or ".join(sort_naturally(labelling.positive))
    if all(parse_indicator(value) == 1 for value in labelling.positive):
        return Task("binary", (f"not {column}", column) if column else ("negative", "positive"))
    name = f"{column or 'class'} {name}" if labelling.has_coded_positives else name
    return Task("binary", ("other" if len(labelling.positive) > 1 else f"not {name}", name))


def _map_binary_values(values: Sequence[str], labelling: Labelling) -> dict[str, float]:
    """Return the target of each of the distinct `values`, omitting those that have none."""
    indicators = {value: indicator for value in values if (indicator := parse_indicator(value)) >= 0}
    positive_keys = set(map(normalize_category, labelling.positive))
    if not positive_keys:
        if not indicators:
            raise UserError(f"--task binary needs --positive, with one or more of {format_list(values, 20)}")
        return indicators
    positive_indicators = set(map(parse_indicator, labelling.positive))
    is_positive = {
        value: normalize_category(value) in positive_keys or indicators.get(value) in positive_indicators
        for value in values
    }
    if labelling.task is not None:  # another data set may spell the classes differently, or give them as 0 and 1
        if len(indicators) == len(values) and not labelling.has_coded_positives:
            return indicators
        matches = match_classes(values, [*labelling.positive, labelling.task.positive_class])
        is_positive = {value: is_positive[value] or value in matches for value in values}
    keys = set(map(normalize_category, values))
    unused = [
        value
        for value in labelling.positive
        if normalize_category(value) not in keys and parse_indicator(value) not in indicators.values()
    ]
    if unused and (labelling.task is None or not any(is_positive.values())):
        raise UserError(f"No label is {unused[0]!r}. Give --positive one or more of {format_list(values, 20)}")
    for value in values:
        if not is_positive[value] and any(is_synonym_or_subtype(value, name) for name in labelling.positive):
            logger.warning(f"{value!r} counts as negative. Add --positive {value!r} if it belongs to that class")
    return {value: float(is_positive[value]) for value in values}


def convert_class_texts(rows: pd.DataFrame, labelling: Labelling) -> pd.DataFrame:
    """Return `rows` with the texts in `target` as 0 and 1 for `binary`, or in one spelling a class for `multiclass`.

    A row whose text is not a class gets an `error`.
    """
    texts = rows.target.dropna().tolist()
    if not texts:
        return rows
    values, reason = sort_naturally(set(texts)), "neither yes nor no, so it needs --positive"
    if labelling.task_name == "binary":
        targets = rows.target.map(_map_binary_values(values, labelling)).astype(float)
    elif labelling.task is not None:
        targets = rows.target.map(match_classes(values, labelling.task.classes)).astype(object)
        reason = f"not one of the classes {format_list(labelling.task.classes, 10)}"
    else:
        targets = rows.target.map(unify_spellings(texts)).astype(object)
    is_unknown = rows.target.notna() & targets.isna()
    errors = rows.error.mask(is_unknown, rows.target[is_unknown].map(lambda text: f"{text!r} is {reason}"))
    return rows.assign(target=targets, error=errors)


def _build_multiclass_task(names: pd.Series) -> Task:
    classes = sort_naturally(names.dropna().unique())
    hint = "Name the column of classes with --target-column"
    if len(classes) < 2:
        found = f"only the class {classes[0]!r}" if classes else "no classes"
        raise UserError(f"--task multiclass found {found}. {hint}, or give each class a directory")
    if len(classes) > MAX_CLASS_COUNT or max(map(len, classes)) > MAX_CLASS_NAME_LENGTH:
        raise UserError(
            f"--task multiclass takes up to {MAX_CLASS_COUNT} classes with names of up to {MAX_CLASS_NAME_LENGTH} "
            f"characters, and found {len(classes):,} of up to {max(map(len, classes)):,}. {hint}, "
            "or leave out the rare ones with --min-class-size"
        )
    for first, second in permutations(filter(find_diagnosis, classes), 2):
        if first < second and is_synonym_or_subtype(first, second) and is_synonym_or_subtype(second, first):
            logger.warning(f"{first!r} and {second!r} are separate classes. Give them one name if they are the same")
    return Task("multiclass", tuple(classes))


def resolve_task(table: pd.DataFrame, labelling: Labelling) -> Task:
    """Return the task of `table`, which has one row for each image, after `convert_class_texts`."""
    if labelling.task is not None:
        return labelling.task
    if labelling.task_name == "multiclass":
        return _build_multiclass_task(table.target)
    if labelling.task_name == "binary":
        if table.target.isna().all():
            raise UserError("--task binary found no labels. Name their column with --target-column")
        return build_binary_task(labelling)
    if labelling.task_name == "malignancy":
        return MALIGNANCY_TASK
    column, labelled = labelling.target_column, table[table.target.notna()]
    if column is None or ((labelled.target == 1) == (labelled.diagnosis == "melanoma")).all():
        return MELANOMA_TASK
    header_diagnosis = parse_header_diagnosis(column)
    if labelling.is_default and not (header_diagnosis and header_diagnosis.is_melanoma):
        logger.info(f"The column {column!r} does not mean melanoma, so the task is binary")
        return build_binary_task(labelling)
    logger.warning(f"The column {column!r} is the target, although some diagnoses disagree with it on melanoma")
    return MELANOMA_TASK
