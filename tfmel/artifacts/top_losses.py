"""The validation images with the highest losses, stored as thumbnails with their Grad-CAM heatmaps."""

import io
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageOps

from tfmel.records.locations import ImageLocations
from tfmel.splits.interleaving import interleave_classes
from tfmel.utils.arrays import read_arrays, write_arrays

TOP_LOSSES_FILE = "mistakes.safetensors"
STORED_KEYS = ("places", "pictures", "heat")  # of the fields of `TopLosses`, in order
COUNT_PER_CLASS, THUMBNAIL_SIZE = 6, 144


class TopLosses(NamedTuple):
    """The indices, thumbnails and heatmaps of the images with the highest losses."""

    indices: np.ndarray  # rows of the fold's oof.csv
    images: np.ndarray
    heatmaps: np.ndarray

    @classmethod
    def read(cls, directory: Path) -> "TopLosses":
        """Read them from a fold's or an evaluation's `directory`."""
        arrays = read_arrays(directory / TOP_LOSSES_FILE)[0]
        return cls(*(arrays[key] for key in STORED_KEYS))

    def write(self, directory: Path) -> None:
        """Store them in `directory`."""
        write_arrays(directory / TOP_LOSSES_FILE, dict(zip(STORED_KEYS, self, strict=True)))

    @classmethod
    def collect(
        cls,
        targets: np.ndarray,
        scores: np.ndarray,
        images: ImageLocations,
        compute_heatmaps: Callable[[np.ndarray], np.ndarray],
    ) -> "TopLosses":
        """Select among `images` by `targets` and `scores`. `compute_heatmaps` takes the selected indices."""
        indices = select_top_losses(targets, scores)
        return cls(
            indices, np.stack([create_thumbnail(images.read(index)) for index in indices]), compute_heatmaps(indices)
        )


def select_top_losses(targets: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """Return the indices of the positive `targets` with the lowest `scores`, then the negatives with the highest.

    For multiclass, return those whose own class has the lowest probability, taking the classes in turn.
    """
    if scores.ndim == 2:
        order = np.argsort(scores[np.arange(len(targets)), targets], kind="stable")
        return interleave_classes(order, targets)[: 2 * COUNT_PER_CLASS]
    ascending, descending = np.argsort(scores, kind="stable"), np.argsort(-scores, kind="stable")
    return np.concatenate(
        [ascending[targets[ascending] == 1][:COUNT_PER_CLASS], descending[targets[descending] == 0][:COUNT_PER_CLASS]]
    )


def create_thumbnail(encoded: bytes, size: int = THUMBNAIL_SIZE) -> np.ndarray:
    """Decode `encoded` and return its centre square as an RGB array of `size` pixels."""
    return np.asarray(ImageOps.fit(Image.open(io.BytesIO(encoded)).convert("RGB"), (size, size)))
