"""`tfmel tabular`: XGBoost on the metadata, on the same folds as the images."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tfmel.config.loading import load_tabular_config
from tfmel.datasets.headers import parse_column_overrides
from tfmel.datasets.labelling import Labelling
from tfmel.datasets.table_files import TableLike, to_tables
from tfmel.ensembling.tabular_run import read_tabular_source, write_tabular_run
from tfmel.reporting.page import report_results
from tfmel.utils import default_paths
from tfmel.utils.files import PathLike, to_paths


def tabular(
    source: TableLike,
    out: PathLike | None = None,
    *,
    config: PathLike = "tabular",
    test: TableLike | None = None,
    stack: TableLike | Sequence[TableLike] = (),
    task: str | None = None,
    positive: object = (),
    set: Mapping[str, Any] | None = None,
    **keywords: Any,
) -> dict[str, Any]:
    """Cross-validate the tabular model and return the run's summary.

    Args:
        source: A label table or a records directory.
        out: The run directory. Defaults to `runs/CONFIG`.
        config: The name of a shipped config, or a YAML file.
        test: A table of test rows.
        stack: Runs on the same folds, or their out-of-fold tables, whose scores the trees correct.
        task: For a table, as in `pack`. Records have their own.
        positive: For a table, as in `pack`.
        set: Config overrides.
        **keywords: More config overrides, and for a table its headers as in `pack`, such as `target_column`.

    Example:
        >>> tfmel.tabular("train.csv", "runs/tabular", test="test.csv", depth=2)
        >>> tfmel.tabular("records", "runs/stack", stack="runs/b0", metadata_columns=["diameter_mm"])
    """
    overrides = parse_column_overrides({key: value for key, value in keywords.items() if key.endswith("_column")})
    values = {**(set or {}), **{key: value for key, value in keywords.items() if not key.endswith("_column")}}
    tabular_config = load_tabular_config(config, values)
    (output_directory,) = to_paths(out or default_paths.get_working_directory() / "runs" / Path(config).stem)
    labelling = Labelling.from_options(task, overrides.get("target"), positive)
    rows = read_tabular_source(to_tables(source)[0], overrides, labelling, tabular_config.seed)
    test_table = None if test is None else to_tables(test)[0]
    summary = write_tabular_run(rows, test_table, to_tables(stack), tabular_config, Path(config), output_directory)
    message = f"CV {'macro ' * rows.task.is_multiclass}AUC "
    if summary["mean_fold_auc"] is not None:
        fold_count = sum(fold["auc"] is not None for fold in summary["folds"].values())
        message += f"{summary['mean_fold_auc']:.4f} as the mean of {fold_count} folds, "
    report_results(output_directory, f"{message}{summary['auc']:.4f} pooled")
    return summary
