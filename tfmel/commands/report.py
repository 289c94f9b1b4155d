"""`tfmel report`: the page, tables and figures of a run or a table of scores, optionally compared with another."""

import math
from collections.abc import Sequence
from pathlib import Path

from tfmel.artifacts.results import open_results
from tfmel.datasets.headers import parse_column_overrides
from tfmel.datasets.labelling import parse_positive_values
from tfmel.datasets.table_files import TableLike, TableSource, list_table_paths, to_tables
from tfmel.metrics.units import UNITS
from tfmel.reporting.comparison import compare_sets
from tfmel.reporting.findings import Findings
from tfmel.reporting.page import ReportPath, write_findings
from tfmel.reporting.score_tables import TableOptions, read_table_set
from tfmel.reporting.scored_set import ScoredSet, build_run_set
from tfmel.utils.errors import UserError
from tfmel.utils.files import PathLike, to_paths
from tfmel.utils.logs import logger

DEFAULT_TABLE_OUTPUT = "report"


def _is_run(source: TableSource) -> bool:
    return isinstance(source, Path) and source.is_dir()


def _open_scored_set(
    source: TableSource, options: TableOptions, by: Sequence[str] = (), records: TableSource | None = None
) -> ScoredSet:
    if isinstance(source, Path) and source.is_dir():
        return build_run_set(open_results(source), by, records)
    if records is not None:
        raise UserError("--records gives the columns of a run's images. For a table, add the column to it")
    return read_table_set(source, options, by)


def _check_threshold(threshold: float | None, scored: ScoredSet) -> None:
    if threshold is None:
        return
    if scored.task.is_multiclass:
        raise UserError(
            f"--threshold needs two classes, and {scored.path} predicts the likeliest of several. Remove it"
        )
    if not math.isfinite(threshold) or (scored.has_probabilities and not 0 <= threshold <= 1):
        raise UserError(f"--threshold must be on the scale of the scores, such as 0.1 for 10%, not {threshold:g}")


def report(
    run: TableLike,
    against: TableLike | None = None,
    out: PathLike | None = None,
    *,
    by: str | Sequence[str] = (),
    unit: str = "image",
    threshold: float | None = None,
    records: TableLike | None = None,
    score_column: str | None = None,
    positive: object = (),
    **columns: str | None,
) -> ReportPath:
    """Write a report and return the path of its page, which a notebook displays.

    Args:
        run: The directory of a run or an evaluation, or a table of labels and scores.
        against: Another of those to compare with.
        out: The directory to write, or an HTML file for the page alone. Defaults to the run, or `report` for a table.
        by: Columns of the records or the table, by whose values the metrics are repeated.
        unit: `image`, `lesion` or `patient`.
        threshold: The score at or above which a row is flagged. By default, that for 90% sensitivity.
        records: The run's records if they have moved, or a table with the columns `by`.
        score_column: The header of a table's scores.
        positive: The labels of a table's positive class.
        **columns: A table's headers by role, such as `target_column` and `patient_column`.

    Example:
        >>> tfmel.report("evaluation", by="clinic", unit="lesion")
    """
    sources = to_tables([run] if against is None else [run, against])
    options = TableOptions(parse_column_overrides(columns), score_column, parse_positive_values(positive))
    if unit not in UNITS:
        raise UserError(f"--unit must be one of {', '.join(UNITS)}, not {unit!r}")
    if not options.is_default and all(map(_is_run, sources)):
        raise UserError(f"--positive and the --...-column flags describe a table, and {run} is a run. Remove them")
    by_columns, record_sources = (
        [by] if isinstance(by, str) else list(by),
        to_tables(() if records is None else records),
    )
    scored, comparison = _open_scored_set(sources[0], options, by_columns, *record_sources), None
    _check_threshold(threshold, scored)
    findings = Findings(scored.aggregate(unit), threshold)
    if against is not None:
        comparison = compare_sets(scored, _open_scored_set(sources[1], options), unit)
        logger.info(comparison["verdict"])
    (output_path,) = to_paths(out or (scored.path if scored.results else DEFAULT_TABLE_OUTPUT))
    report_path = write_findings(findings, output_path, comparison, list_table_paths(sources + record_sources))
    logger.info(f"{findings.describe_headline()}\nReport: {report_path}")
    return report_path
