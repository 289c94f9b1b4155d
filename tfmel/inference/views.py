"""Test-time views, built on the host. They equal those of the input pipelines, up to rounding."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from tfmel.augmentation.geometry import orient_images
from tfmel.augmentation.policies import AugmentationPolicy
from tfmel.inference.numpy_ops import NUMPY_OPS

VIEW_SEED_STRIDE = 1024  # above the largest `tta`


def compute_view_seeds(seed: int, fold: int, content_hashes: np.ndarray, view_count: int) -> np.ndarray:
    """Return int64 seeds of shape (images * `view_count`, 2) for the random views of `fold` in a run with `seed`.

    Each fold samples its own views, so that averaging folds also averages over more views. Seeding by `content_hashes`
    makes a score independent of the image's name and position.
    """
    fold_seed = int(np.random.default_rng((seed, fold, 5)).integers(2**40))
    view_seeds = np.tile(fold_seed * VIEW_SEED_STRIDE + np.arange(view_count), len(content_hashes))
    return np.stack([np.repeat(content_hashes, view_count), view_seeds], axis=1)


@lru_cache(4)
def compute_dihedral_indices(size: int, view_count: int) -> np.ndarray:
    """Return the row-major source of each pixel in the first `view_count` dihedral views of side `size`."""
    indices = np.broadcast_to(np.arange(size**2).reshape(size, size), (view_count, size, size))
    return orient_images(NUMPY_OPS, indices, np.arange(view_count))


@dataclass(frozen=True)
class ViewSampler:
    """The `count` test-time views of a run: random ones of the augmentation `policy`, or dihedral if that is None."""

    count: int
    policy: str | None
    seed: int

    def build_dihedral_views(self, pixels: np.ndarray) -> np.ndarray:
        """Return the views of each of the uint8 images `pixels`, consecutively."""
        views = pixels.reshape(len(pixels), -1, 3).take(compute_dihedral_indices(pixels.shape[1], self.count), axis=1)
        return views.reshape(-1, *pixels.shape[1:])

    def build_random_views(self, pixels: np.ndarray, content_hashes: np.ndarray, fold: int) -> np.ndarray:
        """Return the views that `fold` takes of each of the uint8 images `pixels`, consecutively."""
        policy = AugmentationPolicy(self.policy or "none")
        parameters = policy.sample_parameters(compute_view_seeds(self.seed, fold, content_hashes, self.count))
        # A batch of one image runs only the sampled ops.
        views = [
            policy.apply(
                NUMPY_OPS,
                pixels[index // self.count][None],
                {name: values[index][None] for name, values in parameters.items()},
            )
            for index in range(len(pixels) * self.count)
        ]
        return np.concatenate(views)
