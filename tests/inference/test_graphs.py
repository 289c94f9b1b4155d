"""The graphs that ONNX Runtime and exports run, against the layers that train."""

import numpy as np
import pytest
from tiny_backbones import SPEC_BUILDERS, register_tiny_backbones

from tfmel.config.schema import TrainConfig
from tfmel.datasets.metadata_encoder import MISSING
from tfmel.datasets.schema import DEFAULT_SCHEMA
from tfmel.distribute.devices import select_devices
from tfmel.inference.graphs.network import build_network
from tfmel.inference.runtimes import FOLD_OUTPUTS, load_onnx_fold
from tfmel.models.registry import register_imagenet_backbone
from tfmel.models.specs import BackboneSpec, BlockSpec, ConvSpec

pytest.importorskip("onnx")

SIZE = 37  # odd, and no multiple of a patch, so that padding and cropping matter
CASES = {name: {"model": name} for name in (*SPEC_BUILDERS, "test-alexnet")}
CASES["efficientnet"] = {"model": "tiny", "members": 2, "metadata": True, "pooling": "gem", "target": "diagnosis"}


def build_small_alexnet():
    stem = BlockSpec((ConvSpec("features.0", None, 3, 4, 5, 2, "relu", padding=2),), max_pool=0)
    return BackboneSpec([stem, BlockSpec((ConvSpec("fc", None, 4 * 2 * 2, 8, 1, 1, "relu"),), flatten=2)], "head")


@pytest.mark.parametrize("case", CASES)
def test_graphs_equal_the_trained_layers(case):
    strategy, rng = select_devices().strategy, np.random.default_rng(0)
    import keras

    from tfmel.exporters.keras_builder import KerasBuilder
    from tfmel.inference.graphs.onnx_builder import OnnxBuilder
    from tfmel.models.factory import create_model

    register_tiny_backbones()
    register_imagenet_backbone("test-alexnet", build_spec=build_small_alexnet)
    config = TrainConfig(size=SIZE, **CASES[case])
    model = create_model(config, strategy, DEFAULT_SCHEMA)
    # No weight is left at 0 or 1, where a misplaced one would go unnoticed.
    weights = {}
    for key, variable in model.get_named_weights().items():
        is_factor = key.endswith(("running_var", "scale"))
        values = rng.uniform(0.5, 1.5, variable.shape) if is_factor else rng.normal(0, 0.5, variable.shape)
        weights[key] = (values / (100 if key.endswith("pixels.scale") else 1)).astype("float32")
    model.load_weights(weights)
    inputs = {"pixels": rng.integers(0, [[[[20]]], [[[120]]], [[[256]]]], (3, SIZE, SIZE, 3)).astype("float32")}
    if width := DEFAULT_SCHEMA.count_metadata_inputs(config):
        inputs["metadata"] = np.where(rng.random((3, width)) < 0.3, MISSING, rng.random((3, width))).astype("float32")
    maps = model.compute_feature_maps(inputs["pixels"], False, "float32")
    expected = [np.asarray(model.compute_logits(maps, inputs.get("metadata"))), np.asarray(model.pool_features(maps))]

    builder = OnnxBuilder()
    nodes = [builder.add_input(name, values.shape[1:]) for name, values in inputs.items()]
    outputs = dict(zip(FOLD_OUTPUTS, build_network(builder, config, weights, *nodes), strict=True))
    from_onnx = load_onnx_fold(builder.build_model(outputs).SerializeToString())(inputs)
    nodes = [keras.Input(values.shape[1:]) for values in inputs.values()]
    from_keras = keras.Model(nodes, build_network(KerasBuilder(), config, weights, *nodes))(list(inputs.values()))
    for reference, *actual in zip(expected, from_onnx, from_keras, strict=True):
        assert reference.std(axis=0).max() > 1e-4
        np.testing.assert_allclose(actual, [reference] * 2, rtol=1e-4, atol=1e-5)
