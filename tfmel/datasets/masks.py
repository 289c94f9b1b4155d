"""Telling segmentation masks and superpixel maps from photographs."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from tfmel.imaging.decoding import DICOM_SUFFIXES, InvalidImageError, decode_image

MASK_WORDS = r"masks?|segmentations?|contours?|superpixels?"
# These also occur in the names of photographs, so the pixels decide.
AMBIGUOUS_WORDS = r"seg|gt|ground ?_?truth|lesion|roi|labels?|annotations?|attribute|border|outline|binary"
HINT_PATTERN = re.compile(rf"(?<![a-z])({MASK_WORDS}|{AMBIGUOUS_WORDS})(?![a-z])")
MASK_SUFFIX_PATTERN = re.compile(rf"(.+?)[\W_]*(?:{MASK_WORDS})")
MASK_DIRECTORY_PATTERN = re.compile(rf"(^|/)({MASK_WORDS})(/|$)")
SAMPLE_COUNT = 5
LEVEL_WIDTH = 32  # absorbs JPEG noise
MIN_FLAT_FRACTION = 0.95


def _has_mask_pixels(path: Path) -> bool:
    """Return whether nearly all pixels of the image at `path` are black, white or a pure colour."""
    try:
        pixels = np.asarray(decode_image(path, 256)[0])
    except InvalidImageError:
        return False  # reported when it is packed
    return bool(((pixels < LEVEL_WIDTH) | (pixels > 255 - LEVEL_WIDTH)).all(axis=-1).mean() > MIN_FLAT_FRACTION)


def _get_photograph_stem(path: str) -> str | None:
    """Return the stem of the photograph that `path` is a mask of by its name, or None if it is not named as a mask."""
    directory, _, stem = path.rpartition("/")
    if match := MASK_SUFFIX_PATTERN.fullmatch(stem):
        return match[1]
    return stem if MASK_DIRECTORY_PATTERN.search(directory) else None


def find_masks(root: Path, images: Sequence[str]) -> set[str]:
    """Return the masks among `images`, which are paths relative to `root`.

    A mask is named as one and has a photograph of the same name, or has a suggestive name and a mask's pixels.
    """
    paths = [image.lower().rpartition(".")[0] for image in images]
    path_counts = Counter(paths)
    hints = list(map(HINT_PATTERN.findall, paths))
    photograph_stems = {
        path.rpartition("/")[2]
        for path, words in zip(paths, hints, strict=True)
        if not (words and _get_photograph_stem(path))
    }
    masks, candidates = set(), defaultdict(list)
    for image, path, words in zip(images, paths, hints, strict=True):
        if words and (path.endswith("superpixels") or _get_photograph_stem(path) in photograph_stems):
            masks.add(image)
        # A mask may also differ from its photograph only in its extension.
        elif (words or path_counts[path] > 1) and not image.lower().endswith(DICOM_SUFFIXES):
            candidates[*words, image.rpartition(".")[2]].append(image)
    # The files with the same hints and extension are usually of one kind, so a sample is decoded first.
    for group in candidates.values():
        results = [_has_mask_pixels(root / image) for image in group[:: max(1, len(group) // SAMPLE_COUNT)]]
        if any(results):
            masks.update(group if all(results) else (image for image in group if _has_mask_pixels(root / image)))
    return masks
