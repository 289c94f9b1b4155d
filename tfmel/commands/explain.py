"""`tfmel explain`: Grad-CAM overlays."""

from collections.abc import Sequence
from pathlib import Path
from urllib.parse import quote

import numpy as np

from tfmel.artifacts.top_losses import create_thumbnail
from tfmel.config.task import POSITIVE
from tfmel.datasets.discovery import OVERLAY_SUFFIX
from tfmel.inference.engines import EngineOptions
from tfmel.inference.inputs import open_inputs
from tfmel.inference.metadata_rows import check_metadata_table
from tfmel.inference.run_predictors import open_run_predictor
from tfmel.reporting.overlays import encode_jpeg, render_overlay
from tfmel.utils.errors import UserError, format_count
from tfmel.utils.files import PathLike, to_paths
from tfmel.utils.logs import logger
from tfmel.utils.outputs import check_outputs, write_output
from tfmel.utils.progress import track_progress

MIN_OVERLAY_SIZE = 256


def explain(
    run: PathLike,
    inputs: PathLike | Sequence[PathLike],
    out: PathLike = "explanations",
    *,
    device: str = "auto",
    backend: str = "auto",
    skip_bad: bool = False,
) -> list[Path]:
    """Write each image beside its Grad-CAM overlay, as `out/NAME.gradcam.jpg`.

    The overlay explains the positive class, or for multiclass the likeliest one.

    Args:
        run: The directory of a run of `train`, or of a blend of such runs.
        inputs: As in `predict`.
        out: The output directory.
        device: `auto`, `tpu`, `gpu` or `cpu`.
        backend: `auto`, `tensorflow` or `jax`.
        skip_bad: Whether to skip unreadable images.

    Returns:
        The paths of the overlays.

    Example:
        >>> tfmel.explain("runs/b0", "lesion.jpg")
    """
    predictor, (out,), input_paths = open_run_predictor(to_paths(run)[0]), to_paths(out), to_paths(inputs)
    options, task = EngineOptions.from_flags(device, backend), predictor.task
    if not predictor.manifests_by_network:
        raise UserError(f"{predictor.path} has no trainable network to explain. Name a run of `tfmel train`")
    predictor.check_engines(options)
    with open_inputs(input_paths, predictor.preprocessings, predictor.scorer.encoders, skip_bad) as collected:
        # A name may contain path separators.
        paths = [out / f"{quote(name, safe=' ()+,=@')}{OVERLAY_SUFFIX}" for name in collected.table.image_name]
        check_outputs(paths, input_paths)
        classes = np.full(len(paths), POSITIVE)
        if task.is_multiclass:
            classes = predictor.score_inputs(collected, options).scores.argmax(axis=1)
        else:
            check_metadata_table(collected.table, predictor.scorer.encoders)
        explainer, preprocessing = predictor.create_explainer(options), predictor.preprocessings[0]
        with track_progress("Explaining", len(paths)) as advance:
            for row, path in enumerate(paths):
                (heatmap,) = explainer.explain(collected[np.array([row])], classes[row])
                size = max(preprocessing.size, MIN_OVERLAY_SIZE)
                image = create_thumbnail(collected.images[preprocessing].read(row), size)
                write_output(path, encode_jpeg(render_overlay(image, heatmap)))
                advance(1)
    explained = "each image's likeliest class" if task.is_multiclass else task.positive_class
    logger.info(f"Wrote {format_count(len(paths), 'overlay')} in {out}. Red counts for {explained}, and blue against")
    return paths
