"""Images stored inside one file: HDF5 with an encoded image for each key (ISIC 2024), and MedMNIST's .npz."""

import io
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from zipfile import BadZipFile

import numpy as np
from PIL import Image, UnidentifiedImageError

from tfmel.datasets.public_sets import ARRAY_CLASSES
from tfmel.utils.errors import UserError
from tfmel.utils.logs import logger

CONTAINER_SUFFIXES = (".hdf5", ".h5", ".npz")


@dataclass(frozen=True)
class Container:
    """The images in one file, by key."""

    keys: Sequence[str]
    read_image: Callable[[str], bytes]
    cells: Mapping[str, Sequence[str]] = field(default_factory=dict)  # table columns, with a row for each key


def _open_hdf5(path: Path) -> Container | None:
    import h5py

    file = h5py.File(path, "r", locking=False)  # read-only and network mounts refuse locks

    def read_image(key: str) -> bytes:
        try:
            item = file[key]
            return np.asarray(item[()]).tobytes() if item.dtype.kind != "O" else bytes(item[()])
        except (OSError, KeyError, AttributeError, TypeError):  # a group or a damaged entry: reported as undecodable
            return b""

    keys = list(file)
    for key in keys[:3]:
        try:
            Image.open(io.BytesIO(read_image(key)))
        except UnidentifiedImageError:
            continue
        return Container(keys, read_image)
    file.close()
    return None


def _open_npz(path: Path) -> Container | None:
    class_names = next((names for prefix, names in ARRAY_CLASSES.items() if path.name.lower().startswith(prefix)), ())
    names_by_number = dict(enumerate(class_names))
    images: dict[str, np.ndarray] = {}
    labels, splits = [], []
    with np.load(path, allow_pickle=False) as arrays:
        for split in ("train", "val", "test"):
            if f"{split}_images" not in arrays:
                continue
            pixels, numbers = arrays[f"{split}_images"], arrays[f"{split}_labels"].ravel().tolist()
            if pixels.dtype != np.uint8 or pixels.shape[3:] not in ((), (3,)) or len(numbers) != len(pixels):
                raise ValueError(f"{split}_images must be 8-bit grey or RGB images, with one label each")
            images |= {f"{split}_{index}": image for index, image in enumerate(pixels)}
            labels += [names_by_number.get(number, str(number)) for number in numbers]
            splits += [split] * len(pixels)

    def read_image(key: str) -> bytes:
        Image.fromarray(images[key]).save(buffer := io.BytesIO(), "PNG", compress_level=1)
        return buffer.getvalue()

    return Container(list(images), read_image, {"label": labels, "split": splits}) if images else None


def open_containers(paths: Sequence[Path], are_required: bool) -> dict[Path, Container]:
    """Open those of `paths` that hold images. Of several .npz files with the same rows, the largest is used.

    An unreadable file raises `UserError` if `are_required`, and is otherwise reported.
    """
    containers: dict[Path, Container] = {}
    for path in sorted(paths, key=lambda path: -path.stat().st_size):
        try:
            container = _open_npz(path) if path.suffix.lower() == ".npz" else _open_hdf5(path)
        except (OSError, ValueError, KeyError, EOFError, BadZipFile) as error:
            message = f"{path} is damaged, or is not an HDF5 file of images or a MedMNIST file"
            if are_required:
                raise UserError(f"{message}. Replace or remove it") from error
            logger.warning(f"{message}, so it is not used")
            continue
        if container and container.cells and any(container.cells == other.cells for other in containers.values()):
            logger.info(f"Left out {path.name}, whose images a larger file also holds")
        elif container:
            containers[path] = container
    return dict(sorted(containers.items()))
