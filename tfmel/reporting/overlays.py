"""Grad-CAM heatmap overlays."""

import io

import numpy as np
from PIL import Image

POSITIVE_COLOUR, NEGATIVE_COLOUR, MAX_OPACITY = (255, 40, 0), (0, 90, 255), 0.6


def render_overlay(image: np.ndarray, heatmap: np.ndarray) -> np.ndarray:
    """Return `image` beside a greyscale version, tinted red where `heatmap` is positive and blue where negative."""
    upsampled = np.asarray(
        Image.fromarray(heatmap.astype("float32")).resize(image.shape[1::-1], Image.Resampling.BICUBIC)
    )
    opacity = (MAX_OPACITY * upsampled / max(float(np.abs(upsampled).max()), 1e-12))[..., None]
    grey = image.mean(-1, keepdims=True)
    tinted = grey + np.abs(opacity) * (np.where(opacity > 0, POSITIVE_COLOUR, NEGATIVE_COLOUR) - grey)
    return np.concatenate([image, np.rint(tinted).astype("uint8")], axis=1)


def encode_jpeg(pixels: np.ndarray) -> bytes:
    """Encode uint8 RGB `pixels` as JPEG."""
    Image.fromarray(pixels).save(buffer := io.BytesIO(), "JPEG", quality=88)
    return buffer.getvalue()
