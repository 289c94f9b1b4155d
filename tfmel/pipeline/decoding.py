"""Decoding stored images into arrays without TensorFlow."""

import io
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from PIL import Image

from tfmel.records.locations import ImageLocations
from tfmel.utils.system import count_cores

# Beyond this many threads, contention for the GIL costs more than the extra cores gain.
MAX_THREADS = 8


def decode_image(encoded: bytes, size: int) -> np.ndarray:
    """Return uint8 RGB of shape (size, size, 3), resizing the centre square as the tf.data pipeline does."""
    image: Image.Image = Image.open(io.BytesIO(encoded))
    if image.mode != "RGB":
        image = image.convert("RGB")
    if image.size == (size, size):
        return np.asarray(image)
    side = min(image.size)
    left, top = (image.width - side) // 2, (image.height - side) // 2
    # In floating point, since Pillow rounds 8-bit images between its two passes and TensorFlow does not.
    bands = image.crop((left, top, left + side, top + side)).split()
    resized = [np.asarray(band.convert("F").resize((size, size), Image.Resampling.BILINEAR)) for band in bands]
    return (np.stack(resized, axis=-1) + 0.5).astype("uint8")


def decode_images(images: ImageLocations, rows: np.ndarray, size: int, capacity: int) -> np.ndarray:
    """Decode `rows` of `images` in parallel, into uint8 of shape (capacity, size * size * 3) padded with zeros."""
    pixels = np.zeros((capacity, size, size, 3), "uint8")
    thread_count = min(count_cores(), MAX_THREADS)

    def decode_stripe(first_index: int) -> None:
        for index in range(first_index, len(rows), thread_count):
            pixels[index] = decode_image(images.read(rows[index]), size)

    with ThreadPoolExecutor(thread_count) as executor:
        list(executor.map(decode_stripe, range(thread_count)))
    return pixels.reshape(capacity, -1)
