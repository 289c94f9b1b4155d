"""Images given as paths, bytes, PIL images or arrays, preprocessed in memory."""

import os
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageFile

from tfmel.imaging.decoding import ImageSource, InvalidImageError, scale_to_uint8
from tfmel.imaging.preprocessing import PreprocessedImage, Preprocessing, preprocess_image
from tfmel.utils.errors import UserError, format_list
from tfmel.utils.system import count_cores

MIN_ARRAY_SIDE = 5  # a shorter axis is taken to be the channels of another layout
MAX_ARRAY_VALUE = 2**16 - 1


class MemoryImages(list[bytes]):
    """Preprocessed JPEGs, with the interface of those in files."""

    read = list.__getitem__


@dataclass(frozen=True)
class ImageBatch:
    """The paths, metadata columns and preprocessed images of the rows to score."""

    paths: Sequence[str | None]  # None for an image that was not given as a file
    table: Mapping[str, Any]
    images: Mapping[Preprocessing, MemoryImages]


def convert_array(values: np.ndarray) -> Image.Image:
    """Return the grey, RGB or RGBA `values` as an image. Floats run from 0 to 1, or to 255."""
    if (
        values.ndim not in (2, 3)
        or min(values.shape[:2]) < MIN_ARRAY_SIDE
        or values.shape[2:] not in ((), (1,), (3,), (4,))
    ):
        raise UserError(
            f"An image array must have shape (height, width) or (height, width, channels) with 1, 3 or 4 channels, "
            f"not {values.shape}. Move the channels to the last axis"
        )
    if values.dtype.kind not in "uif" or not 0 <= values.min() <= values.max() <= MAX_ARRAY_VALUE:
        raise UserError(
            "An image array must hold pixel values from 0 to 255, or floats from 0 to 1. Do not normalize it"
        )
    values = values if values.dtype == np.uint8 else scale_to_uint8(values)
    return Image.fromarray(values[..., 0] if values.shape[2:] == (1,) else values)


def convert_source(image: Any) -> ImageSource:
    """Return one `image` of any supported type in a form that `preprocess_image` takes."""
    if isinstance(image, str | os.PathLike):
        return Path(image).expanduser()
    if isinstance(image, bytes | bytearray | memoryview):
        return bytes(image)
    if isinstance(image, ImageFile.ImageFile) and image.tile and image.fp and image.format == "JPEG":
        # It is not decoded yet. A JPEG file is decoded at a reduced size, so its bytes give the score of its path.
        image.fp.seek(0)
        return image.fp.read()
    if isinstance(image, Image.Image):
        return image
    if hasattr(image, "read"):
        return convert_source(image.read())
    if hasattr(image, "__array__"):
        return convert_array(np.asarray(image))
    raise UserError(f"An image must be a path, bytes, a PIL image or an array, not {type(image).__name__}")


def list_sources(images: Any) -> list[ImageSource]:
    """Return `convert_source` of `images`, which is one image or an iterable of them."""
    is_single = isinstance(images, str | bytes | bytearray | memoryview) or hasattr(images, "read")
    if not is_single and isinstance(images, Iterable) and hasattr(images, "__array__"):
        images = np.asarray(images)
        is_single = images.dtype.kind not in "OUS" and images.ndim != 4
    return list(map(convert_source, images if isinstance(images, Iterable) and not is_single else [images]))


def preprocess_sources(
    sources: Sequence[ImageSource], labels: Sequence[str], preprocessing: Preprocessing
) -> list[PreprocessedImage]:
    """Preprocess `sources`. Raises `UserError`, naming each unreadable one by its entry of `labels`."""

    def preprocess_source(source: ImageSource) -> PreprocessedImage | str:
        try:
            return preprocess_image(source, *preprocessing, with_hash=False)
        except InvalidImageError as error:
            return str(error)

    if len(sources) == 1:
        results = [preprocess_source(sources[0])]
    else:
        with ThreadPoolExecutor(count_cores()) as executor:
            results = list(executor.map(preprocess_source, sources))
    if errors := [f"{label} ({error})" for label, error in zip(labels, results, strict=True) if isinstance(error, str)]:
        raise UserError(f"Cannot read {format_list(errors)}")
    return [result for result in results if isinstance(result, PreprocessedImage)]
