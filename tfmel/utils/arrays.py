"""Named arrays with JSON metadata, in safetensors files."""

import json
import zlib
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from tfmel.utils.errors import UserError
from tfmel.utils.files import write_bytes

Arrays = dict[str, np.ndarray]
METADATA_KEY, CHECKSUM_KEY = "about", "crc32"


def compute_crc32(arrays: Arrays, metadata_json: str) -> str:
    """Return the CRC-32 of contiguous `arrays` and `metadata_json`. zlib releases the GIL, so training continues."""
    checksum = zlib.crc32(metadata_json.encode())
    for name, array in sorted(arrays.items()):
        checksum = zlib.crc32(array, zlib.crc32(f"{name}{array.dtype}{array.shape}".encode(), checksum))
    return f"{checksum:08x}"


def write_arrays(path: Path, arrays: Arrays, metadata: object = None) -> None:
    """Write `arrays`, JSON-serializable `metadata` and their checksum to `path` atomically."""
    contiguous = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    metadata_json = json.dumps(metadata)
    header = {METADATA_KEY: metadata_json, CHECKSUM_KEY: compute_crc32(contiguous, metadata_json)}
    write_bytes(path, save(contiguous, header))


def read_arrays(path: Path, metadata_only: bool = False) -> tuple[Arrays, Any]:
    """Return the verified arrays and the metadata in `path`. With `metadata_only`, no array is read or verified."""
    try:
        with safe_open(path, "numpy") as file:
            header, names = file.metadata() or {}, [] if metadata_only else file.keys()
            arrays = {name: file.get_tensor(name) for name in names}
        # Files from before tfmel 0.3 have no checksum.
        if (
            not metadata_only
            and CHECKSUM_KEY in header
            and header[CHECKSUM_KEY] != compute_crc32(arrays, header[METADATA_KEY])
        ):
            raise ValueError("checksum mismatch")
        return arrays, json.loads(header[METADATA_KEY])
    except (SafetensorError, FileNotFoundError, KeyError, ValueError) as error:
        raise UserError(
            f"{path} is missing or damaged. Restore it, or delete {path.parent} to train it again"
        ) from error
