"""`tfmel predict`: score new images with a run of any kind."""

from collections.abc import Sequence

import pandas as pd

from tfmel.datasets.table_files import TableLike, list_table_paths, to_tables
from tfmel.inference.engines import EngineOptions
from tfmel.inference.inputs import open_inputs
from tfmel.inference.loaded_predictor import build_table
from tfmel.inference.result_columns import OutputOptions, build_result_columns
from tfmel.inference.run_predictors import open_run_predictor
from tfmel.utils.errors import format_count
from tfmel.utils.files import PathLike, serialize_csv, to_paths
from tfmel.utils.logs import logger
from tfmel.utils.outputs import check_outputs, write_output


def predict(
    run: PathLike,
    inputs: TableLike | Sequence[TableLike],
    out: PathLike | None = None,
    *,
    calibrate: bool = False,
    sensitivity: float | None = None,
    threshold: float | None = None,
    details: bool = False,
    device: str = "auto",
    backend: str = "auto",
    skip_bad: bool = False,
) -> pd.DataFrame:
    """Score images with a run. To score many times in one program, use `tfmel.load`.

    Args:
        run: The directory of a run of `train`, `tabular` or `blend`, or of an export.
        inputs: Images, DICOM files, directories or records. Tables or DataFrames among them give metadata.
        out: The CSV file to write, if any.
        calibrate: Whether to apply the calibration fitted on the out-of-fold scores.
        sensitivity: Adds `flagged`, at the threshold with this out-of-fold sensitivity.
        threshold: Adds `flagged`: whether `target` is at least this. It is blank for an out-of-distribution image.
        details: Whether to add `fold_std`, `ood_score` and `is_ood`.
        device: `auto`, `tpu`, `gpu` or `cpu`.
        backend: `tensorflow` or `jax`. On a CPU, `auto` is ONNX Runtime if that is installed.
        skip_bad: Whether to skip unreadable images.

    Returns:
        A table of `image_name` and `target`, with the columns that the arguments add.

    Example:
        >>> tfmel.predict("runs/b0", "new-images", "scores.csv")
    """
    predictor, engine_options = open_run_predictor(to_paths(run)[0]), EngineOptions.from_flags(device, backend)
    sources, output_paths = to_tables(inputs), to_paths(() if out is None else out)
    check_outputs(output_paths, list_table_paths(sources))
    options = OutputOptions(calibrate, sensitivity, threshold, details)
    rules = predictor.read_decision_rules() if options.needs_rules else None
    options.check(predictor.task, rules)
    predictor.check_engines(engine_options)  # an invalid flag or a missing plugin is reported before images are read
    with open_inputs(sources, predictor.preprocessings, predictor.scorer.encoders, skip_bad) as collected:
        result = predictor.score_inputs(collected, engine_options)
    table = build_table(
        build_result_columns(collected.table.image_name.tolist(), result, predictor.task, options, rules)
    )
    if notice := predictor.describe_missing_statistics():
        logger.info(notice)
    elif result.is_ood is not None and (ood_count := result.is_ood.sum()):
        logger.warning(
            f"{ood_count:,} of {format_count(len(table), 'image')} out of distribution: unlike the training images, so "
            f"not to be classified by their scores.{'' if details else ' --details marks them'}"
        )
    if out is not None:
        write_output(output_paths[0], serialize_csv(table, verbatim_names=True))
        flagged = f" and flagged {table.flagged.sum():,}" if "flagged" in table else ""
        logger.info(f"Scored {format_count(len(table), 'image')}{flagged}, into {out}")
    return table
