"""Backbone names, and the defaults that follow `model`."""

import pytest

import tfmel
from tfmel.cli import main
from tfmel.config.loading import load_config
from tfmel.config.registries import BACKBONES
from tfmel.config.schema import MetricName
from tfmel.metrics.selection import METRICS


@pytest.mark.parametrize(
    ("name", "model", "weights"),
    [
        ("convnext-tiny", "convnext-tiny", "convnext_tiny.fb_in22k_ft_in1k"),
        ("convnext_tiny", "convnext-tiny", "convnext_tiny.fb_in22k_ft_in1k"),
        ("timm/vit_small_patch14_reg4_dinov2.lvd142m", "dinov2-small-reg", "vit_small_patch14_reg4_dinov2.lvd142m"),
        ("hf_hub:timm/resnet50.tv_in1k", "resnet50.tv_in1k", "resnet50.tv_in1k"),
        ("tf_efficientnet_b0.aa_in1k", "tf_efficientnet_b0.aa_in1k", "tf_efficientnet_b0.aa_in1k"),
    ],
)
def test_load_config_resolves_short_and_timm_names(name, model, weights):
    config = load_config("fast", {"model": name})
    assert (config.model, config.weights) == (model, f"timm/{weights}")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model": "convnext-tinny"}, "Did you mean 'convnext-tiny'.*dinov2-small.*weights --list"),
        ({"model": "swin_tiny_patch4_window7_224.ms_in1k"}, "Unknown model"),
        ({"model": "convnextv2-small"}, "no pretrained weights"),
        ({"model": "convnext-atto", "size": 24}, "size of at least 32"),
        ({"model": "alexnet", "drop_path": 0.1}, "Set drop_path=0"),
        ({"loss": "crossentropy"}, "Did you mean 'cross-entropy'"),
        ({"augment": "stron"}, "Did you mean 'strong'"),
        ({"ema_decay": 0.99, "average_from": 2}, "Set one of them to 0"),
    ],
)
def test_load_config_rejects_unknown_names_and_conflicts(settings, message):
    with pytest.raises(tfmel.UserError, match=message):
        load_config("fast", settings)


def test_changing_the_family_brings_its_defaults_unless_overridden(tmp_path):
    config = load_config("fast", {"model": "convnext-tiny", "drop_path": 0.3})
    assert (config.optimizer, config.lr, config.fixed_stages, config.drop_path) == ("adamw", 2e-4, 2, 0.3)
    (path := tmp_path / "config.yaml").write_text(config.to_yaml())
    assert load_config(path).model_dump() == config.model_dump()
    assert load_config(path, {"model": "convnextv2-atto"}).drop_path == 0.3
    assert load_config(path, {"model": "dinov2-small"}).layer_decay == 0.8
    convnet = load_config(path, {"model": "resnet50"})
    assert (convnet.optimizer, convnet.drop_path, convnet.clip_norm) == ("adam", 0, None)
    path.write_text("model: dinov2-small\nlr: 0.5")
    assert (load_config(path).optimizer, load_config(path).lr) == ("adamw", 0.5)


def test_changing_between_networks_with_batch_norm_keeps_the_config():
    changed, original = (load_config("fast", values).model_dump() for values in ({"model": "resnet18"}, {}))
    assert {key for key in original if changed[key] != original[key]} == {"model", "weights"}


def test_weights_list_shows_every_backbone_and_writes_nothing(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    main(["weights", "--list"])
    rows = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert {row[0] for row in rows} >= set(BACKBONES) and not list(tmp_path.iterdir())
    assert ["resnet34", "timm/resnet34.a1_in1k"] in [row[:2] for row in rows]


def test_metric_setting_lists_every_selection_metric():
    assert set(MetricName.__args__) == set(METRICS)
