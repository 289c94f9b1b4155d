"""`tfmel embed`: the pooled features of images."""

import io
from collections.abc import Sequence

import numpy as np

from tfmel.inference.engines import EngineOptions
from tfmel.inference.inputs import open_inputs
from tfmel.inference.run_predictors import open_run_predictor
from tfmel.utils.errors import format_count
from tfmel.utils.files import PathLike, to_paths
from tfmel.utils.logs import logger
from tfmel.utils.outputs import check_outputs, write_output


def embed(
    run: PathLike,
    inputs: PathLike | Sequence[PathLike],
    out: PathLike | None = None,
    *,
    fold: int | None = None,
    device: str = "auto",
    backend: str = "auto",
    skip_bad: bool = False,
) -> dict[str, np.ndarray]:
    """Compute each image's embedding in one fold's network. Different folds' features cannot be compared or averaged.

    Args:
        run: The directory of a run of `train`, of a blend, whose first network is used, or of an export.
        inputs: As in `predict`.
        out: The `.npz` file to write, if any.
        fold: The fold whose network is used. Defaults to the first.
        device: `auto`, `tpu`, `gpu` or `cpu`.
        backend: As in `predict`.
        skip_bad: Whether to skip unreadable images.

    Returns:
        The arrays `image_name` and `embedding`, and the scalars `model` and `fold`.

    Example:
        >>> tfmel.embed("runs/b0", "new-images", "embeddings.npz")
    """
    predictor, options = open_run_predictor(to_paths(run)[0]), EngineOptions.from_flags(device, backend)
    network, fold = predictor.scorer.select_embedding(fold)
    input_paths, output_paths = to_paths(inputs), to_paths(() if out is None else out)
    check_outputs(output_paths, input_paths)
    engine = predictor.create_engine(network, options)
    with open_inputs(input_paths, [network.preprocessing], [], skip_bad) as collected:
        embeddings = engine.embed(collected.images[network.preprocessing], fold)
    arrays = {"image_name": np.array(collected.table.image_name.tolist(), str), "embedding": embeddings}
    arrays |= {"model": np.array(network.model), "fold": np.array(fold)}
    if out is not None:
        np.savez(buffer := io.BytesIO(), **arrays)  # type: ignore[arg-type]
        write_output(output_paths[0], buffer.getvalue())
    source = f"fold {fold} of {network.directory} ({network.model}, {embeddings.shape[1]:,} features)"
    logger.info(f"Embedded {format_count(len(embeddings), 'image')} with {source}{f', into {out}' if out else ''}")
    return arrays
