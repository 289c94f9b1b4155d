"""Grouping duplicate images by content, in O(n log n) time. docs/leaks.md gives the recall and false positives."""

from collections.abc import Callable

import numpy as np
from threadpoolctl import threadpool_limits

from tfmel.imaging.perceptual_hash import GRID_SIZE, HASH_LENGTH, IDCT_MATRIX, get_thumbnails
from tfmel.splits import alignment, keypoints
from tfmel.splits.keypoints import PATCH_COUNT
from tfmel.splits.neighbours import NO_NEIGHBOUR, find_nearest_neighbours, fit_projection, map_chunks

# Each is between the similarity of the closest different lesions and that of heavily compressed duplicates.
HASH_THRESHOLD, ALIGNED_THRESHOLD = 0.89, 0.78
MIN_COARSE_SIMILARITY = 0.7
MIN_PATCH_CORRELATION = 0.85
CANDIDATES_PER_IMAGE = 2
HASH_TABLE_COUNT, PATCH_TABLE_COUNT = 10, 16
HASH_VECTOR_LENGTH, PATCH_VECTOR_LENGTH = 64, 32
PCA_SAMPLE_SIZE = 1024
IMAGE_CHUNK_SIZE, PAIR_CHUNK_SIZE = 128, 2048


def label_components(node_count: int, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the connected component of each of `node_count` nodes, given edges from `first` to `second`."""
    # SciPy takes 0.2 s to import, and unlabelled images are never grouped.
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    graph = coo_array((np.ones(len(first), bool), (first, second)), (node_count, node_count))
    return connected_components(graph, directed=False)[1]


def group_duplicates(perceptual_hashes: np.ndarray, partitions: np.ndarray | None = None) -> np.ndarray:
    """Return a label for each image, shared by its duplicates.

    Re-encoded, resized, flipped and transposed duplicates are found by their hashes. Cropped and rotated ones are
    found by their thumbnails, if both images have one.

    Args:
        perceptual_hashes: One row for each image.
        partitions: A label for each image. If given, thumbnails are compared only between different partitions.
    """
    groups = np.arange(len(perceptual_hashes))
    rows = np.flatnonzero(perceptual_hashes[:, :HASH_LENGTH].any(axis=1))
    # The search is approximate. Sorting by content makes its result independent of the order of the rows.
    rows = rows[np.argsort(np.ascontiguousarray(perceptual_hashes[rows, :HASH_LENGTH]).view(f"S{HASH_LENGTH}")[:, 0])]
    if len(rows) < 2:
        return groups
    with threadpool_limits(1):  # map_chunks uses every core already
        for compute_features in (lambda hashes: hashes.astype("float32"), compute_dihedral_invariants):
            groups = merge_matches(groups, rows, HashMatcher(perceptual_hashes, rows, compute_features).find_pairs)
        thumbnails = get_thumbnails(perceptual_hashes)
        rows = rows[thumbnails.any(axis=(1, 2))[rows]]
        partitions = None if partitions is None else partitions[rows]
        if len(rows if partitions is None else np.unique(partitions)) > 1:
            groups = merge_matches(groups, rows, ThumbnailMatcher(thumbnails[rows], partitions).find_pairs)
    return groups


def merge_matches(
    groups: np.ndarray, rows: np.ndarray, find_pairs: Callable[[np.ndarray, np.ndarray], np.ndarray]
) -> np.ndarray:
    """Merge the `groups` of the pairs that `find_pairs` returns, which are indices into `rows`.

    A search gives only an image's nearest match. As in Boruvka's algorithm, it is repeated among the groups that
    have several images, which joins the fragments of a large set of duplicates in a logarithmic number of rounds.
    """
    indices = np.arange(len(rows))
    while len(pairs := find_pairs(indices, groups[rows])):
        groups = label_components(len(groups), *groups[rows[pairs]].T)[groups]
        indices = np.flatnonzero(np.bincount(groups)[groups[rows]] > 1)
    return groups


def sample_rows(array: np.ndarray) -> np.ndarray:
    """Return at most PCA_SAMPLE_SIZE evenly spaced rows of `array`."""
    return array[:: -(-len(array) // PCA_SAMPLE_SIZE)]


def compute_dihedral_invariants(hashes: np.ndarray) -> np.ndarray:
    """Return features of `hashes` that flips and transposes preserve, since they negate or swap DCT coefficients."""
    basis = IDCT_MATRIX.astype("float32")
    magnitudes = np.abs(basis.T @ hashes.reshape(-1, GRID_SIZE, GRID_SIZE).astype("float32") @ basis)
    is_upper = np.triu(np.ones((GRID_SIZE, GRID_SIZE), bool))
    return np.where(is_upper, magnitudes + magnitudes.mT, np.abs(magnitudes - magnitudes.mT)).reshape(-1, HASH_LENGTH)


def orient_images(images: np.ndarray) -> list[np.ndarray]:
    """Return views of `images` in all eight orientations, given that their first two axes are rows and columns."""
    return [np.rot90(base, turns) for base in (images, images.swapaxes(0, 1)) for turns in range(4)]


class HashMatcher:
    """Finds pairs of `rows` that are neighbours by `compute_features` and reach HASH_THRESHOLD in any orientation."""

    def __init__(
        self, perceptual_hashes: np.ndarray, rows: np.ndarray, compute_features: Callable[[np.ndarray], np.ndarray]
    ) -> None:
        self.hashes, self.thumbnails, self.rows = (
            perceptual_hashes[rows, :HASH_LENGTH],
            get_thumbnails(perceptual_hashes),
            rows,
        )
        project = fit_projection(compute_features(sample_rows(self.hashes)), HASH_VECTOR_LENGTH)
        self.vectors = np.concatenate(
            map_chunks(lambda chunk: project(compute_features(chunk)), self.hashes, PAIR_CHUNK_SIZE)
        )

    def find_pairs(self, indices: np.ndarray, groups: np.ndarray) -> np.ndarray:
        """Return the matching pairs among the images at `indices` that are in different `groups`."""
        neighbours, _ = find_nearest_neighbours(self.vectors[indices], [groups[indices]], HASH_TABLE_COUNT)
        pairs = np.stack([indices, indices[neighbours]], axis=1)[neighbours != NO_NEIGHBOUR]
        return np.concatenate(map_chunks(self.verify_pairs, pairs, 4 * IMAGE_CHUNK_SIZE))

    def verify_pairs(self, pairs: np.ndarray) -> np.ndarray:
        """Return those of `pairs` that are duplicates."""
        first, second = (
            np.ascontiguousarray(hashes.T, "float32").reshape(GRID_SIZE, GRID_SIZE, -1)
            for hashes in self.hashes[pairs.T]
        )
        products = np.array([np.einsum("rcp,rcp->p", first, oriented) for oriented in orient_images(second)])
        norms = np.sqrt(np.einsum("rcp,rcp->p", first, first) * np.einsum("rcp,rcp->p", second, second))
        is_match = products.max(axis=0) >= HASH_THRESHOLD * norms
        pairs, orientations = pairs[is_match], products.argmax(axis=0)[is_match]
        if not self.thumbnails.size:
            return pairs
        # The black corners of a rotated image dominate its hash, so unrelated images at one angle have similar hashes.
        first, second = self.thumbnails[self.rows[pairs.T]]
        second = np.array(orient_images(second.transpose(1, 2, 0)))[orientations, :, :, np.arange(len(pairs))]
        has_thumbnails = first.any(axis=(1, 2)) & second.any(axis=(1, 2))
        return pairs[~has_thumbnails | (alignment.compute_coarse_similarity(first, second) >= MIN_COARSE_SIMILARITY)]


class ThumbnailMatcher:
    """Finds pairs of `thumbnails`, in different `partitions`, that reach ALIGNED_THRESHOLD once registered.

    Matching keypoint descriptors propose a pair and its transform, which registration then refines and verifies.
    """

    def __init__(self, thumbnails: np.ndarray, partitions: np.ndarray | None) -> None:
        self.thumbnails, self.partitions = thumbnails, partitions
        self.details = np.empty(thumbnails.shape, "int8")
        self.keypoints = np.empty((len(thumbnails), keypoints.KEYPOINT_COUNT, 2), "float32")
        self.spectra = np.concatenate(map_chunks(self.describe_images, np.arange(len(thumbnails)), IMAGE_CHUNK_SIZE))
        sample = sample_rows(self.spectra.reshape(len(thumbnails), -1)).reshape(-1, *keypoints.SPECTRUM_SHAPE)
        project = fit_projection(keypoints.compute_descriptors(sample), PATCH_VECTOR_LENGTH)
        self.vectors = np.concatenate(
            map_chunks(lambda spectra: project(keypoints.compute_descriptors(spectra)), self.spectra, PAIR_CHUNK_SIZE)
        )

    def describe_images(self, indices: np.ndarray) -> np.ndarray:
        """Store the detail and keypoints of the images at `indices`, and return their patch spectra."""
        thumbnails = alignment.inpaint_padding(self.thumbnails[indices])
        self.details[indices] = details = alignment.compute_coarse_detail(thumbnails)
        self.keypoints[indices] = points = keypoints.detect_keypoints(thumbnails)
        return keypoints.compute_patch_spectra(details, points)

    def find_pairs(self, indices: np.ndarray, groups: np.ndarray) -> np.ndarray:
        """Return the matching pairs among the images at `indices` that are in different `groups`."""
        patches = (indices[:, None] * PATCH_COUNT + np.arange(PATCH_COUNT)).ravel()
        exclusions = [labels[indices].repeat(PATCH_COUNT) for labels in (groups, self.partitions) if labels is not None]
        neighbours, similarities = find_nearest_neighbours(self.vectors[patches], exclusions, PATCH_TABLE_COUNT)
        patch_pairs = np.stack([patches, patches[neighbours]], axis=1)
        matches = map_chunks(
            lambda pairs: keypoints.match_patches(*self.spectra.take(pairs.T, axis=0)), patch_pairs, PAIR_CHUNK_SIZE
        )
        correlations, orientations = map(np.concatenate, zip(*matches, strict=True))
        scores = np.where(correlations >= MIN_PATCH_CORRELATION, similarities, -np.inf)
        best = np.argsort(scores.reshape(-1, PATCH_COUNT), axis=1)[:, -CANDIDATES_PER_IMAGE:]
        candidates = (best + PATCH_COUNT * np.arange(len(indices))[:, None]).ravel()
        candidates = candidates[np.isfinite(scores[candidates])]
        return np.concatenate(
            map_chunks(
                lambda chunk: self.verify_pairs(patch_pairs[chunk], orientations[chunk]),
                candidates,
                2 * IMAGE_CHUNK_SIZE,
            )
        )

    def verify_pairs(self, patch_pairs: np.ndarray, orientations: np.ndarray) -> np.ndarray:
        """Return the image pairs of those `patch_pairs`, matched at `orientations`, that verify as duplicates."""
        pairs, transforms = (
            patch_pairs // PATCH_COUNT,
            keypoints.estimate_transforms(self.keypoints, patch_pairs, orientations),
        )
        first, second = self.details[pairs.T]
        registered, transforms = alignment.refine_transforms(first, second, transforms)
        first, second = self.thumbnails[pairs[registered].T]
        similarities = alignment.compute_aligned_similarity(first, second, transforms)
        return pairs[registered][similarities >= ALIGNED_THRESHOLD]
