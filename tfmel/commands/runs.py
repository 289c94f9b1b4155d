"""`tfmel runs`: a row for each run under a directory, best first."""

import pandas as pd

from tfmel.artifacts.listing import build_run_table, format_run_table
from tfmel.utils.files import PathLike, serialize_csv, to_paths
from tfmel.utils.logs import logger
from tfmel.utils.outputs import check_outputs, write_output


def runs(folder: PathLike = "runs", out: PathLike | None = None, *, metric: str | None = None) -> pd.DataFrame:
    """Log a table of runs, best first.

    Args:
        folder: The directory to search.
        out: The CSV file to write, if any.
        metric: The metric to sort by, such as `pauc`. By default the one that all runs set, or else `auc`.

    Returns:
        Each run's results, and the config values that differ between the runs.

    Example:
        >>> tfmel.runs("runs").head(1)
    """
    table = build_run_table(to_paths(folder)[0], metric)
    logger.info(format_run_table(table))
    if out is not None:
        check_outputs(output_paths := to_paths(out))
        write_output(output_paths[0], serialize_csv(table))
    return table
