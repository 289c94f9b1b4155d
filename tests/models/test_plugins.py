"""Registering backbones, losses and augmentations, and the examples of docs/plugins.md."""

import re
import shlex

import numpy as np
import pandas as pd
import pytest
from helpers import ROOT, read_scores, save_images

import tfmel
from tfmel.cli import main
from tfmel.config.loading import load_config
from tfmel.config.registries import AUGMENTATIONS, BACKBONES, LOSSES
from tfmel.distribute.devices import select_devices

PLUGIN, COMMANDS, SCRIPT = re.findall(r"```\w+\n(.*?)```", (ROOT / "docs/plugins.md").read_text(), re.DOTALL)


@pytest.fixture(autouse=True)
def unregister(monkeypatch):
    """Restores the registries after the test. Call it to remove the plugins earlier."""

    def remove_plugins():
        for registry in (BACKBONES, LOSSES, AUGMENTATIONS):
            entries = {name: entry for name, entry in registry.entries.items() if name in registry.builtin_names}
            monkeypatch.setattr(registry, "_entries", entries)

    remove_plugins()
    monkeypatch.setattr("tfmel.models.plugins._loaded_files", [])
    return remove_plugins


@pytest.fixture
def strategy():
    return select_devices().strategy


def create_network(strategy, model, **settings):
    from tfmel.models.factory import create_model

    return create_model(load_config("demo", {"model": model, "size": 32} | settings), strategy)


def test_documented_plugin_trains_resumes_and_predicts(records, tmp_path, monkeypatch, unregister):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my_plugin.py").write_text(PLUGIN)
    (tmp_path / "records").symlink_to(records)
    save_images(tmp_path / "images", ["a.png", "b.png"])
    for command in COMMANDS.splitlines():
        unregister()
        main(shlex.split(command)[1:])
    assert read_scores("scores.csv").between(0, 1).all() and read_scores("scores.csv").nunique() == 2
    unregister()
    exec(SCRIPT, variables := {})
    assert variables["losses"] == pytest.approx(list(pd.read_csv("run/fold0/history.csv").loss[1:]))

    unregister()
    assert tfmel.runs(tmp_path).auc.notna().tolist() == [True]
    tfmel.report("run")
    with pytest.raises(tfmel.UserError, match=r"plugin that defines \S+ is missing. Add --plugin"):
        tfmel.predict("run", "images")
    with pytest.raises(tfmel.UserError, match=r"'small-cnn'.*--plugin FILE.py"):
        tfmel.train("records", "run", config="run/config.yaml")


def test_keras_application_gives_its_own_features(strategy):
    exec(PLUGIN, variables := {})
    network, original = create_network(strategy, "mobilenet"), variables["build_mobilenet"](32)
    rng = np.random.default_rng(0)
    pixels = rng.integers(0, 256, (4, 32, 32, 3), "uint8")
    for layer in original.layers:
        if hasattr(layer, "momentum"):
            layer.momentum = 0.0
    original(pixels.astype("float32"), training=True)  # fits the statistics, without which the activations vanish
    stored = dict(zip(network.list_backbone_keys(), original.get_weights(), strict=True))
    network.load_weights(network.sample_initial_weights(rng) | stored)
    expected = np.asarray(original(pixels.astype("float32")))
    assert expected.std(0).max() > 1e-3
    np.testing.assert_allclose(network.compute_feature_maps(pixels, False, "float32"), expected, atol=1e-4)


@pytest.mark.parametrize("output_shape", [(48,), (4, 12)])
def test_register_backbone_clones_a_model_that_outputs_vectors_or_tokens(strategy, output_shape):
    import keras

    layers = [keras.layers.Conv2D(3, 8, 8, trainable=False), keras.layers.Reshape(output_shape), keras.layers.Dense(5)]
    tfmel.register_backbone("flat", model := keras.Sequential([keras.Input((32, 32, 3)), *layers]))
    ensemble, pixels = create_network(strategy, "flat", members=2), np.ones((1, 32, 32, 3), "float32")
    for member in ensemble.members:
        member.load_weights(member.sample_initial_weights(np.random.default_rng(0)))
    expected = np.reshape(model(pixels), (-1, 5)).mean(0)
    features = ensemble.pool_features(ensemble.compute_feature_maps(pixels, False, "float32"))
    np.testing.assert_allclose(features[0], np.tile(expected, 2), atol=1e-5)
    assert len(ensemble.trainable_weights) == 2 * 4  # of the dense layer and the head, separate for each member
    with pytest.raises(tfmel.UserError, match="rejects images of 64 px"):
        create_network(strategy, "flat", size=64)


def test_plugin_initial_weights_follow_the_seed(strategy):
    exec(PLUGIN, {})
    first, same, other = (
        create_network(strategy, "small-cnn", seed=seed).read_weights()["backbone.0.weight"] for seed in (1, 1, 2)
    )
    assert np.array_equal(first, same) and not np.array_equal(first, other)


def test_register_loss_accepts_keras_losses_and_mean_losses(strategy):
    import keras

    from tfmel.training.loss import ConfiguredLoss

    tfmel.register_loss("instance", keras.losses.CategoricalCrossentropy(from_logits=True))
    tfmel.register_loss("mean", lambda y, logits: -keras.ops.sum(y * keras.ops.log_softmax(logits)) / len(y))
    tfmel.register_loss("probabilities", keras.losses.CategoricalCrossentropy())
    targets, logits = np.eye(3), np.random.default_rng(0).normal(size=(3, 3))
    expected, *actual = (
        float(ConfiguredLoss(load_config("demo", {"loss": name}))(targets, logits))
        for name in ("cross-entropy", "instance", "mean")
    )
    assert actual == pytest.approx([expected] * 2)
    with pytest.raises(tfmel.UserError, match="from_logits=True"):
        ConfiguredLoss(load_config("demo", {"loss": "probabilities"}))


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("import tfmel\ntfmel.register_loss('cross-entropy', abs)", "at line 2: .*built in"),
        ("import tfmel\ntfmel.register_backbone('convnext_tiny', abs)", "built in"),
        ("import tfmel\ntfmel.register_backbone('a.b', abs)", "takes a name of"),
        ("import tfmel\ntfmel.register_backbone('a', abs, defaults={'rl': 1})", "Unknown setting 'rl'"),
        ("def", r"SyntaxError: .*line 1"),
        (None, "No plugin file at"),
    ],
)
def test_load_plugins_reports_a_failure_in_one_line(source, message, tmp_path):
    if source:
        (tmp_path / "plugin.py").write_text(source)
    with pytest.raises(tfmel.UserError, match=message) as raised:
        tfmel.load_plugins(tmp_path / "plugin.py")
    assert "\n" not in str(raised.value)
