from types import SimpleNamespace

import pytest

from tfmel.config.loading import load_config
from tfmel.distribute.devices import DeviceStrategy
from tfmel.training.batch_size import compute_scaled_batch_size


@pytest.mark.parametrize(
    ("hardware", "replicas", "gigabytes", "image_count", "expected"),
    [
        ("cpu", 1, 60, 33_000, 32),
        ("gpu", 1, 60, 33_000, 128),
        ("gpu", 1, 60, 8_000, 64),  # 128 would leave 250 steps
        ("gpu", 1, 11, 33_000, 32),  # 64 would take 5.1 GB
        ("gpu", 3, 60, 33_000, 66),
        ("tpu", 256, 16, 33_000, 256),
    ],
)
def test_scaled_batch_size_respects_steps_memory_and_device_count(
    hardware, replicas, gigabytes, image_count, expected, monkeypatch
):
    pytest.importorskip("jax")
    mesh = SimpleNamespace(get_memory_limit=lambda: gigabytes * 1e9)
    monkeypatch.setattr("tfmel.pipeline.device_mesh.DeviceMesh", lambda _: mesh)
    config = load_config("demo", {"epochs": 4, "epoch_length": 1})
    strategy = DeviceStrategy(hardware, "jax", replicas, "float16")
    assert compute_scaled_batch_size(config, strategy, image_count, 10_000_000) == expected
