"""Keypoints of thumbnails, with descriptors that are invariant to rotation and reflection."""

import numpy as np

from tfmel.splits.alignment import CENTRE, blur_images, sample_bilinear
from tfmel.splits.neighbours import quantize_unit_vectors

KEYPOINT_COUNT = 6
BORDER = 6  # the minimum distance of a keypoint from the edge, in pixels
DETECTION_SIGMA, WINDOW_RADIUS = 0.9, 8
# Each keypoint has a patch at each scale. A crop to 70% of the area magnifies by 1 / 0.84.
PATCH_SCALES = np.array([1.0, 0.86], "float32")
PATCH_COUNT = KEYPOINT_COUNT * len(PATCH_SCALES)
RING_RADII = np.array([2, 4, 6, 8], "float32")
ANGLE_COUNT, HARMONIC_COUNT, ROTATION_COUNT = 28, 9, 72
SPECTRUM_SHAPE = (HARMONIC_COUNT, 2 * len(RING_RADII))  # real and imaginary parts, as int8


def detect_keypoints(thumbnails: np.ndarray) -> np.ndarray:
    """Return the strongest extrema of the Hessian determinant of `thumbnails`, of shape (images, keypoints, 2)."""
    smooth = blur_images(thumbnails.astype("float32"), DETECTION_SIGMA)
    smooth = smooth[:, BORDER - 2 : 2 - BORDER, BORDER - 2 : 2 - BORDER]
    row_curvature, column_curvature = np.diff(smooth[:, :, 1:-1], 2, axis=1), np.diff(smooth[:, 1:-1], 2, axis=2)
    mixed = (smooth[:, 2:, 2:] + smooth[:, :-2, :-2] - smooth[:, 2:, :-2] - smooth[:, :-2, 2:]) / 4
    response = np.abs(row_curvature * column_curvature - mixed**2)
    row_maxima = np.maximum(np.maximum(response[:, :-2], response[:, 2:]), response[:, 1:-1])
    maxima = np.maximum(np.maximum(row_maxima[..., :-2], row_maxima[..., 2:]), row_maxima[..., 1:-1])
    width = maxima.shape[1]
    # Central keypoints are preferred, since a crop keeps them and their patches.
    window = np.exp(-(((np.arange(width, dtype="float32") + BORDER - CENTRE) / WINDOW_RADIUS) ** 2))
    strengths = (maxima * (response[:, 1:-1, 1:-1] == maxima) * np.outer(window, window)).reshape(-1, width**2)
    strongest = np.argpartition(strengths, -KEYPOINT_COUNT, axis=1)[:, -KEYPOINT_COUNT:]
    images, rows, columns = np.arange(len(response))[:, None], strongest // width + 1, strongest % width + 1
    before = np.stack([response[images, rows - 1, columns], response[images, rows, columns - 1]], axis=-1)
    after = np.stack([response[images, rows + 1, columns], response[images, rows, columns + 1]], axis=-1)
    curvature = np.maximum(2 * response[images, rows, columns][..., None] - before - after, 1e-12)
    offsets = np.clip((after - before) / (2 * curvature), -0.5, 0.5)  # the vertex of a parabola
    return (np.stack([rows, columns], axis=-1) + offsets + BORDER - 1 - CENTRE).astype("float32")


def compute_patch_spectra(details: np.ndarray, keypoints: np.ndarray) -> np.ndarray:
    """Return the angular Fourier spectra of rings of `details` around `keypoints`, each of SPECTRUM_SHAPE."""
    angles = np.linspace(0, 2 * np.pi, ANGLE_COUNT, endpoint=False, dtype="float32")
    offsets = np.stack([np.cos(angles), np.sin(angles)])[:, None] * np.outer(PATCH_SCALES, RING_RADII).reshape(-1, 1)
    points = keypoints.mT[..., None] + offsets.reshape(2, 1, -1)
    rings = sample_bilinear(details, points.reshape(len(details), 2, -1)).reshape(-1, ANGLE_COUNT)
    basis = np.exp(-1j * np.outer(angles, np.arange(HARMONIC_COUNT))).astype("complex64")
    basis[:, 0] /= np.sqrt(2)  # every other harmonic also stands for its negative frequency
    spectra = (rings @ basis.view("float32")).view("complex64").reshape(
        -1, len(RING_RADII), HARMONIC_COUNT
    ).mT * np.sqrt(RING_RADII)
    parts = np.ascontiguousarray(spectra).view("float32").reshape(len(spectra), -1)
    return quantize_unit_vectors(parts).reshape(-1, *SPECTRUM_SHAPE)


def dequantize_spectra(spectra: np.ndarray) -> np.ndarray:
    """Return int8 `spectra` as complex arrays of shape (patches, harmonics, rings) and unit norm."""
    return (spectra / np.float32(127)).view("complex64")


def compute_descriptors(spectra: np.ndarray) -> np.ndarray:
    """Return features of patch `spectra` that no rotation or reflection changes: each harmonic's Gram matrix."""
    first, second = np.triu_indices(len(RING_RADII))
    spectra = dequantize_spectra(spectra)
    harmonics = spectra[:, 1:]
    gram = (harmonics[..., first] * harmonics[..., second].conj()).real
    gram /= np.sqrt(gram[..., first == second].sum(axis=-1, keepdims=True) + 1e-3)
    return np.concatenate(
        [
            spectra[:, 0].real,
            (gram * np.where(first == second, 1, np.sqrt(2)).astype("float32")).reshape(len(spectra), -1),
        ],
        axis=1,
    )


def match_patches(first: np.ndarray, second: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the best correlation of the patch spectra `first` and `second`, and the index of its orientation.

    Orientations from ROTATION_COUNT onwards include a reflection.
    """
    first, second = dequantize_spectra(first), dequantize_spectra(second)
    angles = np.linspace(0, 2 * np.pi, ROTATION_COUNT, endpoint=False)
    basis = np.exp(-1j * np.outer(angles, np.arange(HARMONIC_COUNT))).astype("complex64").view("float32").T
    products = np.stack([np.einsum("phr,phr->ph", patches, second) for patches in (first.conj(), first)], axis=1)
    correlations = (np.ascontiguousarray(products).view("float32").reshape(-1, 2 * HARMONIC_COUNT) @ basis).reshape(
        len(first), 2 * ROTATION_COUNT
    )
    orientations = correlations.argmax(axis=1)
    return correlations[np.arange(len(first)), orientations], orientations


def estimate_transforms(keypoints: np.ndarray, patch_pairs: np.ndarray, orientations: np.ndarray) -> np.ndarray:
    """Return the similarity transform that maps the first of each of `patch_pairs` of `keypoints` onto the second."""
    centres, scales = (
        keypoints.reshape(-1, 2)[patch_pairs // len(PATCH_SCALES)],
        PATCH_SCALES[patch_pairs % len(PATCH_SCALES)],
    )
    angles, signs = 2 * np.pi * orientations / ROTATION_COUNT, np.where(orientations < ROTATION_COUNT, 1, -1)
    cosines, sines = np.cos(angles), np.sin(angles)
    linear = (np.array([[cosines, -signs * sines], [sines, signs * cosines]]) * scales[:, 1] / scales[:, 0]).transpose(
        2, 0, 1
    )
    return np.concatenate([linear, centres[:, 1, :, None] - linear @ centres[:, 0, :, None]], axis=2).astype("float32")
