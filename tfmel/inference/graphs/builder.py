"""The operations that a network's inference graph is built from."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np

Node = Any  # a builder's tensor. Its `shape` starts with None for the batch, and ends with the channels


class GraphBuilder(ABC):
    """Adds operations to a graph. Weights are NumPy arrays in Keras's layouts, and shapes omit the batch."""

    @abstractmethod
    def convolve(
        self, x: Node, kernel: np.ndarray, bias: np.ndarray, stride: int, padding: int | None, depthwise: bool = False
    ) -> Node:
        """Convolve maps. `padding` applies to every side, and None is TensorFlow's "same"."""

    @abstractmethod
    def apply_dense(self, x: Node, kernel: np.ndarray, bias: np.ndarray) -> Node:
        """Apply a linear map to the last axis."""

    @abstractmethod
    def rescale(self, x: Node, scale: np.ndarray | float, offset: np.ndarray | float = 0.0) -> Node:
        """Return `x * scale + offset`, where each constant broadcasts to the last axes of `x`."""

    @abstractmethod
    def activate(self, x: Node, activation: str) -> Node:
        """Apply `relu`, `sigmoid`, `swish`, `gelu` or `softmax`."""

    @abstractmethod
    def normalize_layer(self, x: Node, gamma: np.ndarray, beta: np.ndarray, epsilon: float) -> Node:
        """Apply layer normalization to the last axis."""

    @abstractmethod
    def power(self, x: Node, exponent: float) -> Node: ...

    @abstractmethod
    def clip(self, x: Node, low: float, high: float | None = None) -> Node: ...

    @abstractmethod
    def add(self, x: Node, y: Node) -> Node: ...

    @abstractmethod
    def multiply(self, x: Node, y: Node) -> Node:
        """Multiply elementwise. `y` has the rank of `x`, and broadcasts to it."""

    @abstractmethod
    def multiply_matrices(self, x: Node, y: Node) -> Node: ...

    @abstractmethod
    def average_pool(self, x: Node) -> Node:
        """Average maps to one pixel."""

    @abstractmethod
    def max_pool(self, x: Node, padding: int) -> Node:
        """Pool non-negative maps over 3x3 windows with stride 2."""

    @abstractmethod
    def reshape(self, x: Node, shape: Sequence[int]) -> Node: ...

    @abstractmethod
    def transpose(self, x: Node, axes: Sequence[int]) -> Node:
        """Permute the axes after the batch, which count from 1."""

    @abstractmethod
    def slice_rows(self, x: Node, start: int, stop: int) -> Node:
        """Slice axis 1."""

    @abstractmethod
    def pad_rows(self, x: Node, count: int) -> Node:
        """Insert `count` zeros at the start of axis 1 of a tensor of rank 4."""

    @abstractmethod
    def concatenate(self, nodes: Sequence[Node]) -> Node:
        """Concatenate along the last axis."""
