"""duplicates.py [RECORDS]: recall and false pairs of the content match, on HAM-128 or on the contest's records.

Each transform is applied to its own sample of images, and all duplicates are searched at once among all originals.
"""

import io
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
from common import get_environment_path
from PIL import Image, ImageEnhance

from tfmel.imaging.perceptual_hash import HASH_LENGTH
from tfmel.imaging.preprocessing import preprocess_image
from tfmel.splits.duplicates import group_duplicates
from tfmel.splits.indexing import open_records

SAMPLE_SIZE, PACKED_SIZE = 500, 128
rng = np.random.default_rng(1)


def flip_image(image: Image.Image) -> Image.Image:
    return image.transpose(rng.integers(len(Image.Transpose)))


def rotate_image(image: Image.Image, max_degrees: float = 15, expand: bool = False) -> Image.Image:
    return image.rotate(rng.uniform(2, max_degrees) * rng.choice([-1, 1]), Image.Resampling.BILINEAR, expand)


def crop_image(image: Image.Image, area: float, aspect_ratio: float = 1) -> Image.Image:
    width, height = image.width * (area * aspect_ratio) ** 0.5, image.height * (area / aspect_ratio) ** 0.5
    left, top = rng.uniform(0, image.width - width), rng.uniform(0, image.height - height)
    return image.resize(image.size, box=(left, top, left + width, top + height))


def augment_image(image: Image.Image) -> Image.Image:
    cropped = crop_image(rotate_image(flip_image(image)), rng.uniform(0.7, 1))
    return ImageEnhance.Brightness(cropped).enhance(rng.uniform(0.8, 1.2))


# Each has a transform and a JPEG quality.
VARIANTS = {
    "re-encoded at quality 30": (lambda image: image, 30),
    "resized to 64 px at quality 75": (lambda image: image.resize((64, 64)), 75),
    "resized to 32 px at quality 90": (lambda image: image.resize((32, 32)), 90),
    "flipped, transposed or turned by 90 degrees": (flip_image, 85),
    "rotated by 2 to 15 degrees": (rotate_image, 85),
    "rotated by 2 to 15 degrees on an expanded canvas": (lambda image: rotate_image(image, expand=True), 85),
    "rotated by any angle": (lambda image: rotate_image(image, 180), 85),
    "cropped to 70 to 100%": (lambda image: crop_image(image, rng.uniform(0.7, 1)), 85),
    "cropped to 70%": (lambda image: crop_image(image, 0.7), 85),
    "cropped to 70% and stretched by up to 15%": (lambda image: crop_image(image, 0.7, rng.uniform(0.87, 1.15)), 85),
    "flipped, rotated, cropped and brightness changed by up to 20%": (augment_image, 85),
}


def hash_duplicate(content: bytes, variant: str) -> np.ndarray:
    transform, quality = VARIANTS[variant]
    transform(Image.open(io.BytesIO(content))).save(buffer := io.BytesIO(), "JPEG", quality=quality)
    return preprocess_image(buffer.getvalue(), PACKED_SIZE).perceptual_hash


def list_cross_id_groups(table: pd.DataFrame, groups: np.ndarray) -> list[list[str]]:
    is_mixed = table.id.groupby(groups).transform("nunique") > 1
    return table.name[is_mixed].groupby(groups[is_mixed]).agg(list).tolist()


if sys.argv[1:]:
    records = open_records(Path(sys.argv[1]))
    rows = np.flatnonzero(records.index.split == "train")
    table = pd.DataFrame({"name": records.index.image_name, "id": records.index.patient_id}).iloc[rows]
    originals, read_image = records.perceptual_hashes[rows], records.images[rows].read
else:
    directory = get_environment_path("TFMEL_TEST_DATA") / "ham128"
    table = pd.read_csv(directory / "HAM10000_metadata.csv").rename(columns={"image_id": "name", "lesion_id": "id"})
    contents = [(directory / "images" / f"{name}.jpg").read_bytes() for name in table.name]
    originals = np.stack([preprocess_image(content, PACKED_SIZE).perceptual_hash for content in contents])
    read_image = contents.__getitem__

start_time = time.process_time()
groups = group_duplicates(originals)
cpu_seconds = time.process_time() - start_time
print(f"{len(table):,} images, {len(table) * (len(table) - 1) // 2:,} pairs, {cpu_seconds:.1f} s of CPU")
print(f"{len(table) - len(set(groups))} duplicates. With different ids: {list_cross_id_groups(table, groups)}")

samples = rng.choice(len(table), (len(VARIANTS), SAMPLE_SIZE), replace=False)
duplicates = [
    hash_duplicate(read_image(row), variant)
    for variant, sample in zip(VARIANTS, samples, strict=True)
    for row in sample
]
hashes = np.concatenate([originals, duplicates])
for description, width in (("With thumbnails", hashes.shape[1]), ("Without thumbnails", HASH_LENGTH)):
    groups, duplicate_groups = np.split(group_duplicates(hashes[:, :width]), [len(table)])
    false_merge_count = (table.id.groupby(groups).nunique() - 1).sum()
    print(f"{description}: {false_merge_count} merges of different ids once the duplicates are added")
    for variant, is_found in zip(VARIANTS, duplicate_groups.reshape(samples.shape) == groups[samples], strict=True):
        print(f"  {variant}: {is_found.mean():.1%}")
