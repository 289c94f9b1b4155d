"""PyTorch's resampling along one axis, as matrices."""

import numpy as np


def build_adaptive_pool_matrix(length: int, side: int) -> np.ndarray:
    """Return the adaptive average pooling from `length` to `side`."""
    output_index, input_index = np.arange(side)[:, None], np.arange(length)
    is_in_window = (input_index >= output_index * length // side) & (input_index * side < (output_index + 1) * length)
    return (is_in_window / is_in_window.sum(1, keepdims=True)).astype("float32")


def build_bicubic_matrix(length: int, side: int) -> np.ndarray:
    """Return the antialiased bicubic resize from `length` to `side`."""
    scale = length / side
    distance = np.abs(np.arange(length) + 0.5 - (np.arange(side)[:, None] + 0.5) * scale) / max(scale, 1)
    near, far = np.polyval([1.5, -2.5, 0, 1], distance), np.polyval([-0.5, 2.5, -4, 2], distance)
    weights = np.select([distance < 1, distance < 2], [near, far])
    return (weights / weights.sum(1, keepdims=True)).astype("float32")
