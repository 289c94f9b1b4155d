"""Tables that come without images."""

from collections.abc import Mapping
from pathlib import Path

import pandas as pd

from tfmel.datasets.ingestion import DatasetIndex, build_dataset, format_errors
from tfmel.datasets.labelling import MELANOMA_LABELLING, Labelling
from tfmel.datasets.labels import infer_label_column
from tfmel.datasets.rows import has_labels, read_rows
from tfmel.datasets.sources import SourceRows
from tfmel.datasets.table_files import TableSource
from tfmel.datasets.table_selection import check_overrides
from tfmel.datasets.tables import Table, read_table
from tfmel.utils.errors import UserError, format_count


def open_table(source: TableSource, overrides: Mapping[str, str] | None = None) -> Table:
    """Read the table file or DataFrame `source`, which must have rows. `overrides` maps roles to headers."""
    if isinstance(source, Path) and not source.is_file():
        raise UserError(f"No table at {source}. Check the path")
    table = read_table(source, overrides or {})
    if table.cells.empty:
        raise UserError(f"{table.path} has a header and no rows")
    return table


def ingest_table(source: TableSource, overrides: Mapping[str, str] | None, labelling: Labelling) -> DatasetIndex:
    """Read the table `source` as `pack` does, without images. `overrides` maps roles to headers."""
    table = open_table(source, overrides)
    check_overrides([table], overrides or {})
    table = infer_label_column(table) if labelling.reads_labels else table
    rows = read_rows(table, labelling)
    rows["image_index"], names = pd.factorize(rows.image_name)
    rows["error"] = rows.error.mask(rows.image_name == "", "no name")
    rows = SourceRows(table.path.name, rows.assign(source="", held_out=False), has_labels(table, labelling))
    dataset = build_dataset(table.path, [rows], list(names), labelling)
    if dataset.errors:
        raise UserError(f"{format_count(len(dataset.errors), 'error')} in {table.path}:{format_errors(dataset.errors)}")
    return dataset


def read_metadata_rows(
    source: TableSource, overrides: Mapping[str, str] | None = None, labelling: Labelling = MELANOMA_LABELLING
) -> pd.DataFrame:
    """Return one row for each image in the table `source`. See `ingest_table`."""
    return ingest_table(source, overrides, labelling).table
