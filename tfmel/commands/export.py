"""`tfmel export`: a run as a directory that scores images without tfmel."""

from collections.abc import Sequence

import numpy as np

from tfmel.exporters.export_run import export_run
from tfmel.splits.folds import normalize_folds
from tfmel.utils.files import PathLike, to_paths


def export(
    run: PathLike, out: PathLike | None = None, *, format: str | Sequence[str] = (), fold: int | Sequence[int] = ()
) -> dict[str, float]:
    """Write a run's models in each format, with its calibration, a script that scores as `predict` does, and a card.

    Args:
        run: The directory of a run of `train`, `tabular` or `blend`.
        out: The output directory. Defaults to `RUN/export`.
        format: Any of `keras`, `savedmodel`, `onnx` and `litert`. Defaults to all.
        fold: The folds of a run of `train` to include. Defaults to all.

    Returns:
        Each format's largest difference from tfmel's own layers, on generated images.

    Example:
        >>> tfmel.export("runs/b0", format="onnx")
    """
    (run,) = to_paths(run)
    (out,) = to_paths(out or run / "export")
    return export_run(run, out, np.ravel(format).tolist(), normalize_folds(fold))
