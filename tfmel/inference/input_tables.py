"""The names and metadata that tables give to the image files of a prediction."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from tfmel.config.categories import SITE
from tfmel.datasets.discovery import is_test_path
from tfmel.datasets.labelling import NO_LABELS
from tfmel.datasets.metadata import add_patient_image_counts
from tfmel.datasets.metadata_encoder import MetadataEncoder
from tfmel.datasets.sources import read_table_source
from tfmel.datasets.standalone_tables import open_table
from tfmel.datasets.table_files import TableSource
from tfmel.records.columns import list_table_columns, match_columns
from tfmel.records.layout import ORIGINAL_SIZE_COLUMNS
from tfmel.utils.errors import UserError
from tfmel.utils.logs import logger

METADATA_COLUMNS = ["sex", "age_approx", SITE, "patient_images", *ORIGINAL_SIZE_COLUMNS]
TABLE_SEARCH_LEVELS = 2  # Kaggle keeps test.csv two directories above the test images


class TableRows(NamedTuple):
    """The rows of the table at `path` that match an image, by image index."""

    path: Path
    rows: pd.DataFrame
    has_standard_columns: bool


class InputTables:
    """Matches table rows to image files.

    Args:
        root: The common parent of the images.
        images: Their paths, relative to `root`.
        explicit_tables: The tables among the inputs. If there are any, no other table is read.
        contained_tables: The tables inside the input directories.
    """

    def __init__(
        self, root: Path, images: list[str], explicit_tables: Sequence[TableSource], contained_tables: Sequence[Path]
    ) -> None:
        self.root, self.images = root, images
        self.explicit_tables, self.contained_tables = explicit_tables, contained_tables
        self.rows_by_source: dict[Path | int, TableRows] = {}  # a DataFrame's key is its id

    def read_rows(self, source: TableSource) -> TableRows:
        """Return the rows of the table `source` that match an image."""
        key = source.absolute() if isinstance(source, Path) else id(source)
        if key not in self.rows_by_source:
            table = open_table(key if isinstance(key, Path) else source)
            rows = read_table_source(table, self.root, self.images, True, labelling=NO_LABELS).rows
            rows = add_patient_image_counts(rows.assign(split=""))
            has_standard_columns = any(table.find_header(role) for role in ("sex", "age", "site", "width"))
            matched = rows[rows.image_index >= 0].set_index("image_index")
            self.rows_by_source[key] = TableRows(table.path, matched, has_standard_columns)
        return self.rows_by_source[key]

    def read_optional_tables(self, sources: Sequence[TableSource]) -> list[TableRows]:
        """Return the rows of each of `sources` that is a readable table of images. Unrelated files are skipped."""
        tables = {}
        for source in sources:
            with suppress(UserError, OSError):
                table = self.read_rows(source)
                tables[id(table)] = table
        # A training table and a test table may both list an image called `1`, so the matching split goes first.
        return sorted(tables.values(), key=lambda table: is_test_path(table.path.name) != is_test_path(self.root.name))

    def merge_rows(self, tables: Sequence[TableRows], columns: list[str]) -> pd.DataFrame:
        """Return `columns` for every image, from the first of `tables` that lists it."""
        rows = pd.concat([table.rows for table in tables]) if tables else pd.DataFrame()
        return rows[~rows.index.duplicated()].reindex(index=range(len(self.images)), columns=columns)

    def find_names(self) -> pd.Series:
        """Return each image's name as the explicit or else the contained tables spell it, or an empty string."""
        tables = self.read_optional_tables(self.explicit_tables or self.contained_tables)
        return self.merge_rows(tables, ["image_name"]).image_name.astype(object).fillna("")

    def find_metadata(self, encoders: Sequence[MetadataEncoder]) -> pd.DataFrame:
        """Return each image's metadata, from the explicit tables, or else the contained ones and those above `root`.

        An image's standard columns come from one table, and each of its other columns from the first that has it.
        """
        names = list(dict.fromkeys(column.name for encoder in encoders for column in encoder.columns))
        uses_standard_columns = any(encoder.uses_standard_columns for encoder in encoders)
        uses_standard_columns |= any(match_columns(METADATA_COLUMNS, name) for name in names)

        def has_metadata(table: TableRows) -> bool:
            headers = list_table_columns(table.rows)
            is_standard = table.has_standard_columns and uses_standard_columns
            return len(table.rows) > 0 and (is_standard or any(match_columns(headers, name) for name in names))

        tables = list(map(self.read_rows, self.explicit_tables))
        if unrelated := [table.path for table in tables if not has_metadata(table)]:
            expected = ", ".join(names + ["sex, age or site"] * uses_standard_columns)
            raise UserError(f"{unrelated[0]} gives no {expected} for any of the images. Check its names and headers")
        if not self.explicit_tables:
            directories = (self.root, *self.root.parents[:TABLE_SEARCH_LEVELS])
            parent_tables = [path for directory in directories for path in sorted(directory.glob("*.csv"))]
            tables = list(filter(has_metadata, self.read_optional_tables([*self.contained_tables, *parent_tables])))
            for table in tables:
                logger.info(f"Taking metadata from {table.path}")
        metadata = self.merge_rows([table for table in tables if table.has_standard_columns], METADATA_COLUMNS)
        for column in dict.fromkeys(column for table in tables for column in list_table_columns(table.rows)):
            if any(match_columns([column], name) for name in names):
                metadata[column] = self.merge_rows([table for table in tables if column in table.rows], [column])[
                    column
                ]
        return metadata
