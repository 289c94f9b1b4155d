"""Dividing whole groups among parts, so that each part gets its share of every class."""

from collections.abc import Sequence

import numpy as np

UNASSIGNED = -1


def stratify_groups(
    groups: np.ndarray, targets: np.ndarray, predefined: np.ndarray, shares: Sequence[float], seed: int
) -> np.ndarray:
    """Return the part of each row, an index into `shares`.

    The groups that hold most of any one class go first. Each goes to the part where it adds least to the squared
    deviations from `shares`, summed over the classes as fractions of their totals, so a rare class counts fully.

    Args:
        groups: The group of each row, numbered from 0.
        targets: The class index of each row.
        predefined: The part of each row, or UNASSIGNED. It is the same throughout a group.
        shares: The relative size of each part.
        seed: Orders groups of equal size.
    """
    totals, group_sizes = np.bincount(targets), np.bincount(groups)
    pairs, counts = np.unique(groups * len(totals) + targets, return_counts=True)
    pair_groups, pair_classes = np.divmod(pairs, len(totals))
    fractions, starts = counts / totals[pair_classes], np.searchsorted(pair_groups, np.arange(len(group_sizes) + 1))
    parts = np.empty(len(group_sizes), int)
    parts[groups] = predefined
    loads = np.zeros((len(totals), len(shares)))  # the fraction of each class that each part has
    is_assigned = parts[pair_groups] != UNASSIGNED
    np.add.at(loads, (pair_classes[is_assigned], parts[pair_groups[is_assigned]]), fractions[is_assigned])
    sizes = np.bincount(predefined[predefined != UNASSIGNED], minlength=len(shares)).astype(float)

    random_keys = np.random.default_rng(seed).random(len(group_sizes))
    order = np.lexsort((random_keys, -group_sizes, -np.maximum.reduceat(fractions, starts[:-1])))
    inverse_shares, size_weight = 1 / np.asarray(shares), 1e-9 / len(groups) ** 2  # the size only breaks ties
    for group in order[parts[order] == UNASSIGNED].tolist():
        classes, added = pair_classes[starts[group] : starts[group + 1]], fractions[starts[group] : starts[group + 1]]
        costs = (added @ loads[classes] + added @ added / 2 + size_weight * sizes) * inverse_shares
        parts[group] = part = costs.argmin()
        loads[classes, part] += added
        sizes[part] += group_sizes[group]
    return parts[groups]
