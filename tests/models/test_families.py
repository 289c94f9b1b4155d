"""Every backbone family, and a plugin's Keras model, through the whole life of a run."""

from functools import cache

import numpy as np
import pytest
from conftest import patch_model_factories
from tiny_backbones import register_tiny_backbones

import tfmel
from tfmel.artifacts.run import RunDirectory
from tfmel.artifacts.top_losses import TopLosses
from tfmel.distribute.devices import select_devices

SETTINGS = {"freeze_epochs": 1, "schedule": "cyclic", "augment": "none", "tta": 1, "metadata": True}
# The training settings are spread over the families, since each run costs seconds of tracing.
FAMILY_SETTINGS = {
    "test-convnextv2": {"optimizer": "adamw", "weight_decay": 0.05, "layer_decay": 0.8, "drop_path": 0.3},
    "test-dinov2-reg": {"clip_norm": 1, "ema_decay": 0.5, "drop_path": 0.3},
    "test-resnet": {"optimizer": "sgd", "pooling": "gem"},
    "test-keras": {},
}


@pytest.fixture
def trainers(monkeypatch):
    """The trainers that a test creates. Runs that differ in `epochs` alone share one, and so trace nothing."""
    _ = select_devices().strategy
    from tfmel.inference.predictor import create_predictor
    from tfmel.training.trainer import create_trainer

    def share(create):
        cached = cache(create)
        return lambda config, *arguments: cached(config.model_copy(update={"epochs": 3}), *arguments)

    def record_trainer(*arguments):
        created.append(create_trainer(*arguments))
        return created[-1]

    created = []
    register_tiny_backbones()
    patch_model_factories((share(record_trainer), share(create_predictor)), monkeypatch)
    return created


@pytest.mark.parametrize("model", FAMILY_SETTINGS)
def test_family_freezes_resumes_explains_and_exports(model, records, tmp_path, trainers):
    def train(name, epochs):
        settings = SETTINGS | FAMILY_SETTINGS[model] | {"model": model, "epochs": epochs}
        tfmel.train(records, tmp_path / name, config="demo", fold=0, set=settings)
        return RunDirectory(tmp_path / name).get_fold(0).read_checkpoint()

    frozen, _, resumed, uninterrupted = train("a", 1), train("a", 2), train("a", 3), train("b", 3)
    initial = trainers[0].model.sample_initial_weights(np.random.default_rng((42, 0)))
    trainable_keys, backbone_keys = trainers[0].get_trainable_weights(), trainers[0].model.list_backbone_keys()
    assert {"metadata.fc1.weight", backbone_keys[0]} <= trainable_keys.keys()
    for key in trainable_keys:
        assert np.array_equal(frozen.weights[key], initial[key]) == (key in backbone_keys), key
        assert not np.array_equal(resumed.weights[key], initial[key]), key
    for group, arrays in uninterrupted.get_array_groups().items():
        for key, expected in arrays.items():
            np.testing.assert_array_equal(resumed.get_array_groups()[group][key], expected, f"{group}/{key}")
    heatmaps = TopLosses.read(tmp_path / "a/fold0").heatmaps
    assert np.isfinite(heatmaps).all() and (heatmaps.std((1, 2)) > 0).all()
    (difference,) = tfmel.export(
        tmp_path / "a", tmp_path / "export", format="keras" if "keras" in model else "onnx"
    ).values()
    assert difference < 1e-4
