"""Image preprocessing, shared by `pack`, `predict` and exports."""

import io
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from tfmel.imaging.decoding import ImageSource, decode_image
from tfmel.imaging.hair_removal import remove_image_hair
from tfmel.imaging.perceptual_hash import compute_perceptual_hash

JPEG_QUALITY = 95


class Preprocessing(NamedTuple):
    """The `--size` and `--remove-hair` that a model's records were packed with."""

    size: int
    remove_hair: str | None = None


# A model that takes no pixels still needs the images decoded, for their original sizes.
METADATA_ONLY_PREPROCESSING = Preprocessing(32)


@dataclass(frozen=True)
class PreprocessedImage:
    """A square JPEG, with its hash and the dimensions of its source."""

    jpeg: bytes
    perceptual_hash: np.ndarray
    width: int  # of the original, upright
    height: int
    file_size: int  # 0 if the source was not encoded


def describe_preprocessing(size: int, remove_hair: str | None = None) -> dict[str, object]:
    """Return the manifest's description of `preprocess_image` with this `size` and `remove_hair`."""
    steps = {"crop": "centre square", "exif": "applied", "filter": "bicubic", "quality": JPEG_QUALITY}
    return {"size": size, **steps, "remove_hair": remove_hair}


def preprocess_image(
    source: ImageSource, size: int, remove_hair: str | None = None, with_hash: bool = True
) -> PreprocessedImage:
    """Return the upright centre square of an image as an RGB JPEG.

    Args:
        source: The image's path, its encoded bytes, or the decoded image.
        size: The output side in pixels.
        remove_hair: A key of `HAIR_REMOVAL_METHODS`, or None.
        with_hash: Whether to compute `perceptual_hash`, which is otherwise empty.

    Raises:
        InvalidImageError: The image cannot be decoded or is too large.
    """
    image, (width, height) = decode_image(source, size)
    side = min(image.size)
    left, top = (image.width - side) // 2, (image.height - side) // 2
    square = image.resize((size, size), Image.Resampling.BICUBIC, (left, top, left + side, top + side), 3)
    square.info = {}  # comments and profiles are dropped: they can hold a patient's details
    jpeg = io.BytesIO()
    # The hash precedes hair removal, so duplicates match whatever `remove_hair` each was packed with.
    output = Image.fromarray(remove_image_hair(np.asarray(square), remove_hair)) if remove_hair else square
    output.save(jpeg, "JPEG", quality=JPEG_QUALITY)
    file_size = source.stat().st_size if isinstance(source, Path) else len(source) if isinstance(source, bytes) else 0
    perceptual_hash = compute_perceptual_hash(square) if with_hash else np.empty(0, "int8")
    return PreprocessedImage(jpeg.getvalue(), perceptual_hash, width, height, file_size)
