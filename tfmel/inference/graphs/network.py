"""The inference graph of a fold's network: pixels from 0 to 255 and metadata in, logits and the embedding out."""

from collections.abc import Callable, Sequence
from functools import reduce

import numpy as np

from tfmel.config.registries import BACKBONES
from tfmel.config.schema import TrainConfig
from tfmel.config.task import POSITIVE
from tfmel.inference.graphs.blocks import Weights, build_blocks
from tfmel.inference.graphs.builder import GraphBuilder, Node
from tfmel.models.member_weights import split_member_weights
from tfmel.models.metadata_head import build_metadata_blocks
from tfmel.models.specs import GEM_EPSILON, GEM_EXPONENT


def has_keras_backbone(config: TrainConfig) -> bool:
    """Return whether the backbone of `config` is a plugin's Keras model, which no spec describes."""
    return BACKBONES[config.model].build_spec().is_keras_model


def build_standardization(builder: GraphBuilder, name: str, weights: Weights, x: Node) -> Node:
    """Standardize the input `name`."""
    return builder.rescale(x, weights[f"{name}.scale"], -weights[f"{name}.mean"] * weights[f"{name}.scale"])


def build_pooling(builder: GraphBuilder, pooling: str, maps: Node) -> Node:
    """Pool `maps` to one pixel, as the `pooling` setting selects."""
    if pooling != "gem":
        return builder.average_pool(maps)
    powers = builder.power(builder.clip(maps, GEM_EPSILON), GEM_EXPONENT)
    return builder.power(builder.average_pool(powers), 1 / GEM_EXPONENT)


def build_metadata_features(builder: GraphBuilder, weights: Weights, metadata: Node) -> Node:
    """Apply the metadata head."""
    is_known = builder.clip(builder.rescale(metadata, 1.0, 1.0), 0.0, 1.0)  # 0 for -1, and 1 from 0 upwards
    x = builder.multiply(build_standardization(builder, "metadata", weights, metadata), is_known)
    x = build_blocks(builder, build_metadata_blocks(x.shape[-1]), weights, builder.reshape(x, (1, 1, x.shape[-1])))
    return builder.reshape(x, x.shape[-1:])


def build_mean(builder: GraphBuilder, nodes: Sequence[Node]) -> Node:
    """Return the mean of `nodes`."""
    return builder.rescale(reduce(builder.add, nodes), 1 / len(nodes)) if len(nodes) > 1 else nodes[0]


def build_network(
    builder: GraphBuilder,
    config: TrainConfig,
    weights: Weights,
    pixels: Node,
    metadata: Node | None = None,
    *,
    keras_backbones: Sequence[Callable[[Node], Node]] = (),
) -> tuple[Node, Node]:
    """Return the logits and the embedding of the network of `config` with `weights`.

    `keras_backbones` has the model of each member, where `has_keras_backbone`.
    """
    spec, logits, embeddings = BACKBONES[config.model].build_spec(), [], []
    for index, member in enumerate(split_member_weights(weights)):
        x = build_standardization(builder, "pixels", member, pixels)
        x = keras_backbones[index](x) if spec.is_keras_model else build_blocks(builder, spec.blocks, member, x)
        x = build_blocks(builder, spec.pooled_blocks, member, build_pooling(builder, config.pooling, x))
        embeddings.append(x := builder.reshape(x, x.shape[-1:]))
        if metadata is not None:
            x = builder.concatenate([x, build_metadata_features(builder, member, metadata)])
        logits.append(builder.apply_dense(x, member[f"{spec.head_name}.weight"], member[f"{spec.head_name}.bias"]))
    return build_mean(builder, logits), builder.concatenate(embeddings) if len(embeddings) > 1 else embeddings[0]


def build_probability(builder: GraphBuilder, logits: Node, odds_ratio: float | Sequence[float]) -> Node:
    """Return `adjust_prevalence` of the probabilities of `logits`: one column for two classes, else one a class."""
    if isinstance(odds_ratio, Sequence):
        return builder.activate(builder.rescale(logits, 1.0, np.log(odds_ratio)), "softmax")
    is_positive = np.eye(logits.shape[-1])[POSITIVE]
    probabilities = builder.activate(builder.rescale(logits, 1.0, is_positive * np.log(odds_ratio)), "softmax")
    return builder.apply_dense(probabilities, is_positive[:, None], np.zeros(1))
