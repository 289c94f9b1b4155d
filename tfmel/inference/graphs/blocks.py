"""The inference graph of each kind of layer in `models/specs.py`."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from tfmel.inference.graphs.builder import GraphBuilder, Node
from tfmel.models.resampling import build_adaptive_pool_matrix
from tfmel.models.specs import (
    AttentionSpec,
    BlockSpec,
    ConvSpec,
    GridSpec,
    LayerNormSpec,
    LayerSpec,
    ResponseNormSpec,
    ScaleSpec,
    TokenSpec,
)

Weights = Mapping[str, np.ndarray]


def build_conv(builder: GraphBuilder, spec: ConvSpec, weights: Weights, x: Node) -> Node:
    """Apply the convolution of `spec` to `x`, with its batch norm folded into the kernel."""
    kernel, bias = weights[f"{spec.conv_name}.weight"], weights[f"{spec.norm_name or spec.conv_name}.bias"]
    if norm := spec.norm_name:
        scale = weights[f"{norm}.weight"] / np.sqrt(weights[f"{norm}.running_var"] + spec.epsilon)
        kernel = kernel * (scale[:, None] if spec.depthwise else scale)
        bias = bias - weights[f"{norm}.running_mean"] * scale
    x = builder.convolve(x, kernel, bias, spec.stride, spec.padding if spec.stride > 1 else None, spec.depthwise)
    x = builder.activate(x, spec.activation) if spec.activation else x
    if not spec.se_name:
        return x
    excitation = builder.average_pool(x)
    for layer, activation in (("conv_reduce", "swish"), ("conv_expand", "sigmoid")):
        kernel, bias = (weights[f"{spec.se_name}.{layer}.{name}"] for name in ("weight", "bias"))
        excitation = builder.activate(builder.convolve(excitation, kernel[None, None], bias, 1, None), activation)
    return builder.multiply(x, excitation)


def build_response_norm(builder: GraphBuilder, spec: ResponseNormSpec, weights: Weights, x: Node) -> Node:
    """Apply global response normalization to the maps `x`."""
    sums = builder.rescale(builder.average_pool(builder.multiply(x, x)), x.shape[1] * x.shape[2])
    norms = builder.power(sums, 0.5)
    means = builder.apply_dense(norms, np.full((spec.channels, 1), 1 / spec.channels), np.full(1, spec.epsilon))
    gains = builder.rescale(builder.multiply(norms, builder.power(means, -1.0)), weights[f"{spec.name}.weight"], 1.0)
    return builder.rescale(builder.multiply(x, gains), 1.0, weights[f"{spec.name}.bias"])


def build_attention(builder: GraphBuilder, head_count: int, x: Node) -> Node:
    """Apply self-attention to `x`, which holds each token's queries, keys and values."""
    token_count, head_width = x.shape[1], x.shape[-1] // (3 * head_count)
    heads = builder.transpose(builder.reshape(x, (token_count, 3 * head_count, head_width)), (2, 1, 3))
    queries, keys, values = (builder.slice_rows(heads, part * head_count, (part + 1) * head_count) for part in range(3))
    logits = builder.multiply_matrices(builder.rescale(queries, head_width**-0.5), builder.transpose(keys, (1, 3, 2)))
    attended = builder.multiply_matrices(builder.activate(logits, "softmax"), values)
    return builder.reshape(builder.transpose(attended, (2, 1, 3)), (token_count, 1, head_count * head_width))


def build_layer(builder: GraphBuilder, spec: LayerSpec, weights: Weights, x: Node) -> Node:
    """Apply the layer `spec` to `x`."""
    match spec:
        case ConvSpec():
            return build_conv(builder, spec, weights, x)
        case LayerNormSpec(name=name):
            return builder.normalize_layer(x, weights[f"{name}.weight"], weights[f"{name}.bias"], spec.epsilon)
        case ScaleSpec():
            return builder.rescale(x, weights[spec.key])
        case ResponseNormSpec():
            return build_response_norm(builder, spec, weights, x)
        case AttentionSpec():
            return build_attention(builder, spec.head_count, x)
        case TokenSpec():
            tokens = builder.pad_rows(builder.reshape(x, (x.shape[1] ** 2, 1, spec.channels)), spec.prefix_count)
            return builder.rescale(tokens, 1.0, spec.build_embedding(weights, x.shape[1])[:, None])
        case GridSpec():
            side = math.isqrt(x.shape[1] - spec.prefix_count)
            return builder.reshape(builder.slice_rows(x, spec.prefix_count, x.shape[1]), (side, side, x.shape[-1]))
    raise TypeError(f"spec must be a built-in layer, got {type(spec).__name__}")


def build_blocks(builder: GraphBuilder, specs: Sequence[BlockSpec], weights: Weights, x: Node) -> Node:
    """Apply the blocks `specs` to the maps `x`."""
    for spec in specs:
        if side := spec.flatten:
            size, channels = x.shape[1], x.shape[-1]
            grid = build_adaptive_pool_matrix(size, side)
            x = builder.transpose(builder.reshape(x, (size**2, channels)), (2, 1))
            x = builder.apply_dense(x, np.kron(grid, grid).T, np.zeros(side**2))
            x = builder.reshape(x, (1, 1, channels * side**2))
        y = x
        for layer in spec.layers:
            y = build_layer(builder, layer, weights, y)
        if spec.residual:
            y = builder.add(y, build_conv(builder, spec.shortcut, weights, x) if spec.shortcut else x)
            y = builder.activate(y, spec.activation) if spec.activation else y
        x = y if spec.max_pool is None else builder.max_pool(y, spec.max_pool)
    return x
