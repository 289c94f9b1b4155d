"""Building an ONNX graph, with no framework."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from onnx import ModelProto, TensorProto, helper

from tfmel.inference.graphs.builder import GraphBuilder

OPSET, IR_VERSION = 17, 8
OPERATORS = {"relu": "Relu", "sigmoid": "Sigmoid"}


class Value(NamedTuple):
    """A tensor of the graph. `shape` is channels-last even if it is stored channels-first, as convolutions need."""

    name: str
    shape: tuple[Any, ...]
    is_channels_first: bool = False


class OnnxBuilder(GraphBuilder):
    """Collects nodes for `build_model`. Maps are transposed only where an operation needs the other layout."""

    def __init__(self) -> None:
        self.model = helper.make_model(
            helper.make_graph([], "tfmel", [], []),
            opset_imports=[helper.make_opsetid("", OPSET)],
            ir_version=IR_VERSION,
        )
        self.graph = self.model.graph

    def add_input(self, name: str, shape: Sequence[int]) -> Value:
        self.graph.input.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, ["batch", *shape]))
        return Value(name, (None, *shape))

    def build_model(self, outputs: Mapping[str, Value]) -> ModelProto:
        """Return the model whose outputs have the names and values of `outputs`."""
        for name, value in outputs.items():
            self.graph.node.append(helper.make_node("Identity", [self.set_layout(value, False).name], [name]))
            shape = ["batch", *value.shape[1:]]
            self.graph.output.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, shape))
        return self.model

    def add_constant(self, values: Any, dtype: str = "float32") -> str:
        name, array = f"constant{len(self.graph.initializer)}", np.asarray(values, dtype)
        data_type = helper.np_dtype_to_tensor_dtype(array.dtype)
        self.graph.initializer.add(name=name, data_type=data_type, dims=array.shape, raw_data=array.tobytes())
        return name

    def add_node(self, operator: str, x: Value, *others: str, shape: Sequence[Any] = (), **attributes: Any) -> Value:
        """Apply `operator` to `x` and the tensors named `others`. The result has `shape`, or else that of `x`."""
        name = f"{operator}{len(self.graph.node)}"
        self.graph.node.append(helper.make_node(operator, [x.name, *others], [name], **attributes))
        return Value(name, tuple(shape) or x.shape, x.is_channels_first)

    def set_layout(self, x: Value, is_channels_first: bool) -> Value:
        if x.is_channels_first == is_channels_first:
            return x
        transposed = self.add_node("Transpose", x, perm=(0, 3, 1, 2) if is_channels_first else (0, 2, 3, 1))
        return transposed._replace(is_channels_first=is_channels_first)

    def convolve(
        self, x: Value, kernel: np.ndarray, bias: np.ndarray, stride: int, padding: int | None, depthwise: bool = False
    ) -> Value:
        side, kernel_size = x.shape[1], len(kernel)
        if kernel_size == stride == 1 and not (depthwise or x.is_channels_first):
            return self.apply_dense(x, kernel[0, 0], bias)
        total = max(0, (-(-side // stride) - 1) * stride + kernel_size - side) if padding is None else 2 * padding
        side = (side + total - kernel_size) // stride + 1
        return self.add_node(
            "Conv",
            self.set_layout(x, True),
            self.add_constant(kernel.transpose((2, 3, 0, 1) if depthwise else (3, 2, 0, 1))),
            self.add_constant(bias),
            shape=(None, side, side, len(bias)),
            strides=[stride] * 2,
            pads=[total // 2] * 2 + [total - total // 2] * 2,
            group=len(bias) if depthwise else 1,
        )

    def apply_dense(self, x: Value, kernel: np.ndarray, bias: np.ndarray) -> Value:
        shape = (*x.shape[:-1], len(bias))
        product = self.add_node("MatMul", self.set_layout(x, False), self.add_constant(kernel), shape=shape)
        return self.add_node("Add", product, self.add_constant(bias))

    def rescale(self, x: Value, scale: np.ndarray | float, offset: np.ndarray | float = 0.0) -> Value:
        if len(x.shape) == 4 and x.shape[-1] == 3:  # an inner axis of three does not vectorise
            x = self.set_layout(x, True)
        for operator, values, identity in (("Mul", scale, 1), ("Add", offset, 0)):
            if np.any(values != identity):
                shape = (-1, 1, 1) if x.is_channels_first else np.shape(values)
                x = self.add_node(operator, x, self.add_constant(np.reshape(values, shape)))
        return x

    def activate(self, x: Value, activation: str) -> Value:
        if activation == "swish":
            return self.multiply(x, self.activate(x, "sigmoid"))
        if activation == "gelu":  # in the form that ONNX Runtime fuses
            erf = self.add_node("Erf", self.add_node("Div", x, self.add_constant(np.sqrt(2))))
            product = self.multiply(x, self.add_node("Add", erf, self.add_constant(1)))
            return self.add_node("Mul", product, self.add_constant(0.5))
        if activation == "softmax":
            return self.add_node("Softmax", self.set_layout(x, False), axis=-1)
        return self.add_node(OPERATORS[activation], x)

    def normalize_layer(self, x: Value, gamma: np.ndarray, beta: np.ndarray, epsilon: float) -> Value:
        weights = self.add_constant(gamma), self.add_constant(beta)
        return self.add_node("LayerNormalization", self.set_layout(x, False), *weights, axis=-1, epsilon=epsilon)

    def power(self, x: Value, exponent: float) -> Value:
        return self.add_node("Pow", x, self.add_constant(exponent))

    def clip(self, x: Value, low: float, high: float | None = None) -> Value:
        return self.add_node("Clip", x, *(self.add_constant(bound) for bound in (low, high) if bound is not None))

    def add(self, x: Value, y: Value) -> Value:
        return self.add_node("Add", x, self.set_layout(y, x.is_channels_first).name)

    def multiply(self, x: Value, y: Value) -> Value:
        return self.add_node("Mul", x, self.set_layout(y, x.is_channels_first).name)

    def multiply_matrices(self, x: Value, y: Value) -> Value:
        return self.add_node("MatMul", x, y.name, shape=(*x.shape[:-1], y.shape[-1]))

    def average_pool(self, x: Value) -> Value:
        shape = (None, 1, 1, x.shape[-1])
        if x.is_channels_first:
            return self.add_node("GlobalAveragePool", x, shape=shape)
        return self.add_node("ReduceMean", x, shape=shape, axes=(1, 2))

    def max_pool(self, x: Value, padding: int) -> Value:
        side = (x.shape[1] + 2 * padding - 3) // 2 + 1
        options = {"kernel_shape": (3, 3), "strides": (2, 2), "pads": [padding] * 4}
        return self.add_node("MaxPool", self.set_layout(x, True), shape=(None, side, side, x.shape[-1]), **options)

    def reshape(self, x: Value, shape: Sequence[int]) -> Value:
        sizes = self.add_constant((-1, *shape), "int64")
        return self.add_node("Reshape", self.set_layout(x, False), sizes, shape=(None, *shape))

    def transpose(self, x: Value, axes: Sequence[int]) -> Value:
        shape = (None, *(x.shape[axis] for axis in axes))
        return self.add_node("Transpose", self.set_layout(x, False), shape=shape, perm=(0, *axes))

    def slice_rows(self, x: Value, start: int, stop: int) -> Value:
        bounds = (self.add_constant([value], "int64") for value in (start, stop, 1))
        return self.add_node("Slice", self.set_layout(x, False), *bounds, shape=(None, stop - start, *x.shape[2:]))

    def pad_rows(self, x: Value, count: int) -> Value:
        pads = self.add_constant([0, count, 0, 0, 0, 0, 0, 0], "int64")
        return self.add_node("Pad", self.set_layout(x, False), pads, shape=(None, x.shape[1] + count, *x.shape[2:]))

    def concatenate(self, nodes: Sequence[Value]) -> Value:
        first, *others = (self.set_layout(node, False) for node in nodes)
        shape = (*first.shape[:-1], sum(node.shape[-1] for node in nodes))
        return self.add_node("Concat", first, *(node.name for node in others), shape=shape, axis=-1)
