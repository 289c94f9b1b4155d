"""Each fold's scores of one sample of the training images, which show how much the folds' models disagree."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tfmel.utils.arrays import read_arrays, write_arrays

PROBE_FILE = "probe.safetensors"
PROBE_IMAGE_COUNT, MIN_COUNT_PER_CLASS = 256, 32


def select_probe_rows(targets: np.ndarray, training_rows: np.ndarray) -> np.ndarray:
    """Return those of a fold's `training_rows` that are in the sample, which the main records' `targets` determine."""
    order, classes = np.random.default_rng(0).permutation(len(targets)), np.unique(targets)
    count = max(PROBE_IMAGE_COUNT // len(classes), MIN_COUNT_PER_CLASS)
    sample = np.concatenate([order[targets[order] == target][:count] for target in classes])
    return np.intersect1d(sample, training_rows)


class FoldProbe(NamedTuple):
    """The rows of `select_probe_rows`, their class indices, and their scores as `predict` computes them."""

    rows: np.ndarray
    targets: np.ndarray
    scores: np.ndarray

    def write(self, directory: Path) -> None:
        """Store the probe in a fold's `directory`."""
        write_arrays(directory / PROBE_FILE, self._asdict())


def read_probes(directories: Sequence[Path]) -> tuple[np.ndarray, np.ndarray] | None:
    """Return the sample's targets and the scores of the folds in `directories`, or None unless all have a probe.

    The scores have shape (folds, images, ...), and are NaN where a fold did not train on an image.
    """
    paths = [directory / PROBE_FILE for directory in directories]
    if len(paths) < 2 or not all(path.exists() for path in paths):
        return None
    probes = [FoldProbe(**read_arrays(path)[0]) for path in paths]
    rows = np.unique(np.concatenate([probe.rows for probe in probes]))
    targets, scores = np.zeros(len(rows), int), np.full((len(probes), len(rows), *probes[0].scores.shape[1:]), np.nan)
    for fold_scores, probe in zip(scores, probes, strict=True):
        positions = np.searchsorted(rows, probe.rows)
        targets[positions], fold_scores[positions] = probe.targets, probe.scores
    return targets, scores
