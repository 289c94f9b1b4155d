"""Hair removal: detection by black-hat filtering or robust PCA, then inpainting.

The morphology equals `scipy.ndimage`'s. It is in NumPy because exports run this module without SciPy.
"""

from collections.abc import Callable
from functools import reduce

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

MAX_HAIR_WIDTH = 0.02  # of the side
MIN_HAIR_CONTRAST = 20  # grey levels
MIN_HAIR_LENGTH = 0.1  # of the side: dots, globules and most pigment network are shorter
PCA_ITERATIONS = 12


def compute_window_size(side: int, fraction: float) -> int:
    """Return the odd size, at least 3, nearest to `fraction` of `side`."""
    return max(3, 2 * round(side * fraction / 2) + 1)


def reduce_windows(values: np.ndarray, size: int, combine: np.ufunc) -> np.ndarray:
    """Reduce each square window of odd `size` in the square `values` with `combine`, mirroring the borders."""
    side, padded = len(values), np.pad(values, size // 2, "symmetric")
    rows = reduce(combine, (padded[offset : offset + side] for offset in range(size)))
    return reduce(combine, (rows[:, offset : offset + side] for offset in range(size)))


def compute_blackhat_response(grey: np.ndarray) -> np.ndarray:
    """Return the black top-hat transform of the square image `grey`."""
    size = compute_window_size(len(grey), MAX_HAIR_WIDTH)
    return reduce_windows(reduce_windows(grey, size, np.maximum), size, np.minimum) - grey


def extract_sparse_component(matrix: np.ndarray) -> np.ndarray:
    """Return the sparse part of a tall `matrix`, by the inexact augmented Lagrangian method (arXiv 1009.5055)."""
    weight, sparse, dual = len(matrix) ** -0.5, np.zeros_like(matrix), np.zeros_like(matrix)
    step = float(np.linalg.norm(matrix)) / 10 + 1e-6
    for _ in range(PCA_ITERATIONS):
        residual = matrix - sparse + dual
        # The small Gram matrix gives the singular values far faster than an SVD.
        eigenvalues, eigenvectors = np.linalg.eigh((residual.T @ residual).astype("float64"))
        shrinkage = np.maximum(1 - step / np.sqrt(np.maximum(eigenvalues, 1e-12)), 0)
        residual = matrix + dual - residual @ ((eigenvectors * shrinkage) @ eigenvectors.T).astype("float32")
        dual = np.clip(residual, -weight * step, weight * step)
        sparse = residual - dual
        dual, step = dual / 1.5, step / 1.5
    return sparse


def compute_robust_pca_response(grey: np.ndarray) -> np.ndarray:
    """Return the negated sparse component of `grey`. Overlapping skin patches have low rank, and hair is sparse."""
    stride = max(2, round(len(grey) * MAX_HAIR_WIDTH))
    padded = np.pad(grey, (stride, stride + -len(grey) % stride), "reflect")
    patches = sliding_window_view(padded, (2 * stride, 2 * stride))[::stride, ::stride]
    rows = patches.reshape(-1, 4 * stride**2)
    sparse = extract_sparse_component(rows - np.median(rows, axis=1, keepdims=True)).reshape(
        *patches.shape[:2], 2, stride, 2, stride
    )
    # Each pixel lies in four patches, once in each quarter.
    count = len(patches) - 1
    total = sum(sparse[1 - y : 1 - y + count, 1 - x : 1 - x + count, y, :, x] for y in (0, 1) for x in (0, 1))
    return -np.transpose(total, (0, 2, 1, 3)).reshape(count * stride, -1)[: len(grey), : len(grey)] / 4


def label_components(y: np.ndarray, x: np.ndarray, side: int) -> np.ndarray:
    """Return, for each pixel (`y`, `x`) of an image of `side`, the index of the first pixel 8-connected to it."""
    labels, indices = np.arange(len(y)), np.full((side + 1, side + 2), -1)
    indices[y, x + 1] = labels
    neighbours = np.stack([indices[y + dy, x + 1 + dx] for dy, dx in ((0, 1), (1, -1), (1, 0), (1, 1))])
    edges = np.stack([np.nonzero(neighbours >= 0)[1], neighbours[neighbours >= 0]])
    # Union-find over all edges at once: each root joins its smallest neighbouring root, then paths are compressed.
    while edges.size:
        np.minimum.at(labels, edges.max(axis=0), edges.min(axis=0))
        while not np.array_equal(roots := labels[labels], labels):
            labels = roots
        edges = labels[edges]
        edges = edges[:, edges[0] != edges[1]]
    return labels


def compute_hair_mask(response: np.ndarray) -> np.ndarray:
    """Return the dilated mask of the long connected components in the thresholded `response`."""
    y, x = np.nonzero(response > MIN_HAIR_CONTRAST)
    labels, extents = label_components(y, x, len(response)), []
    for coordinates in (y, x):
        low, high = coordinates.copy(), coordinates.copy()
        np.minimum.at(low, labels, coordinates)
        np.maximum.at(high, labels, coordinates)
        extents.append((high - low + 1)[labels])
    mask = np.zeros(np.add(response.shape, 2), bool)
    mask[y + 1, x + 1] = np.hypot(*extents) > MIN_HAIR_LENGTH * len(response)
    return mask[1:-1, 1:-1] | mask[:-2, 1:-1] | mask[2:, 1:-1] | mask[1:-1, :-2] | mask[1:-1, 2:]


def inpaint_mask(pixels: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Fill `mask` in `pixels` from its boundary inwards, each pixel with the mean of its known neighbours."""
    values, known = np.pad(pixels * ~mask[..., None], ((1, 1), (1, 1), (0, 0))).astype("float32"), np.pad(~mask, 1)
    y, x = np.array(np.nonzero(mask)) + 1
    while len(y) and known.any():
        neighbours = [(y + dy, x + dx) for dy in (-1, 0, 1) for dx in (-1, 0, 1)]
        counts, sums = (
            np.sum([known[index] for index in neighbours], 0),
            np.sum([values[index] for index in neighbours], 0),
        )
        is_boundary = counts > 0
        values[y[is_boundary], x[is_boundary]], known[y[is_boundary], x[is_boundary]] = (
            sums[is_boundary] / counts[is_boundary, None],
            True,
        )
        y, x = y[~is_boundary], x[~is_boundary]
    return np.rint(values[1:-1, 1:-1]).astype("uint8") if known.any() else pixels


HAIR_REMOVAL_METHODS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "blackhat": compute_blackhat_response,
    "rpca": compute_robust_pca_response,
}


def remove_image_hair(pixels: np.ndarray, method: str) -> np.ndarray:
    """Return the square RGB `pixels` with hair inpainted. `method` is a key of `HAIR_REMOVAL_METHODS`."""
    grey = pixels @ np.array([0.299, 0.587, 0.114], "float32")
    return inpaint_mask(pixels, compute_hair_mask(HAIR_REMOVAL_METHODS[method](grey)))
