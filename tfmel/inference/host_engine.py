"""An engine that builds test-time views in NumPy, and runs each fold as a function of arrays."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import cache

import numpy as np

from tfmel.augmentation.content_hash import compute_content_hashes
from tfmel.inference.scorers import EncodedImages, NetworkScorer
from tfmel.metrics.probabilities import compute_probabilities
from tfmel.pipeline.decoding import decode_image
from tfmel.utils.errors import UserError
from tfmel.utils.system import count_cores

# Takes float32 `pixels`, and `metadata` if the network has that input. Returns the logits and the embeddings.
NetworkFunction = Callable[[dict[str, np.ndarray]], tuple[np.ndarray, np.ndarray]]
ProgressTracker = Callable[[str, int], AbstractContextManager[Callable[[int], object]]]
BATCH_PIXELS_PER_CORE = 2**16  # the activations of larger batches leave the caches
MAX_BLOCK_PIXELS = 2**22  # of the views that are in memory at once


def hide_progress(label: str, total: int) -> AbstractContextManager[Callable[[int], object]]:
    """A `ProgressTracker` that shows nothing."""
    return nullcontext(lambda count: None)


def compute_batch_size(size: int) -> int:
    """Return the number of images of side `size` that a CPU scores at once."""
    return max(1, BATCH_PIXELS_PER_CORE * count_cores() // size**2)


class HostEngine:
    """Runs the folds of `network`. `load_fold` returns a fold's function, and is called once, on first use.

    Once the folds are loaded it has no mutable state, so threads may share it.
    """

    def __init__(
        self,
        network: NetworkScorer,
        load_fold: Callable[[int], NetworkFunction],
        track_progress: ProgressTracker = hide_progress,
        batch_size: int | None = None,
    ) -> None:
        self.network, self.load_fold, self.track_progress = network, cache(load_fold), track_progress
        self.batch_size = batch_size or compute_batch_size(network.size)

    def run_fold(self, fold: int, pixels: np.ndarray, metadata: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
        """Return the logits and embeddings of `fold` for the uint8 `pixels`, each with a row of `metadata`."""
        function, batch_size = self.load_fold(fold), self.batch_size
        inputs = {"pixels": pixels} | ({} if metadata is None else {"metadata": metadata})
        outputs = [
            function({name: values[start : start + batch_size].astype("float32") for name, values in inputs.items()})
            for start in range(0, len(pixels), batch_size)
        ]
        logits, embeddings = map(np.concatenate, zip(*outputs, strict=True))
        if not np.isfinite(logits).all():
            raise UserError(f"The predictions of fold {fold} are not finite. Train a new run with a lower lr")
        return logits, embeddings

    def iterate_blocks(
        self, images: EncodedImages, view_count: int, label: str
    ) -> Iterator[tuple[slice, list[bytes], np.ndarray]]:
        """Yield the rows, JPEGs and pixels of each block of `images`, showing progress under `label`."""
        block_size = max(1, MAX_BLOCK_PIXELS // (view_count * self.network.size**2))
        with self.track_progress(label, len(images)) as advance:
            for start in range(0, len(images), block_size):
                encoded = [images.read(row) for row in range(start, min(start + block_size, len(images)))]
                pixels = np.stack([decode_image(jpeg, self.network.size) for jpeg in encoded])
                yield slice(start, start + block_size), encoded, pixels
                advance(len(encoded))

    def score_block(self, encoded: list[bytes], pixels: np.ndarray, metadata: np.ndarray | None) -> np.ndarray:
        """Return the result of `score_folds` for one block."""
        folds, sampler, task = self.network.folds, self.network.views, self.network.task
        if sampler.policy:
            content_hashes = compute_content_hashes(encoded)
            fold_views: Iterable[np.ndarray] = (sampler.build_random_views(pixels, content_hashes, k) for k in folds)
        else:
            fold_views = [sampler.build_dihedral_views(pixels)] * len(folds)
        view_metadata = None if metadata is None else metadata.repeat(sampler.count, axis=0)
        logits = [self.run_fold(fold, views, view_metadata)[0] for fold, views in zip(folds, fold_views, strict=True)]
        probabilities = compute_probabilities(np.stack(logits), task)
        return probabilities.reshape(len(folds), len(pixels), sampler.count, *task.score_shape).mean(axis=2)

    def score_folds(self, images: EncodedImages, metadata: np.ndarray | None) -> np.ndarray:
        blocks = [
            self.score_block(encoded, pixels, None if metadata is None else metadata[rows])
            for rows, encoded, pixels in self.iterate_blocks(images, self.network.views.count, "Predicting")
        ]
        return np.concatenate(blocks, axis=1)

    def embed(self, images: EncodedImages, fold: int) -> np.ndarray:
        parts = [
            self.run_fold(fold, pixels, self.network.build_missing_metadata(len(pixels)))[1]
            for _, _, pixels in self.iterate_blocks(images, 1, "Embedding")
        ]
        return np.concatenate(parts)
