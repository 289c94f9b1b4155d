"""Grouped, stratified folds: each patient, lesion and set of duplicates is in one fold."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from tfmel.config.task import MELANOMA_TASK, Task
from tfmel.datasets.class_names import unify_spellings
from tfmel.records.flow import Exclusion
from tfmel.records.layout import LOCKED
from tfmel.splits.groups import find_group_links, merge_group_links
from tfmel.splits.locked_set import NO_SELECTION, LockedSelection
from tfmel.splits.stratification import UNASSIGNED, stratify_groups
from tfmel.utils.errors import UserError, format_count, format_list
from tfmel.utils.logs import logger

DEFAULT_FOLDS, MAX_FOLDS, DEFAULT_FOLD_SEED = 5, 100, 42
NO_FOLD = UNASSIGNED
MAX_FOLD_DIGITS = 10  # a longer number is a name
# Any other header that `--fold-column` names, such as `clinic`, is an attribute whose values are held out in turn.
FOLD_HEADER_PATTERN = re.compile(r"fold|split|partition|(?<![a-z])cv(?![a-z])", re.IGNORECASE)
# A fold column is repaired if at most this fraction of the images is outside its patient's majority fold.
MAX_MISPLACED_FRACTION = 0.25


class UnusableFoldsError(Exception):
    """The reason why a table's predefined folds cannot be used."""


@dataclass(frozen=True)
class SplitOptions:
    """The flags of `pack` that divide the labelled images."""

    fold_count: int | None = None  # None for the table's own, or the default
    seed: int = DEFAULT_FOLD_SEED
    fold_column: str | None = None  # as the user named it, which makes it an error if it cannot be used
    locked: LockedSelection = NO_SELECTION

    @property
    def holds_out_attribute(self) -> bool:
        """Whether each fold is one value of an attribute such as the clinic, so that no image may change its fold."""
        return self.fold_column is not None and not FOLD_HEADER_PATTERN.search(self.fold_column)


DEFAULT_SPLIT_OPTIONS = SplitOptions()


@dataclass(frozen=True)
class FoldAssignment:
    """A table with its final `split`, `fold` and `group`, without the rows that fit no fold."""

    table: pd.DataFrame  # its index holds the positions in the input
    fold_names: dict[int, str] = field(default_factory=dict)
    excluded_counts: Counter[Exclusion] = field(default_factory=Counter)


def normalize_folds(fold: int | Sequence[int] | None) -> list[int]:
    """Return the `fold` argument of a command as a list without repeats."""
    return list(dict.fromkeys(np.ravel([] if fold is None else fold).tolist()))


def assign_folds(
    table: pd.DataFrame,
    perceptual_hashes: np.ndarray,
    options: SplitOptions = DEFAULT_SPLIT_OPTIONS,
    task: Task = MELANOMA_TASK,
) -> FoldAssignment:
    """Lock the test set of `options`, and divide the other training images into folds. The rest get NO_FOLD.

    Args:
        table: One row for each image, with its split, ids, target and any predefined fold.
        perceptual_hashes: One for each row.
        options: How to divide the images.
        task: The classes to stratify on.
    """
    table = table.reset_index(drop=True)
    is_match = options.locked.match_rows(table)
    positions = np.flatnonzero((table.split == "train").to_numpy() | is_match)
    splits, folds, names = table.split.to_numpy(object, copy=True), np.full(len(table), NO_FOLD), get_group_ids(table)
    if not len(positions):
        if options.locked.describe():
            raise UserError(
                "--test-fraction needs labelled images, and none were found. Name their table with --labels"
            )
        return FoldAssignment(table.assign(fold=folds, group=names))

    rows = table.iloc[positions].reset_index(drop=True)
    links = find_group_links(rows, perceptual_hashes[positions])
    log_duplicates(rows, links["content"])
    if (rows.patient_id == "").all() and (rows.lesion_id == "").all():
        logger.warning("No patient or lesion ids were found, so one patient's images may be in several folds")
    groups, id_groups = merge_group_links(*links.values()), merge_group_links(links["patient"], links["lesion"])
    names[positions] = name_groups(rows, groups)
    # Numbering groups by name makes the folds independent of the order of the rows.
    groups = pd.factorize(compute_group_minimum(rows.image_name.to_numpy(object), groups), sort=True)[0]
    is_train = ~options.locked.select_rows(rows, groups, is_match[positions], options.seed)
    splits[positions[~is_train]] = LOCKED

    fold_names: dict[int, str] = {}
    if is_train.any():
        rows = rows[is_train].reset_index(drop=True)
        train_groups = pd.factorize(groups[is_train], sort=True)[0]
        folds[positions[is_train]], fold_names = divide_rows(rows, id_groups[is_train], train_groups, options, task)
    is_excluded = (splits == "train") & (folds == NO_FOLD)
    excluded_counts = Counter(Exclusion.CROSS_FOLD if text else Exclusion.NO_FOLD for text in table.fold[is_excluded])
    table = table.assign(split=splits, fold=folds, group=names)[~is_excluded]
    warn_about_missing_classes(table, fold_names, task)
    return FoldAssignment(table, fold_names, excluded_counts)


def divide_rows(
    rows: pd.DataFrame, id_groups: np.ndarray, groups: np.ndarray, options: SplitOptions, task: Task
) -> tuple[np.ndarray, dict[int, str]]:
    """Return the fold of each training row, or NO_FOLD if it is left out, and the names of the folds.

    The arguments are those of `read_predefined_folds`.
    """
    try:
        predefined, fold_count, fold_names = read_predefined_folds(rows, id_groups, groups, options)
    except UnusableFoldsError as error:
        if options.fold_column:
            raise UserError(f"{error}. Omit --fold-column to make new folds") from error
        logger.warning(f"{error}, so new folds are made")
        predefined, fold_count, fold_names = np.full(len(rows), NO_FOLD), options.fold_count or DEFAULT_FOLDS, {}
    if options.holds_out_attribute:
        return predefined, fold_names
    fold_numbers = sorted(set(predefined.tolist()) - {NO_FOLD})
    fold_numbers += [number for number in range(fold_count) if number not in fold_numbers][
        : fold_count - len(fold_numbers)
    ]
    targets = rows.target.to_numpy(int)
    if not task.is_multiclass:
        return balance_folds(groups, targets, predefined, fold_numbers, options.seed), fold_names
    parts = pd.Index(fold_numbers).get_indexer(predefined)
    return np.array(fold_numbers)[stratify_groups(groups, targets, parts, [1] * fold_count, options.seed)], fold_names


def warn_about_missing_classes(table: pd.DataFrame, fold_names: dict[int, str], task: Task) -> None:
    """Warn of each class of `task` that a fold or the locked set of `table` lacks."""
    train, locked = (table.loc[table.split == split, ["fold", "target"]] for split in ("train", LOCKED))
    if len(locked) and (names := [name for index, name in enumerate(task.classes) if index not in set(locked.target)]):
        logger.warning(f"The locked test set has no image of {format_list(names, 10)}, so it cannot measure that class")
    if not (task.is_multiclass or fold_names) or train.empty:
        return
    counts = pd.crosstab(train.target, train.fold).reindex(range(len(task.classes)), fill_value=0)
    for name, row in zip(task.classes, counts.to_numpy(), strict=True):
        if not row.all():
            folds = format_list((fold_names.get(fold, fold) for fold in counts.columns[row == 0]), 10)
            consequence = ", so no model both learns and validates it" if np.count_nonzero(row) < 2 else ""
            hint = ". --min-class-size leaves out rare classes" if task.is_multiclass and not fold_names else ""
            count = format_count(row.sum(), "training image")
            logger.warning(f"The class {name!r} has {count}, and none in fold {folds}{consequence}{hint}")


def get_group_ids(table: pd.DataFrame) -> np.ndarray:
    """Return the patient id of each row of `table`, else its lesion id, else its image name."""
    patient, lesion, name = (table[column].to_numpy(object) for column in ("patient_id", "lesion_id", "image_name"))
    return np.where(patient != "", patient, np.where(lesion != "", lesion, name))


def compute_group_minimum(texts: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Return, for each row, the smallest of `texts` among the rows with the same value of `groups`."""
    codes, sorted_texts = pd.factorize(texts, sort=True)
    return sorted_texts[pd.Series(codes).groupby(groups).transform("min")]


def name_groups(rows: pd.DataFrame, groups: np.ndarray) -> np.ndarray:
    """Name the `groups` of `rows` by their smallest id, prefixed with the source if two would share a name."""
    names = compute_group_minimum(get_group_ids(rows), groups)
    shared = pd.Series(groups).groupby(names).transform("nunique") > 1
    return np.where(shared, compute_group_minimum(rows.source.to_numpy(object), groups) + "/" + names, names)


def log_duplicates(rows: pd.DataFrame, duplicate_groups: np.ndarray) -> None:
    """Log the count of `duplicate_groups`, and those whose `rows` have conflicting labels."""
    repeated = pd.Series(duplicate_groups).duplicated(keep=False)
    if repeated.any():
        group_count = len(set(duplicate_groups[repeated]))
        logger.info(f"{repeated.sum():,} images form {group_count:,} sets of duplicates; each set is kept in one fold")
    conflicting = rows.target.groupby(duplicate_groups).transform("nunique") > 1
    if conflicting.any():
        pairs = rows.image_name[conflicting].groupby(duplicate_groups[conflicting]).agg(format_list)
        logger.warning(
            f"Duplicates with conflicting labels, kept as labelled: {format_list(pairs.map('({})'.format), 20)}"
        )


def number_folds(cells: pd.Series, options: SplitOptions) -> tuple[np.ndarray, dict[int, str]]:
    """Return the fold of each of the `cells` of a fold column, NO_FOLD if blank, and the names of the folds."""
    cells = cells.map(unify_spellings(cells.tolist()))
    labels = set(cells) - {""}
    if all(label.isdecimal() and len(label) < MAX_FOLD_DIGITS for label in labels):
        numbers = {label: int(label) for label in labels}
        names = {number: f"{options.fold_column} {number}" for number in sorted(numbers.values())}
        names = names if options.holds_out_attribute else {}
    else:
        names = dict(enumerate(sorted(labels)))
        numbers = {label: number for number, label in names.items()}
    return cells.map(numbers | {"": NO_FOLD}).to_numpy("int64", copy=True), names


def read_predefined_folds(
    rows: pd.DataFrame, id_groups: np.ndarray, groups: np.ndarray, options: SplitOptions
) -> tuple[np.ndarray, int, dict[int, str]]:
    """Return the fold that the table gives each row or NO_FOLD, the fold count, and the names of the folds.

    Each group gets a single fold.

    Args:
        rows: The training rows, with the text columns `fold` and `tfrecord`.
        id_groups: A label for each row, shared by a patient's or a lesion's images.
        groups: The same, with duplicates merged too, numbered from 0.
        options: The requested number of folds, and the seed that distributes shard numbers over folds.

    Raises:
        UnusableFoldsError: The table's folds ignore patients, or their count is not the requested one.
    """
    column = next((name for name in ("fold", "tfrecord") if (rows[name] != "").any()), None)
    if options.holds_out_attribute and rows.fold[rows.fold != ""].nunique() < 2:
        raise UnusableFoldsError(f"The training images have fewer than two values of {options.fold_column!r}")
    if column is None:
        return np.full(len(rows), NO_FOLD), options.fold_count or DEFAULT_FOLDS, {}
    predefined, names = number_folds(rows[column], options)
    values, fold_count, seed = np.unique(predefined[predefined != NO_FOLD]), options.fold_count, options.seed
    description = "The fold column" if column == "fold" else "The shard numbering"
    if column == "fold" and len(values) > MAX_FOLDS:
        raise UnusableFoldsError(f"{description} has {len(values):,} values, and the limit is {MAX_FOLDS} folds")

    is_misplaced = (predefined != NO_FOLD) & (predefined != compute_majority_folds(predefined, id_groups))
    # Shard numbers serve only to reproduce public notebooks' folds, which a repair would not.
    if is_misplaced.mean() > (MAX_MISPLACED_FRACTION if column == "fold" else 0):
        raise UnusableFoldsError(f"{description} splits {len(set(id_groups[is_misplaced])):,} patients or lesions")
    requested_count = fold_count or (len(values) if column == "fold" and len(values) > 1 else DEFAULT_FOLDS)
    if len(values) < requested_count or (column == "fold" and len(values) > requested_count):
        raise UnusableFoldsError(f"{description} gives {len(values)} of the {requested_count} folds requested")
    if column == "tfrecord":
        # scikit-learn's shuffled KFold, without its slow import. Most public notebooks use it, so their out-of-fold
        # predictions blend with these.
        shard_numbers, shuffled = predefined.copy(), np.random.RandomState(seed).permutation(values)
        for fold, shards in enumerate(np.array_split(shuffled, requested_count)):
            predefined[np.isin(shard_numbers, shards)] = fold

    folds = compute_majority_folds(predefined, groups)
    if len(set(folds.tolist()) - {NO_FOLD}) < requested_count:
        raise UnusableFoldsError(f"{description} has a fold whose images are all linked to images of other folds")
    is_moved = (predefined != NO_FOLD) & (predefined != folds)
    if options.holds_out_attribute:
        # Moved to another clinic's fold, an image would train the very model that its own clinic is held out from.
        for is_excluded, reason in (
            (is_moved, f"whose patient, lesion or duplicate is mostly under another {options.fold_column}"),
            (folds == NO_FOLD, f"with no {options.fold_column}"),
        ):
            if is_excluded.any():
                count = format_count(is_excluded.sum(), "image")
                logger.warning(f"Left out {count} {reason}: {format_list(rows.image_name[is_excluded])}")
        return np.where(is_moved, NO_FOLD, folds), requested_count, names
    if is_moved.any():
        logger.warning(
            f"Moved {format_count(is_moved.sum(), 'image')} to the fold of the same patient, lesion or duplicate: "
            f"{format_list(rows.image_name[is_moved])}"
        )
    return folds, requested_count, names if column == "fold" else {}


def compute_majority_folds(predefined: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Return, for each row, the most frequent `predefined` fold among its value of `groups`; the lowest if tied."""
    counts = pd.DataFrame({"group": groups, "fold": predefined})[predefined != NO_FOLD].value_counts().reset_index()
    majority = counts.sort_values(["count", "fold"], ascending=[False, True]).drop_duplicates("group")
    return majority.set_index("group").fold.reindex(groups, fill_value=NO_FOLD).to_numpy("int64")


def balance_folds(
    groups: np.ndarray, targets: np.ndarray, predefined: np.ndarray, fold_numbers: list[int], seed: int
) -> np.ndarray:
    """Assign the `groups` with no `predefined` fold greedily, by descending positive count and size.

    A group with positive `targets` goes to the fold with the fewest positives, and any other to the smallest fold. The
    order also gives each fold the same distribution of group sizes.
    """
    fold_sizes = {fold: int((predefined == fold).sum()) for fold in fold_numbers}
    fold_positives = {fold: int(targets[predefined == fold].sum()) for fold in fold_numbers}
    group_sizes, group_positives = np.bincount(groups), np.bincount(groups, targets).astype(int)
    folds = np.empty(len(group_sizes), int)
    folds[groups] = predefined
    order = np.lexsort((np.random.default_rng(seed).random(len(group_sizes)), -group_sizes, -group_positives))
    for group in order[folds[order] == NO_FOLD].tolist():
        if group_positives[group]:
            fold = min(fold_numbers, key=lambda fold: (fold_positives[fold], fold_sizes[fold]))
        else:
            fold = min(fold_numbers, key=fold_sizes.__getitem__)
        folds[group] = fold
        fold_sizes[fold] += group_sizes[group]
        fold_positives[fold] += group_positives[group]
    return folds[groups]
