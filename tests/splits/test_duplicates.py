"""The content match, on images that Pillow transforms."""

import io

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import tfmel
from tfmel.config.loading import load_config
from tfmel.imaging.perceptual_hash import HASH_LENGTH, concatenate_hashes
from tfmel.imaging.preprocessing import preprocess_image
from tfmel.splits.duplicates import group_duplicates
from tfmel.splits.indexing import open_records
from tfmel.splits.pool import ImagePool
from tfmel.splits.provenance import TrainingProvenance


def generate_texture(seed):
    noise = np.random.default_rng(seed).integers(80, 220, (20, 20, 3), "uint8")
    return Image.fromarray(noise).resize((96, 96), Image.Resampling.BICUBIC)


def flip_image(image, rng):
    return image.transpose(rng.integers(len(Image.Transpose)))


def rotate_image(image, rng):
    return image.rotate(rng.uniform(3, 15) * rng.choice([-1, 1]), Image.Resampling.BILINEAR)


def crop_image(image, rng):
    side = image.width * 0.7**0.5
    left, top = rng.uniform(0, image.width - side, 2)
    return image.resize(image.size, box=(left, top, left + side, top + side))


def shrink_image(image, rng):
    return image.resize((80, 80))


def compute_hashes(images):
    buffers = [io.BytesIO() for _ in images]
    for image, buffer in zip(images, buffers, strict=True):
        image.save(buffer, "JPEG", quality=80)
    return np.stack([preprocess_image(buffer.getvalue(), 96).perceptual_hash for buffer in buffers])


def test_group_duplicates_meets_recall_targets_on_real_images(data):
    table = pd.read_csv(data / "ham128/HAM10000_metadata.csv").drop_duplicates("lesion_id").sample(1000, random_state=0)
    images = [Image.open(data / "ham128/images" / f"{name}.jpg").convert("RGB") for name in table.image_id]
    rng, min_recalls = np.random.default_rng(0), {shrink_image: 1, flip_image: 0.99, rotate_image: 0.9, crop_image: 0.9}
    transforms = np.repeat(list(min_recalls), 150)
    duplicates = [transform(image, rng) for transform, image in zip(transforms, images, strict=False)]
    groups = group_duplicates(compute_hashes(images + duplicates))
    assert len(set(groups[:1000])) == 1000
    recalls = (groups[1000:] == groups[:600]).reshape(4, -1).mean(axis=1)
    assert (recalls >= list(min_recalls.values())).all(), recalls


@pytest.mark.parametrize("seed", range(3))
def test_group_duplicates_joins_every_variant_in_any_row_order(seed):
    rng, originals = np.random.default_rng(seed), [generate_texture((seed, index)) for index in range(10)]
    transforms = [flip_image, flip_image, rotate_image, rotate_image, crop_image, shrink_image]
    hashes = compute_hashes(originals + [transform(image, rng) for transform in transforms for image in originals])
    order, expected = rng.permutation(len(hashes)), list(range(10)) * 7
    assert list(pd.factorize(group_duplicates(hashes))[0]) == expected
    assert list(pd.factorize(group_duplicates(hashes[order])[np.argsort(order)])[0]) == expected


def test_group_duplicates_finds_flips_of_hashes_stored_without_thumbnails():
    originals = [generate_texture(index) for index in range(70)]
    flipped = compute_hashes([image.transpose(index % 7) for index, image in enumerate(originals)])
    stored = compute_hashes(originals)[:, :HASH_LENGTH]
    for duplicates in (flipped, flipped[:, :HASH_LENGTH]):
        assert list(pd.factorize(group_duplicates(concatenate_hashes([stored, duplicates])))[0]) == list(range(70)) * 2


def test_group_duplicates_separates_blank_images_and_equal_rotation_padding():
    faint = [generate_texture(index).point(lambda level: 180 + level // 16) for index in range(20)]
    images = [image.rotate(15, expand=True) for image in faint] + [Image.new("RGB", (96, 96), "grey")] * 2
    assert len(set(group_duplicates(compute_hashes(images)))) == 22


def test_group_duplicates_joins_set_larger_than_search_block():
    assert len(set(group_duplicates(compute_hashes([generate_texture(0)]).repeat(1000, axis=0)))) == 1


def pack_images(directory, images):
    for index, image in enumerate(images):
        (path := directory / f"source/{index % 2}/{directory.name}{index}.png").parent.mkdir(
            parents=True, exist_ok=True
        )
        image.save(path)
    return open_records(tfmel.pack(directory / "source", directory / "records", size=64, folds=2))


def test_stored_thumbnails_link_crops_in_folds_external_records_and_provenance(tmp_path):
    rng, originals = np.random.default_rng(0), [generate_texture(index) for index in range(12)]
    main = pack_images(tmp_path / "main", originals + [rotate_image(image, rng) for image in originals])
    assert set(main.index.groupby("group").fold.agg(["size", "nunique"]).itertuples(index=False)) == {(2, 1)}

    external = pack_images(tmp_path / "external", [crop_image(image, rng) for image in originals])
    pool = ImagePool(main, [external], load_config("demo"))
    split = pool.create_split(0)
    assert split.left_out["content"] == len(split.validation) // 2 == 6

    pool.get_provenance(np.flatnonzero(pool.is_main)).write(tmp_path)
    unlinked, _ = TrainingProvenance.read(tmp_path).filter_unlinked(pool.get_provenance(np.flatnonzero(~pool.is_main)))
    assert not len(unlinked)
