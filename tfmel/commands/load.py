"""`tfmel.load`: a predictor that stays in memory."""

from tfmel.inference.engines import EngineOptions
from tfmel.inference.loaded_predictor import LoadedPredictor
from tfmel.inference.run_predictors import open_run_predictor
from tfmel.utils.files import PathLike, to_paths
from tfmel.utils.logs import logger


def load(run: PathLike, *, device: str = "auto", backend: str = "auto") -> LoadedPredictor:
    """Load a model once, to score many images at low latency.

    Args:
        run: The directory of a run of `train`, `tabular` or `blend`, or of an export.
        device: `auto`, `tpu`, `gpu` or `cpu`.
        backend: `tensorflow` or `jax`. On a CPU, `auto` is ONNX Runtime if that is installed.

    Returns:
        A thread-safe predictor, with the methods `predict` and `embed`.

    Example:
        >>> predictor = tfmel.load("runs/b0")
        >>> predictor.predict(["a.jpg", "b.jpg"])
    """
    options = EngineOptions.from_flags(device, backend, is_resident=True)
    predictor = open_run_predictor(to_paths(run)[0])
    if notice := predictor.describe_missing_statistics():
        logger.info(notice)
    return LoadedPredictor(predictor, options)
