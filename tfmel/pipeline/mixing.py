"""Sampling the image pairs of mixup (arXiv 1710.09412) and SMOTE."""

import io
from typing import NamedTuple

import numpy as np
from PIL import Image

from tfmel.records.locations import ImageLocations

NEIGHBOUR_COUNT, THUMBNAIL_SIZE = 5, 8


class MixingPlan(NamedTuple):
    """For each example, the index and weight of the image mixed into it. A weight of 0 leaves the image unchanged."""

    pair_indices: np.ndarray
    mixing_weights: np.ndarray


def sample_mixup(example_count: int, batch_size: int, alpha: float, rng: np.random.Generator) -> MixingPlan:
    """Pair examples within each batch, so that no image is decoded twice. `pair_indices` are example indices."""
    batch_indices, indices = np.divmod(np.arange(example_count), batch_size)
    mixing_weights = rng.beta(alpha, alpha, example_count)
    # The order is already random, so adjacent examples are random pairs, and the same on any number of hosts.
    pair_indices = batch_indices * batch_size + np.minimum(indices ^ 1, batch_size - 1)
    return MixingPlan(pair_indices, np.minimum(mixing_weights, 1 - mixing_weights).astype("float32"))


def find_nearest_images(images: ImageLocations, image_indices: np.ndarray) -> np.ndarray:
    """Return, the nearest neighbours of each of `image_indices` among the others, by thumbnail distance."""
    from sklearn.neighbors import NearestNeighbors

    def read_thumbnail(image_index: int) -> np.ndarray:
        image, shape = Image.open(io.BytesIO(images.read(image_index))), (THUMBNAIL_SIZE, THUMBNAIL_SIZE)
        image.draft("RGB", shape)
        return np.asarray(image.convert("RGB").resize(shape, Image.Resampling.BOX), float).ravel()

    neighbour_model = NearestNeighbors(n_neighbors=min(NEIGHBOUR_COUNT, len(image_indices) - 1)).fit(
        list(map(read_thumbnail, image_indices))
    )
    return image_indices[neighbour_model.kneighbors(return_distance=False)]


def sample_smote(
    image_indices: np.ndarray,
    positive_indices: np.ndarray,
    neighbours: np.ndarray,
    probability: float,
    rng: np.random.Generator,
) -> MixingPlan:
    """Interpolate each positive example towards a neighbour with `probability`. `pair_indices` are image indices.

    Args:
        image_indices: The image index of each example.
        positive_indices: The sorted image indices of the positives.
        neighbours: For each of `positive_indices`, the result of `find_nearest_images`.
        probability: The probability of interpolating a positive example.
        rng: The random number generator.
    """
    is_mixed = np.isin(image_indices, positive_indices) & (rng.random(len(image_indices)) < probability)
    neighbour_indices = rng.integers(neighbours.shape[1], size=is_mixed.sum())
    pair_indices = image_indices.copy()
    pair_indices[is_mixed] = neighbours[np.searchsorted(positive_indices, image_indices[is_mixed]), neighbour_indices]
    return MixingPlan(pair_indices, (is_mixed * rng.random(len(image_indices))).astype("float32"))
