"""`tfmel blend`: combine runs or third-party out-of-fold CSVs into one run."""

from collections.abc import Sequence
from typing import Any

from tfmel.config.task import Task
from tfmel.datasets.table_files import TableLike, to_tables
from tfmel.ensembling.blend_run import write_blend_run
from tfmel.ensembling.blending import FITTED_METHODS
from tfmel.reporting.page import report_results
from tfmel.utils.files import PathLike, to_paths
from tfmel.utils.logs import logger


def blend(
    inputs: Sequence[TableLike],
    out: PathLike = "runs/blend",
    *,
    method: str = "logits",
    metric: str = "auto",
    submission: TableLike | Sequence[TableLike] = (),
    common: bool = False,
) -> dict[str, Any]:
    """Blend out-of-fold and test scores, and return the new run's summary.

    Args:
        inputs: Two or more run directories, or tables of out-of-fold scores.
        out: The run directory to write.
        method: `logits`, `ranks`, `grid` or `fitted`.
        metric: The metric to report, which `grid` and `fitted` also optimise, such as `pauc`.
        submission: One table of test scores for each input, in the same order.
        common: Blend the images that all inputs share, even if the inputs list different images.

    Example:
        >>> tfmel.blend(["runs/b0", "runs/tabular"], "runs/blend", method="fitted")
    """
    (output_directory,) = to_paths(out)
    summary = write_blend_run(to_tables(inputs), to_tables(submission), method, metric, common, output_directory)
    name = metric if metric != "auto" else "macro AUC" if Task.from_stored(summary["data"]).is_multiclass else "AUC"
    for member in summary["members"]:
        logger.info(f"  {name} {member['metric_value']:.4f}, weight {member['weight']:.3f}: {member['name']}")
    message = f"Blend by {method}: {name} {summary['metric_value']:.4f} on {summary['data']['images']:,} images"
    suffix = ", each fold with weights fitted on the others" if method in FITTED_METHODS else ""
    report_results(output_directory, message + suffix)
    return summary
