"""Ordering images so that any prefix holds every class."""

import numpy as np
import pandas as pd


def interleave_classes(order: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Return the indices `order`, taking the classes of `targets` in turn and keeping the order within each."""
    ranks = pd.Series(targets[order]).groupby(targets[order]).cumcount().to_numpy()
    return order[np.argsort(ranks, kind="stable")]
