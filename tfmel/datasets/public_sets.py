"""What the general rules cannot infer about particular public data sets."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pandas as pd

from tfmel.utils.errors import UserError

# HAM10000 on Dataverse, and PH2.
EXTRA_TABLE_NAMES = ("HAM10000_metadata", "PH2_dataset.txt")
# Roboflow appends a hash to the name of each augmented variant of an image.
VARIANT_NAME_PATTERN = re.compile(r"(.+)\.rf\.[0-9a-zA-Z]{20,}")
# The diagnosis of each class number, by the start of an .npz file's name.
ARRAY_CLASSES = {"dermamnist": ("akiec", "bcc", "bkl", "df", "mel", "nv", "vasc")}
# The class of a row that selects none of these one-hot columns. ISIC 2017 has no column for nevi.
IMPLICIT_CLASSES = {frozenset({"melanoma", "seborrheickeratosis"}): "nevus"}


@dataclass(frozen=True)
class PublicLayout:
    """The particulars of one data set's table. All headers are normalised."""

    signature: tuple[str, ...]  # the headers that identify the table
    roles: Mapping[str, str]
    target_codes: Mapping[str, str] = field(default_factory=dict)
    test_rows_file: str = ""  # a CSV beside the table with the 0-based positions of the test rows


PUBLIC_LAYOUTS = {
    "Derm7pt": PublicLayout(
        ("casenum", "sevenpointscore", "clinic", "derm"),
        {"name": "derm", "patient": "casenum"},
        test_rows_file="test_indexes.csv",
    ),
    "PH2": PublicLayout(
        ("name", "histologicaldiagnosis", "clinicaldiagnosis", "asymmetry"),
        {"target": "clinicaldiagnosis"},
        target_codes={"0": "common nevus", "1": "atypical nevus", "2": "melanoma"},
    ),
}


def find_implicit_class(one_hot_headers: Iterable[str]) -> str:
    """Return the diagnosis of a row with 0 under all of `one_hot_headers`, or the empty string if it is unknown."""
    return IMPLICIT_CLASSES.get(frozenset(one_hot_headers), "")


def apply_public_layout(path: Path, cells: pd.DataFrame) -> tuple[pd.DataFrame, Mapping[str, str]]:
    """Return the `cells` of the table at `path` as its public layout decodes them, and that layout's roles."""
    layout = next((layout for layout in PUBLIC_LAYOUTS.values() if set(layout.signature) <= set(cells.columns)), None)
    if layout is None:
        return cells, {}
    cells = cells.loc[:, cells.columns != ""]
    cells = cells[(cells != "").any(axis=1)].copy()  # a legend may follow the rows
    if layout.target_codes:
        header = layout.roles["target"]
        cells[header] = cells[header].replace(layout.target_codes)
    if layout.test_rows_file and (split_path := path.with_name(layout.test_rows_file)).is_file():
        try:
            positions = pd.read_csv(split_path, dtype=int).iloc[:, -1]
        except ValueError as error:
            raise UserError(f"{split_path} is not a column of row numbers. Restore or remove it") from error
        cells["split"] = np.where(np.isin(np.arange(len(cells)), positions), "test", "train").astype(object)
    return cells, layout.roles
