"""The ids and hashes of a model's training images, stored with it to detect leakage in later scoring."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from tfmel.imaging.perceptual_hash import concatenate_hashes, deserialize_hashes, serialize_hashes
from tfmel.utils.arrays import read_arrays, write_arrays
from tfmel.utils.errors import UserError
from tfmel.utils.files import read_csv, write_csv

TEXT_COLUMNS = ("image_name", "patient_id", "lesion_id", "sex", "source")
COLUMNS = [*TEXT_COLUMNS, "age_approx", "target"]


@dataclass(frozen=True)
class TrainingProvenance:
    """A table of image ids, with a perceptual hash for each row."""

    table: pd.DataFrame  # has at least COLUMNS
    perceptual_hashes: np.ndarray

    @classmethod
    def read(cls, directory: Path, stem: str = "trained") -> "TrainingProvenance":
        """Read the provenance stored in `directory`, in the files named `stem`."""
        if not (directory / f"{stem}.csv").exists():
            raise UserError(f"{directory / stem}.csv is missing. Copy the whole directory")
        return cls(
            read_csv(directory / f"{stem}.csv", TEXT_COLUMNS),
            deserialize_hashes(read_arrays(directory / f"{stem}.safetensors")[0]),
        )

    @classmethod
    def concatenate(cls, parts: Sequence["TrainingProvenance"]) -> "TrainingProvenance":
        """Return the union of `parts`, without repeated rows."""
        table = pd.concat([part.table[COLUMNS].astype({"target": float}) for part in parts], ignore_index=True)
        is_first = ~table.duplicated(["source", "image_name", "patient_id", "target"]).to_numpy()
        return cls(table[is_first], concatenate_hashes([part.perceptual_hashes for part in parts])[is_first])

    def write(self, directory: Path, stem: str = "trained") -> None:
        """Store the provenance in `directory`, in files named `stem`."""
        write_arrays(directory / f"{stem}.safetensors", serialize_hashes(self.perceptual_hashes))
        write_csv(directory / f"{stem}.csv", self.table[COLUMNS])

    def filter_unlinked(self, other: "TrainingProvenance") -> tuple[np.ndarray, dict[str, int]]:
        """Return the rows of `other` with no link to this provenance, and the count of the rest by link type."""
        from tfmel.splits.leakage import LeakageFilter

        table = pd.concat([part.table[COLUMNS].astype({"target": float}) for part in (other, self)], ignore_index=True)
        partitions = pd.factorize(table.source.str.partition("/")[0])[0]  # a source starts with its records' digest
        leakage_filter = LeakageFilter(
            table, concatenate_hashes([other.perceptual_hashes, self.perceptual_hashes]), partitions
        )
        return leakage_filter.filter_rows(*np.split(np.arange(len(table)), [len(other.table)]))
