"""A run's network as a model of stock Keras layers, with a submodel for each fold."""

from typing import Any

import keras
from keras import layers

from tfmel.artifacts.fold import FoldManifest
from tfmel.distribute.devices import DeviceStrategy
from tfmel.exporters.keras_builder import KerasBuilder
from tfmel.inference.engines import read_fold_weights
from tfmel.inference.graphs.blocks import Weights
from tfmel.inference.graphs.network import build_mean, build_network, build_probability, has_keras_backbone
from tfmel.inference.runtimes import get_fold_name, get_mean_output_name
from tfmel.inference.scorers import NetworkScorer
from tfmel.models.factory import create_model


def create_inputs(network: NetworkScorer) -> list[Any]:
    return [keras.Input(shape, name=name) for name, shape in network.input_shapes.items()]


def clone_plugin_backbones(manifest: FoldManifest, weights: Weights, strategy: DeviceStrategy) -> list[Any]:
    """Return the plugin's Keras model of each member, with `weights`."""
    classifier = create_model(manifest.config, strategy, manifest.schema)
    classifier.load_weights(weights)
    backbones = [member.blocks[0].layers[0].export_model() for member in classifier.networks]
    for index, backbone in enumerate(backbones):
        backbone.name = f"backbone{index}"  # the layers of one model need distinct names
    return backbones


def build_keras_model(network: NetworkScorer, manifest: FoldManifest, strategy: DeviceStrategy) -> Any:
    """Return the model of the folds' mean probability for one view. Each submodel returns `FOLD_OUTPUTS`."""
    builder, inputs, probabilities = KerasBuilder(), create_inputs(network), []
    for fold, odds_ratio in network.odds_ratios.items():
        weights, fold_inputs = read_fold_weights(network, fold), create_inputs(network)
        backbones = clone_plugin_backbones(manifest, weights, strategy) if has_keras_backbone(manifest.config) else []
        outputs = build_network(builder, manifest.config, weights, *fold_inputs, keras_backbones=backbones)
        logits, _ = keras.Model(fold_inputs, list(outputs), name=get_fold_name(fold))(inputs)
        probabilities.append(build_probability(builder, logits, odds_ratio))
    output = layers.Identity(name=get_mean_output_name(network.task))(build_mean(builder, probabilities))
    return keras.Model(inputs if len(inputs) > 1 else inputs[0], output, name="tfmel")
