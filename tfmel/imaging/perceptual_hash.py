"""The perceptual hash of an image, which is stored and so is part of the file format.

A hash is an int8 row: HASH_LENGTH values of normalised detail, then the bytes of a greyscale thumbnail. Hashes stored
without a thumbnail are HASH_LENGTH wide, or have a thumbnail of zeros once concatenated with others.
"""

from collections.abc import Mapping, Sequence

import numpy as np
from PIL import Image

THUMBNAIL_SIZE, GRID_SIZE = 32, 16
HASH_LENGTH = GRID_SIZE**2
FULL_HASH_LENGTH = HASH_LENGTH + THUMBNAIL_SIZE**2
NOISE_FLOOR = 1.0  # in grey levels; fainter detail is mostly compression noise


def build_dct_matrix(length: int) -> np.ndarray:
    """Return the first GRID_SIZE rows of the orthonormal DCT-II matrix for `length` samples."""
    basis = np.cos(np.pi * np.outer(np.arange(GRID_SIZE), np.arange(length) + 0.5) / length) * np.sqrt(2 / length)
    basis[0] /= np.sqrt(2)
    return basis


DCT_MATRIX, IDCT_MATRIX = build_dct_matrix(THUMBNAIL_SIZE), build_dct_matrix(GRID_SIZE).T
FREQUENCIES = np.hypot(*np.indices((GRID_SIZE, GRID_SIZE))) / GRID_SIZE
BAND_PASS_GAINS = np.where(FREQUENCIES <= 1, FREQUENCIES**2, 0) * GRID_SIZE / THUMBNAIL_SIZE
BLUR_MATRIX = np.exp(-0.5 * np.subtract.outer(np.arange(GRID_SIZE), np.arange(GRID_SIZE)) ** 2)
BLUR_MATRIX /= BLUR_MATRIX.sum(axis=1, keepdims=True)


def compute_perceptual_hash(square: Image.Image) -> np.ndarray:
    """Return the hash of the image `square`, of length FULL_HASH_LENGTH.

    Most lesions are a dark blob in a round frame, so outline and brightness discriminate poorly. Dividing the detail
    by its local amplitude gives faint skin texture the same weight as those edges.
    """
    grey = np.asarray(square.convert("L").convert("F").resize((THUMBNAIL_SIZE,) * 2, Image.Resampling.BICUBIC))
    detail = IDCT_MATRIX @ (DCT_MATRIX @ grey @ DCT_MATRIX.T * BAND_PASS_GAINS) @ IDCT_MATRIX.T
    normalized = detail / np.sqrt(BLUR_MATRIX @ detail**2 @ BLUR_MATRIX.T + NOISE_FLOOR**2)
    thumbnail = np.rint(grey.clip(0, 255)).astype("uint8").view("int8")
    return np.concatenate([np.rint((48 * normalized).clip(-127, 127)).astype("int8"), thumbnail], axis=None)


def get_thumbnails(hashes: np.ndarray) -> np.ndarray:
    """Return a uint8 view of the thumbnails in `hashes`. Each has shape (0, 0) if `hashes` has none."""
    size = THUMBNAIL_SIZE if hashes.shape[1] > HASH_LENGTH else 0
    return hashes[:, HASH_LENGTH:].view("uint8").reshape(len(hashes), size, size)


def concatenate_hashes(parts: Sequence[np.ndarray]) -> np.ndarray:
    """Concatenate the hashes in `parts`, of which only some may have thumbnails."""
    width = max(part.shape[1] for part in parts)
    return np.concatenate(
        [part if part.shape[1] == width else np.pad(part, [(0, 0), (0, width - part.shape[1])]) for part in parts]
    )


def serialize_hashes(hashes: np.ndarray) -> dict[str, np.ndarray]:
    """Return `hashes` as the named arrays that records and runs store."""
    arrays = {"fingerprints": hashes[:, :HASH_LENGTH], "thumbnails": get_thumbnails(hashes)}
    return {name: np.ascontiguousarray(array) for name, array in arrays.items() if name == "fingerprints" or array.size}


def deserialize_hashes(arrays: Mapping[str, np.ndarray]) -> np.ndarray:
    """Return the hashes in the stored `arrays`."""
    if "thumbnails" not in arrays:
        return arrays["fingerprints"]
    return np.hstack([arrays["fingerprints"], arrays["thumbnails"].view("int8").reshape(-1, THUMBNAIL_SIZE**2)])
