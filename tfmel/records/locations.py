"""Byte ranges of encoded images in files, for random access."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

UNFRAMED = -1


@dataclass(frozen=True)
class ImageLocations:
    """The file, byte offset and length of each image."""

    paths: tuple[Path, ...]
    file: np.ndarray  # for each image, an index into `paths`
    offset: np.ndarray
    length: np.ndarray
    record: np.ndarray  # the offset of the enclosing TFRecord, or UNFRAMED

    @classmethod
    def from_spans(cls, paths: Sequence[Path], spans: Sequence[Sequence[int]] | np.ndarray) -> "ImageLocations":
        """Build from `spans`: a (file, offset, length, record) row for each image, where file indexes `paths`."""
        return cls(tuple(paths), *np.array(spans, "int64").reshape(-1, 4).T)

    @classmethod
    def concatenate(cls, parts: Sequence["ImageLocations"]) -> "ImageLocations":
        """Return the locations of all `parts`, in order."""
        paths: list[Path] = []
        spans = []
        for part in parts:
            spans.append(np.stack([part.file + len(paths), part.offset, part.length, part.record], axis=1))
            paths += part.paths
        return cls.from_spans(paths, np.concatenate(spans))

    def __len__(self) -> int:
        return len(self.file)

    def __getitem__(self, rows: np.ndarray) -> "ImageLocations":
        return ImageLocations(self.paths, self.file[rows], self.offset[rows], self.length[rows], self.record[rows])

    def read(self, row: int) -> bytes:
        """Return the encoded image at index `row`."""
        with self.paths[self.file[row]].open("rb", buffering=0) as file:
            file.seek(self.offset[row])
            return file.read(self.length[row])
