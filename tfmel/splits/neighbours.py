"""Approximate nearest neighbours by cross-polytope locality-sensitive hashing, in O(n log n) time."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from tfmel.utils.system import count_cores

NO_NEIGHBOUR = -1
BLOCK_SIZE = 64  # each hash table sorts the vectors, and compares all pairs within blocks of this size
HASH_DIMENSIONS = 32
CHUNK_SIZE = 64 * BLOCK_SIZE


def map_chunks[T](function: Callable[[np.ndarray], T], array: np.ndarray, chunk_size: int) -> list[T]:
    """Apply `function` on every core to chunks of `array`. Chunks keep temporary arrays within the CPU cache."""
    chunks = np.split(array, range(chunk_size, len(array), chunk_size))
    if len(chunks) == 1:
        return [function(array)]
    with ThreadPoolExecutor(min(count_cores(), 4)) as executor:  # more threads only contend for the GIL
        return list(executor.map(function, chunks))


def fit_projection(sample: np.ndarray, dimensions: int) -> Callable[[np.ndarray], np.ndarray]:
    """Fit a whitening PCA of `dimensions` components to `sample`. It maps features to int8 vectors of norm 127."""
    mean = sample.mean(axis=0)
    variances, components = np.linalg.eigh((sample - mean).T @ (sample - mean))
    matrix = (components / np.sqrt(variances + 1e-3 * variances[-1] + 1e-9))[:, -dimensions:].astype("float32")
    return lambda features: quantize_unit_vectors((features - mean) @ matrix)


def quantize_unit_vectors(vectors: np.ndarray) -> np.ndarray:
    """Scale each of `vectors` to norm 127 and round it to int8, which takes a quarter of the memory."""
    return np.rint(vectors * (127 / np.sqrt(np.vecdot(vectors, vectors) + 1e-12))[:, None]).astype("int8")


def sort_by_hash(vectors: np.ndarray, seed: int) -> np.ndarray:
    """Return an order of `vectors` in which similar ones are likely to be close. Each `seed` gives another."""
    rng = np.random.default_rng(seed)
    rotations = np.linalg.qr(rng.standard_normal((3, vectors.shape[1], HASH_DIMENSIONS), "float32")).Q
    vertices = np.concatenate([rotations, -rotations], axis=2)

    def compute_keys(chunk: np.ndarray) -> np.ndarray:
        nearest_vertices = (chunk.astype("float32") @ vertices).argmax(axis=2)
        return np.ravel_multi_index(tuple(nearest_vertices), (2 * HASH_DIMENSIONS,) * len(vertices))

    keys = np.concatenate(map_chunks(compute_keys, vectors, CHUNK_SIZE))
    return np.roll(np.argsort(keys), rng.integers(BLOCK_SIZE))  # shifts the block boundaries


def find_nearest_neighbours(
    vectors: np.ndarray, exclusions: Sequence[np.ndarray], table_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the approximate nearest neighbour of each vector, or NO_NEIGHBOUR, and their dot product.

    Args:
        vectors: int8 vectors of equal norm.
        exclusions: Arrays with a label for each vector. Vectors that share a label in any are not neighbours.
        table_count: The number of hash tables. Recall and time both grow with it.
    """
    neighbours, similarities = np.full(len(vectors), NO_NEIGHBOUR), np.full(len(vectors), -np.inf, "float32")
    exclusions = [labels.astype("int32") for labels in exclusions]

    def search_blocks(indices: np.ndarray) -> None:
        blocks = np.pad(indices, (0, -len(indices) % BLOCK_SIZE), "edge").reshape(-1, BLOCK_SIZE)
        block_vectors = vectors.take(blocks, axis=0).astype("float32")
        products = block_vectors @ np.ascontiguousarray(block_vectors.mT)
        for labels in exclusions:
            block_labels = labels[blocks]
            np.copyto(products, -np.inf, where=block_labels[:, :, None] == block_labels[:, None])
        best = products.argmax(axis=2)
        best_products = np.take_along_axis(products, best[..., None], axis=2)[..., 0]
        is_closer = best_products > similarities[blocks]
        neighbours[blocks[is_closer]] = np.take_along_axis(blocks, best, axis=1)[is_closer]
        similarities[blocks[is_closer]] = best_products[is_closer]

    for seed in range(table_count if len(vectors) > BLOCK_SIZE else 1):
        map_chunks(search_blocks, sort_by_hash(vectors, seed), CHUNK_SIZE)
    return neighbours, similarities
