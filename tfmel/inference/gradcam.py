"""Grad-CAM (arXiv 1610.02391): the image regions that raise or lower a class's logit."""

import keras
import numpy as np
from keras import ops

from tfmel.config.task import POSITIVE
from tfmel.models.kernels import Tensor
from tfmel.models.network import Classifier, Network

HEATMAP_SIZE = 32


def compute_cell_centres(network: Network, size: int) -> np.ndarray:
    """Return the input pixel at the centre of each cell of the last feature maps, which padding shifts."""
    centres = np.arange(size, dtype=float)
    for block in network.blocks[: network.first_dense]:
        windows = [(conv.kernel_size, conv.stride, conv.padding) for conv in block.spec.convs]
        for kernel, stride, padding in windows + [(3, 2, block.spec.max_pool)] * (block.spec.max_pool is not None):
            if stride > 1:
                count = (
                    -(-len(centres) // stride)
                    if padding is None
                    else (len(centres) + 2 * padding - kernel) // stride + 1
                )
                leading_padding = (
                    max(0, (count - 1) * stride + kernel - len(centres)) // 2 if padding is None else padding
                )
                spacing = centres[1] - centres[0] if len(centres) > 1 else 0
                centres = centres[0] + spacing * ((kernel - 1) / 2 - leading_padding + stride * np.arange(count))
    return centres


def compute_uniform_centres(cell_count: int, size: int) -> np.ndarray:
    """Return the pixel at the centre of each of `cell_count` equal cells across `size` pixels."""
    return (np.arange(cell_count) + 0.5) * size / cell_count - 0.5


def align_heatmaps(heatmaps: np.ndarray, network: Network, size: int) -> np.ndarray:
    """Resample `heatmaps` to a uniform grid over an image of side `size`, so that they can be overlaid."""
    grid_centres = compute_uniform_centres(HEATMAP_SIZE, size)
    is_uniform = network.spec.is_keras_model  # its padding is unknown
    centres = compute_uniform_centres(heatmaps.shape[1], size) if is_uniform else compute_cell_centres(network, size)
    interpolation = np.stack([np.interp(grid_centres, centres, cell) for cell in np.eye(len(centres))], axis=1).astype(
        "float32"
    )
    return interpolation @ heatmaps @ interpolation.T


def compute_heatmaps(
    network: Classifier, maps: Tensor, metadata: Tensor | None, class_index: int | None = POSITIVE
) -> Tensor:
    """Return signed heatmaps: positive where `maps` raise the log-odds of a class, negative where they lower it.

    With `class_index` None, the class is that of each image's largest logit.
    """

    def compute_log_odds(maps: Tensor) -> Tensor:
        logits = network.compute_logits(maps, metadata)
        explained = ops.argmax(logits, -1)[:, None] if class_index is None else class_index
        is_explained = ops.equal(np.arange(logits.shape[-1], dtype="int32"), explained)
        other_logits = ops.where(is_explained, -1e30, logits)
        return ops.sum(ops.where(is_explained, logits, 0.0)) - ops.sum(ops.logsumexp(other_logits, axis=-1))

    if keras.backend.backend() == "jax":
        import jax

        gradient = jax.grad(compute_log_odds)(maps)
    else:
        from tfmel.utils.tensorflow_loader import tf

        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(maps)
            total = compute_log_odds(maps)
        gradient = tape.gradient(total, maps)
    importance = ops.mean(ops.cast(gradient, "float32"), (1, 2))
    return ops.einsum("bhwc,bc->bhw", ops.cast(maps, "float32"), importance)
