"""The ONNX models of a run's network."""

from collections.abc import Callable

from onnx import ModelProto

from tfmel.config.schema import TrainConfig
from tfmel.inference.graphs.blocks import Weights
from tfmel.inference.graphs.network import build_mean, build_network, build_probability
from tfmel.inference.graphs.onnx_builder import OnnxBuilder, Value
from tfmel.inference.runtimes import FOLD_OUTPUTS, get_mean_output_name
from tfmel.inference.scorers import NetworkScorer


def start_graph(network: NetworkScorer) -> tuple[OnnxBuilder, list[Value]]:
    """Return a builder with the inputs of `network`, and those inputs."""
    builder = OnnxBuilder()
    return builder, [builder.add_input(name, shape) for name, shape in network.input_shapes.items()]


def build_fold_model(network: NetworkScorer, config: TrainConfig, weights: Weights) -> ModelProto:
    """Return the model of one fold's `weights`, whose outputs are `FOLD_OUTPUTS`."""
    builder, inputs = start_graph(network)
    return builder.build_model(dict(zip(FOLD_OUTPUTS, build_network(builder, config, weights, *inputs), strict=True)))


def build_mean_model(network: NetworkScorer, config: TrainConfig, read_weights: Callable[[int], Weights]) -> ModelProto:
    """Return the model of the folds' mean probability for one view."""
    builder, inputs = start_graph(network)
    probabilities = [
        build_probability(builder, build_network(builder, config, read_weights(fold), *inputs)[0], odds_ratio)
        for fold, odds_ratio in network.odds_ratios.items()
    ]
    return builder.build_model({get_mean_output_name(network.task): build_mean(builder, probabilities)})
