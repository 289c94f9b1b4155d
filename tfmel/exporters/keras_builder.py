"""Building a graph from Keras's stock layers, so that it loads and converts without tfmel."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from keras import layers, ops

from tfmel.inference.graphs.builder import GraphBuilder, Node


def apply_layer(layer: Any, x: Node, *weights: np.ndarray) -> Node:
    """Call `layer` on `x`, which builds it, then set its `weights`."""
    y = layer(x)
    layer.set_weights(weights)
    return y


class KerasBuilder(GraphBuilder):
    """Takes and returns `KerasTensor`s. Kernels start at zero, since a random initializer would only cost time."""

    def convolve(
        self, x: Node, kernel: np.ndarray, bias: np.ndarray, stride: int, padding: int | None, depthwise: bool = False
    ) -> Node:
        options = {"kernel_size": len(kernel), "strides": stride, "padding": "same" if padding is None else "valid"}
        if depthwise:
            layer = layers.DepthwiseConv2D(depthwise_initializer="zeros", **options)
        else:
            layer = layers.Conv2D(len(bias), kernel_initializer="zeros", **options)
        return apply_layer(layer, layers.ZeroPadding2D(padding)(x) if padding else x, kernel, bias)

    def apply_dense(self, x: Node, kernel: np.ndarray, bias: np.ndarray) -> Node:
        return apply_layer(layers.Dense(len(bias), kernel_initializer="zeros"), x, kernel, bias)

    def rescale(self, x: Node, scale: np.ndarray | float, offset: np.ndarray | float = 0.0) -> Node:
        constants = (np.asarray(values, "float32") if np.ndim(values) else float(values) for values in (scale, offset))
        return layers.Rescaling(*constants)(x)

    def activate(self, x: Node, activation: str) -> Node:
        return layers.Activation(activation)(x)

    def normalize_layer(self, x: Node, gamma: np.ndarray, beta: np.ndarray, epsilon: float) -> Node:
        return apply_layer(layers.LayerNormalization(epsilon=epsilon), x, gamma, beta)

    def power(self, x: Node, exponent: float) -> Node:
        return ops.power(x, exponent)

    def clip(self, x: Node, low: float, high: float | None = None) -> Node:
        return ops.maximum(x, low) if high is None else ops.clip(x, low, high)

    def add(self, x: Node, y: Node) -> Node:
        return layers.Add()([x, y])

    def multiply(self, x: Node, y: Node) -> Node:
        return layers.Multiply()([x, y])

    def multiply_matrices(self, x: Node, y: Node) -> Node:
        return ops.matmul(x, y)

    def average_pool(self, x: Node) -> Node:
        return layers.GlobalAveragePooling2D(keepdims=True)(x)

    def max_pool(self, x: Node, padding: int) -> Node:
        return layers.MaxPooling2D(3, 2)(layers.ZeroPadding2D(padding)(x))

    def reshape(self, x: Node, shape: Sequence[int]) -> Node:
        return layers.Reshape(shape)(x)

    def transpose(self, x: Node, axes: Sequence[int]) -> Node:
        return layers.Permute(axes)(x)

    def slice_rows(self, x: Node, start: int, stop: int) -> Node:
        return x[:, start:stop]

    def pad_rows(self, x: Node, count: int) -> Node:
        return layers.ZeroPadding2D(((count, 0), (0, 0)))(x)

    def concatenate(self, nodes: Sequence[Node]) -> Node:
        return layers.Concatenate()(list(nodes))
