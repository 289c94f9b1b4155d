"""The TFRecord container: each record's length and that length's checksum before it, and its own checksum after."""

import struct
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from tfmel.records.locations import UNFRAMED, ImageLocations
from tfmel.utils.files import handle_write_errors

FRAME_HEADER_SIZE, FRAME_FOOTER_SIZE = 12, 4
WRITE_BUFFER_SIZE = 2**20


def _compute_checksum(data: bytes) -> bytes:
    """Return the CRC-32C of `data`, rotated and offset as the format specifies."""
    import google_crc32c

    crc = google_crc32c.value(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)


def _add_frame(record: bytes) -> bytes:
    length = struct.pack("<Q", len(record))
    return b"".join((length, _compute_checksum(length), record, _compute_checksum(record)))


def read_records(path: Path) -> Iterator[bytes]:
    """Yield each record of an uncompressed TFRecord file. An incomplete header ends the file, as in TensorFlow.

    Raises:
        ValueError: A record is incomplete or fails its checksum.
    """
    if not find_spec("google_crc32c"):
        yield from _read_records_with_tensorflow(path)
        return
    with path.open("rb") as file:
        while len(header := file.read(FRAME_HEADER_SIZE)) == FRAME_HEADER_SIZE:
            if _compute_checksum(header[:8]) != header[8:]:
                raise ValueError(f"the length before byte {file.tell()} fails its checksum")
            record = file.read(int.from_bytes(header[:8], "little"))
            if _compute_checksum(record) != file.read(FRAME_FOOTER_SIZE):
                raise ValueError(f"the record before byte {file.tell()} is incomplete or fails its checksum")
            yield record


def _read_records_with_tensorflow(path: Path) -> Iterator[bytes]:
    from tfmel.utils.tensorflow_loader import tf

    try:
        # Unlike tf.data this does not start TensorFlow's devices, which may not have been chosen yet.
        yield from tf.compat.v1.io.tf_record_iterator(str(path.resolve()))
    except tf.errors.OpError as error:
        raise ValueError(error.message) from error


@contextmanager
def open_record_writer(path: Path) -> Iterator[Callable[[bytes], object]]:
    """Yield a function that appends a record to `path`. TensorFlow, a slow import, replaces a missing google-crc32c."""
    if find_spec("google_crc32c"):
        with path.open("wb", WRITE_BUFFER_SIZE) as file:
            yield lambda record: file.write(_add_frame(record))
        return
    from tfmel.utils.tensorflow_loader import tf  # Kaggle's TPU image, which may be offline, lacks google-crc32c

    try:
        with tf.io.TFRecordWriter(str(path.resolve())) as writer:
            yield writer.write
    except tf.errors.OpError as error:
        raise OSError(error.message) from error


def find_image(record: bytes, image: bytes) -> int:
    """Return `record.find(image)`. Searching for a prefix avoids preprocessing the whole image as a pattern."""
    offset = record.find(image[:16])
    return offset if record.startswith(image, offset) else record.find(image)


def write_framed(path: Path, records: Iterable[tuple[bytes, bytes]]) -> list[tuple[int, int, int]]:
    """Write (record, image in it) pairs to `path`. Return each image's offset and length, and its record's offset."""
    spans, position = [], 0
    with open_record_writer(path) as write:
        for record, image in records:
            write(record)
            spans.append((position + FRAME_HEADER_SIZE + find_image(record, image), len(image), position))
            position += FRAME_HEADER_SIZE + len(record) + FRAME_FOOTER_SIZE
    return spans


def ensure_framed(images: ImageLocations) -> ImageLocations:
    """Return locations of `images` that are all in TFRecords, copying unframed ones to a file beside their own."""
    if not len(unframed_rows := np.flatnonzero(images.record == UNFRAMED)):
        return images
    path = images.paths[images.file[unframed_rows[0]]].with_suffix(".tfrec")
    spans = np.stack([images.file, images.offset, images.length, images.record], axis=1)
    with handle_write_errors(path):
        spans[unframed_rows, 1:] = write_framed(
            path, ((jpeg, jpeg) for jpeg in map(images.read, unframed_rows.tolist()))
        )
    spans[unframed_rows, 0] = len(images.paths)
    return ImageLocations.from_spans([*images.paths, path], spans)
