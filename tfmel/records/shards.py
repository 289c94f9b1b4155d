"""Writing a shard: a `tf.train.Example` for each image."""

import math
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import Any

import pandas as pd

from tfmel.config.categories import DIAGNOSES, SEXES, SITE, SITES
from tfmel.records.example_proto import serialize_example
from tfmel.records.framing import write_framed
from tfmel.records.locations import ImageLocations


def encode_category(value: str, vocabulary: tuple[str, ...]) -> int:
    """Return the index of `value` in `vocabulary`, or -1."""
    return vocabulary.index(value) if value in vocabulary else -1


def serialize_row(row: Any, jpeg: bytes) -> bytes:
    """Serialise an index `row` and its `jpeg` in the common Kaggle schema, plus the fold. Missing values are -1."""
    numbers = {
        "patient_id": row.patient_code,
        "sex": encode_category(row.sex, SEXES),
        "age_approx": -1 if math.isnan(row.age_approx) else round(row.age_approx),
        SITE: encode_category(getattr(row, SITE), SITES),
        "width": row.width,
        "height": row.height,
    }
    if row.split != "test":
        numbers |= {"target": row.target, "diagnosis": encode_category(row.diagnosis, DIAGNOSES)}
    if row.split == "train":
        numbers["fold"] = row.fold
    return serialize_example({"image": jpeg, "image_name": row.image_name.encode()} | numbers)


def _read_images(locations: ImageLocations) -> Iterator[bytes]:
    """Yield the images in order, opening a file once for each run of images in it."""
    spans = zip(locations.file.tolist(), locations.offset.tolist(), locations.length.tolist(), strict=True)
    for file_index, file_spans in groupby(spans, key=lambda span: span[0]):
        with locations.paths[file_index].open("rb", buffering=0) as file:
            for _, offset, length in file_spans:
                file.seek(offset)
                yield file.read(length)


def write_shard(path: Path, rows: pd.DataFrame, images: ImageLocations) -> list[tuple[int, int, int]]:
    """Write `rows` and their `images` to `path`. Return each JPEG's offset and length, and its record's offset."""
    jpegs = _read_images(images)
    records = ((serialize_row(row, jpeg), jpeg) for row, jpeg in zip(rows.itertuples(), jpegs, strict=True))
    return write_framed(path, records)
