"""The interface of the input pipelines."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any

import numpy as np

from tfmel.augmentation.content_hash import compute_content_hashes
from tfmel.pipeline.plans import BatchPlan
from tfmel.records.locations import ImageLocations

Batches = Iterable[Any]  # a `tf.data.Dataset` on TensorFlow, and `Chunk`s on JAX
HASH_BLOCK_BYTES = 2**26
NOT_HASHED = -1


class InputPipeline(ABC):
    """Turns `BatchPlan`s over `images` into batches of uint8 pixels whose side is `size`."""

    description: str
    is_resident = False  # whether the decoded images occupy device memory

    def __init__(self, images: ImageLocations, size: int) -> None:
        self.images, self.size = images, size
        self.content_hashes = np.full(len(images), NOT_HASHED, "int64")

    @abstractmethod
    def build_batches(self, plan: BatchPlan) -> Batches:
        """Return the plan's batches, in the form that the backend's steps take."""

    def precompile(self, plan: BatchPlan) -> Any:
        """Start compiling for plans like `plan`, and return the shapes of a step's inputs if the backend needs them."""
        return None

    def get_content_hashes(self, rows: np.ndarray) -> np.ndarray:
        """Return a hash of each encoded image, reading it at most once."""
        missing = rows[self.content_hashes[rows] == NOT_HASHED]
        for block in np.array_split(missing, self.images.length[missing].sum() // HASH_BLOCK_BYTES + 1):
            if len(block):
                self.content_hashes[block] = compute_content_hashes([self.images.read(row) for row in block])
        return self.content_hashes[rows]
