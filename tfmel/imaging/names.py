"""The names of images, from their paths."""

from collections import Counter

from tfmel.imaging.decoding import IMAGE_SUFFIXES


def strip_image_suffix(name: str) -> str:
    """Return `name` without its extension, if that is an image format's."""
    return name.rpartition(".")[0] if name.lower().endswith(IMAGE_SUFFIXES) else name


def get_stem(name: str) -> str:
    """Return `name` without its directories and its image extension."""
    return strip_image_suffix(name.rpartition("/")[2])


def build_unique_names(paths: list[str]) -> list[str]:
    """Return the stem of each of `paths`, or more of the path where two would share a name."""
    names = [get_stem(path) for path in paths]
    for build_name in (strip_image_suffix, str):
        counts = Counter(names)
        names = [build_name(path) if counts[name] > 1 else name for name, path in zip(names, paths, strict=True)]
    return names
