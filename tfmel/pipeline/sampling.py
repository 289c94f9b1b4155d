"""Which images an epoch samples, and in what order."""

import math

import numpy as np


def sample_stream(rows: np.ndarray, start: int, count: int, seed: tuple[int, ...]) -> np.ndarray:
    """Return `count` items from position `start` of an infinite sequence of seeded permutations of `rows`."""
    pass_indices = range(start // len(rows), math.ceil((start + count) / len(rows)))
    permutations = [np.random.default_rng((*seed, pass_index)).permutation(rows) for pass_index in pass_indices]
    return np.concatenate(permutations)[start % len(rows) :][:count]


def sample_epoch(
    targets: np.ndarray, class_counts: np.ndarray | None, example_count: int, seed: tuple[int, ...], epoch: int
) -> np.ndarray:
    """Return `example_count` indices into `targets`, with `class_counts` of them in each class.

    Each class is a stream that continues across epochs, so no image repeats before all of its class were sampled.
    With `class_counts=None` there is one stream.
    """
    if class_counts is None:
        return sample_stream(np.arange(len(targets)), epoch * example_count, example_count, (*seed, 2))
    streams = [
        sample_stream(np.flatnonzero(targets == target), epoch * count, count, (*seed, target))
        for target, count in enumerate(class_counts.tolist())
        if count
    ]
    return np.random.default_rng((*seed, 3, epoch)).permutation(np.concatenate(streams))


def allocate_binary_examples(positive_share: float, example_count: int) -> np.ndarray:
    """Return the number of negatives and positives among `example_count` examples, with at least one of each."""
    positive_count = min(max(1, round(positive_share * example_count)), example_count - 1)
    return np.array([example_count - positive_count, positive_count])


def allocate_balanced_examples(
    frequencies: np.ndarray, max_oversampling: float | None, example_count: int
) -> np.ndarray:
    """Return each class's number of examples: equal, but at most `max_oversampling` times its share `frequencies`.

    Each class that has an image gets at least one example, so `example_count` must be at least their number.
    """
    is_present = frequencies > 0
    limits = is_present * 1.0 if max_oversampling is None else max_oversampling * frequencies
    shares = np.zeros(len(limits))
    for rank, index in enumerate(np.argsort(limits, kind="stable")):
        shares[index] = min(limits[index], (1 - shares.sum()) / (len(limits) - rank))
    boundaries = np.round(np.cumsum(shares) / shares.sum() * (example_count - is_present.sum()))
    return np.diff(boundaries, prepend=0).astype(int) + is_present
