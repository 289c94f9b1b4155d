"""Detecting out-of-distribution images by their colour and texture. This module needs only NumPy and Pillow.

A fine-tuned network's own features do not serve: they map most photographs among the lesions (docs/ood.md).
"""

import io
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields
from itertools import batched

import numpy as np
from PIL import Image

OOD_THRESHOLD = 1.0  # an image whose score exceeds this is out of distribution
THUMBNAIL_SIZE, WAVELET_LEVELS, BATCH_SIZE = 64, 4, 64
# In grey levels. They keep the logarithms and correlations of a blank image finite.
LOG_OFFSET, STD_OFFSET = 0.05, 0.5
MIN_REDNESS = 3  # in grey levels, above the noise of JPEG


def decode_thumbnail(jpeg: bytes) -> np.ndarray:
    """Return the preprocessed image `jpeg` at `THUMBNAIL_SIZE`, as uint8 RGB."""
    image = Image.open(io.BytesIO(jpeg))
    image.draft("RGB", (2 * THUMBNAIL_SIZE,) * 2)
    return np.asarray(image.convert("RGB").resize((THUMBNAIL_SIZE,) * 2, Image.Resampling.BOX))


def compute_thumbnail_features(thumbnails: np.ndarray) -> np.ndarray:
    """Return the moments, correlations and Haar wavelet energies of the opponent colour channels of `thumbnails`."""

    def compute_mean(values: np.ndarray) -> np.ndarray:
        return np.einsum("ncij->nc", values) / values[0, 0].size  # faster than `mean` on one image

    red, green, blue = np.moveaxis(thumbnails, -1, 0).astype("float32", order="C")
    channels = np.stack([(red + green + blue) / 3, red - green, blue - green], axis=1)
    mean = compute_mean(channels)
    centred = channels - mean[..., None, None]
    std = np.sqrt(compute_mean(centred * centred))
    standardized = centred / (std[..., None, None] + STD_OFFSET)
    features = [mean, np.log(std + LOG_OFFSET), compute_mean(standardized * standardized[:, [2, 0, 1]])]
    sorted_colours, tail_count = np.sort(channels[:, 1:].reshape(len(channels), 2, -1)), THUMBNAIL_SIZE**2 // 20
    features += [sorted_colours[..., tail_count + 1], sorted_colours[..., -2 - tail_count]]
    # A lesion is a dark tail in the brightness of skin that is mostly redder than it is green.
    brightness, is_red = standardized[:, :1], (channels[:, 1:2] > MIN_REDNESS).astype("float32")
    features += [np.arcsinh(compute_mean(brightness * brightness * brightness)), compute_mean(is_red)]
    for level in range(WAVELET_LEVELS):
        upper, lower = channels[..., ::2, :] / 4, channels[..., 1::2, :] / 4
        (a, b), (c, d) = ((rows[..., ::2], rows[..., 1::2]) for rows in (upper + lower, upper - lower))
        channels, horizontal, vertical = a + b, a - b, c + d
        magnitudes = [np.sqrt(vertical * vertical + horizontal * horizontal)]
        if level < WAVELET_LEVELS - 1:  # built scenes and text have edges along the axes, and skin has none
            magnitudes += [np.abs(vertical[:, :1]), np.abs(c[:, :1] - d[:, :1])]
        features.append(np.log(compute_mean(np.concatenate(magnitudes, axis=1)) + LOG_OFFSET))
    return np.concatenate(features, axis=1).astype(float)


def compute_image_features(jpegs: Iterable[bytes]) -> np.ndarray:
    """Return a row of features for each of the preprocessed images `jpegs`."""
    batches = batched(map(decode_thumbnail, jpegs), BATCH_SIZE)
    return np.concatenate([compute_thumbnail_features(np.stack(batch)) for batch in batches])


@dataclass(frozen=True)
class FeatureStatistics:
    """Cluster centres of the training images' features, whitened so that a distance of `OOD_THRESHOLD` is rare."""

    mean: np.ndarray
    whitening: np.ndarray
    centres: np.ndarray

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> "FeatureStatistics":
        return cls(*(arrays[field.name] for field in fields(cls)))

    def to_arrays(self) -> dict[str, np.ndarray]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def score_features(self, features: np.ndarray) -> np.ndarray:
        """Return the distance of each row of `features` to the nearest centre."""
        points = (features - self.mean) @ self.whitening
        squares = np.sum(self.centres**2, axis=1) - 2 * points @ self.centres.T
        return np.sqrt(np.maximum(squares.min(axis=1) + np.sum(points**2, axis=1), 0))

    def score_images(self, jpegs: Iterable[bytes]) -> np.ndarray:
        """Return the out-of-distribution score of each of the preprocessed images `jpegs`."""
        return self.score_features(compute_image_features(jpegs))
