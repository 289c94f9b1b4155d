"""The choice of hardware, and training on several devices and hosts. Each backend needs its own process."""

import socket
from dataclasses import replace
from unittest.mock import MagicMock

import numpy as np
import pandas as pd
import pytest
from helpers import (
    ALL_TECHNIQUES,
    KILL_SCRIPT,
    ROOT,
    SMALL_CONFIG,
    assert_same_scores,
    build_train_flags,
    read_scores,
    run_command,
    start_python,
    wait_for_output,
)

import tfmel
from tfmel.artifacts.run import RunDirectory
from tfmel.config.loading import load_config
from tfmel.distribute import devices
from tfmel.distribute.hosts import HostGroup
from tfmel.utils import system

# Adam magnifies rounding in gradients that are nearly zero, so strategys are compared over few, small steps.
# The techniques are on, so that each strategy is shown to run them all.
LOW_DRIFT_SETTINGS = ALL_TECHNIQUES | {
    "epochs": 2,
    "lr": 1e-3,
    "tta": 2,
    "schedule": "cyclic",
    "warmup_epochs": 0,
    "average_from": 0,
}


@pytest.fixture
def fake_machine(tmp_path, monkeypatch):
    """A fake /sys and /dev, in a process that has not used a backend yet."""
    monkeypatch.setenv("TFMEL_SYSTEM_ROOT", str(tmp_path))
    monkeypatch.setattr(devices, "get_active_backend", lambda: None)
    monkeypatch.setattr(socket, "socket", None)  # any use of the network fails the test

    def build(*manifests, nvidia=False):
        for slot, (vendor, device) in enumerate(manifests):
            (directory := tmp_path / f"sys/bus/pci/devices/0000:00:0{slot}.0").mkdir(parents=True)
            (directory / "vendor").write_text(f"{vendor}\n")
            (directory / "device").write_text(f"{device}\n")
        if nvidia:
            (tmp_path / "dev").mkdir()
            (tmp_path / "dev/nvidiactl").touch()

    return build


def test_select_devices_detects_a_tpu_and_selects_jax(fake_machine, monkeypatch):
    pytest.importorskip("jax")
    fake_machine(*[("0x1ae0", "0x0063")] * 8, ("0x1ae0", "0x0042"), ("0x8086", "0x0063"))
    assert system.count_tpu_chips() == 8
    assert (devices.select_devices().hardware, devices.select_devices().backend) == ("tpu", "jax")
    assert devices.select_devices("gpu-or-cpu").hardware == "cpu"
    with pytest.raises(tfmel.UserError, match="not a TPU build"):
        devices.select_devices("tpu", "tensorflow")
    monkeypatch.setattr(system, "get_package_version", lambda package: "2.20" if package == "tensorflow-tpu" else None)
    assert devices.select_devices().backend == "tensorflow"


def test_select_devices_ignores_other_google_pci_devices(fake_machine):
    fake_machine(("0x1ae0", "0x0042"))
    assert devices.select_devices().hardware == "cpu"
    with pytest.raises(tfmel.UserError, match="No TPU found"):
        devices.select_devices("tpu")


def test_select_devices_prefers_jax_with_its_cuda_plugin(fake_machine, monkeypatch):
    pytest.importorskip("jax")
    fake_machine(nvidia=True)
    for plugin, backend in (("jax-cuda12-plugin", "jax"), ("jax-cuda13-plugin", "jax"), ("none", "tensorflow")):
        monkeypatch.setattr(system, "get_package_version", {plugin: "1"}.get)
        assert (devices.select_devices().hardware, devices.select_devices().backend) == ("gpu", backend)
    assert [devices.get_gpu_precision(capability) for capability in (6.0, 7.5, 9.0)] == [
        "float32",
        "float16",
        "bfloat16",
    ]


def test_tpu_strategy_and_host_group_disable_cluster_detection():
    tf, jax = MagicMock(), MagicMock()
    devices.create_tpu_strategy(tf)
    tf.distribute.cluster_resolver.TPUClusterResolver.assert_called_once_with(tpu="local")
    jax.distributed.is_initialized.return_value = False
    HostGroup("127.0.0.1:1", 2, 1).join(jax)
    jax.distributed.initialize.assert_called_once_with("127.0.0.1:1", 2, 1, cluster_detection_method="deactivate")


def test_run_tpu_never_falls_back(records, tmp_path):
    output = wait_for_output(start_python(ROOT / "run_tpu.py", "--records", records, "--out", tmp_path / "run"), 2)
    assert output.count("\n") == 1 and "No TPU found" in output and not (tmp_path / "run").exists()


@pytest.fixture(scope="module")
def single_device_run(records, tmp_path_factory):
    run = tmp_path_factory.mktemp("single")
    tfmel.train(records, run, config="demo", fold=0, set=SMALL_CONFIG | LOW_DRIFT_SETTINGS)
    return run


def test_mirrored_strategy_on_two_devices_equals_one(records, single_device_run, tmp_path):
    output = run_command("train", *build_train_flags(records, tmp_path, 0, **LOW_DRIFT_SETTINGS), TFMEL_CPU_DEVICES=2)
    assert "2 x CPU, backend tensorflow, float32, distribution MirroredStrategy" in output
    assert_same_scores(tmp_path, single_device_run, 2e-3)


@pytest.fixture(scope="module")
def jax_run(records, tmp_path_factory):
    pytest.importorskip("jax")
    run = tmp_path_factory.mktemp("jax")
    output = run_command(
        "train", *build_train_flags(records, run, 0, **LOW_DRIFT_SETTINGS), "--backend", "jax", TFMEL_CPU_DEVICES=8
    )
    assert "8 x CPU, backend jax, float32, distribution DataParallel" in output
    return run


def test_jax_on_eight_devices_equals_tensorflow_on_one(jax_run, single_device_run):
    assert_same_scores(jax_run, single_device_run, 2e-3)


def test_train_resumed_with_device_augmentation_matches_the_host(records, reference, tmp_path):
    tfmel.train(records, tmp_path, config="demo", fold=[0, 1], set=SMALL_CONFIG, epochs=1)
    tfmel.train(records, tmp_path, config="demo", fold=[0, 1], set=SMALL_CONFIG, augment_on="device")
    assert_same_scores(tmp_path, reference, 1e-6)


def test_run_predicts_and_resumes_on_the_other_backend(jax_run, reference, records, tmp_path):
    np.testing.assert_allclose(
        tfmel.predict(jax_run, records).target, read_scores(jax_run / "submission.csv"), atol=1e-5
    )
    run_command(
        "predict", reference, records, "--out", tmp_path / "scores.csv", "--backend", "jax", TFMEL_CPU_DEVICES=3
    )
    np.testing.assert_allclose(
        read_scores(tmp_path / "scores.csv"), read_scores(reference / "submission.csv"), atol=1e-5
    )

    settings = {"config": "demo", "fold": 0, "set": SMALL_CONFIG | LOW_DRIFT_SETTINGS, "epochs": 3}
    tfmel.train(records, tmp_path / "moved", resume_from=jax_run, **settings)
    tfmel.train(records, tmp_path / "stayed", **settings)
    losses = [pd.read_csv(tmp_path / name / "fold0/history.csv").loss for name in ("moved", "stayed")]
    np.testing.assert_allclose(*losses, atol=2e-3)


@pytest.mark.hosted
def test_two_hosts_stopped_killed_and_resumed_equal_one_process(jax_run, records, tmp_path):
    plain, fold = ("-m", "tfmel"), RunDirectory(tmp_path / "0").get_fold(0)

    def start_hosts(*programs):
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            flags = ["--coordinator", f"127.0.0.1:{probe.getsockname()[1]}", "--num-processes", 2, "--process-id"]
        # Each has a directory of its own, as on machines that share no disk.
        return [
            start_python(
                *program, "train", *build_train_flags(records, tmp_path / str(n), 0, **LOW_DRIFT_SETTINGS), *flags, n
            )
            for n, program in enumerate(programs)
        ]

    first, second = start_hosts(plain, (KILL_SCRIPT, "second dispatch", "SIGTERM"))
    assert "Stopped with another host" in wait_for_output(first) and "Stopped on SIGTERM" in wait_for_output(
        second, 143
    )
    assert fold.has_checkpoint()

    first, second = start_hosts((KILL_SCRIPT, "unfreezing", "SIGKILL"), plain)
    wait_for_output(first, -9)
    second.kill()  # JAX may have ended it already, so its status says nothing
    second.communicate()
    assert fold.read_progress().epoch == 1

    outputs = [wait_for_output(host) for host in start_hosts(plain, plain)]
    assert all("2 x CPU on 2 hosts" in output and "resuming after epoch 1" in output for output in outputs)
    assert len({output.partition("finished: ")[2].splitlines()[0] for output in outputs}) == 1
    assert not (tmp_path / "1").exists()
    assert_same_scores(tmp_path / "0", jax_run, 1e-3)


@pytest.mark.parametrize("precision", ["float16", "bfloat16"])
def test_half_precision_trains_with_the_kernels_that_accelerators_use(precision):
    strategy = replace(devices.select_devices().strategy, replicas=2)  # anything but the tuned CPU
    from tfmel.training.trainer import create_trainer

    rng, losses = np.random.default_rng(0), {}
    labels = np.arange(8) % 2
    pixels = (rng.integers(0, 128, (8, 16, 16, 3)) + 100 * labels[:, None, None, None]).astype("uint8")
    batch = {"pixels": pixels}, np.eye(2, dtype="float32")[labels]
    for name in ("float32", precision):
        trainer = create_trainer(load_config("demo", {"precision": name}), strategy)
        trainer.load_state(False, trainer.model.sample_initial_weights(np.random.default_rng(0)), {})
        losses[name] = [trainer.fit((batch for _ in range(6)), 0.01).loss for _ in range(2)]
    assert losses[precision][1] < 0.7 * losses[precision][0]
    assert losses[precision] == pytest.approx(losses["float32"], abs=0.1) and losses[precision] != losses["float32"]


def test_out_of_memory_names_the_settings_and_auto_batch_size_fits(records, tmp_path, monkeypatch, get_trainer):
    strategy = replace(devices.select_devices().strategy, hardware="gpu", tf_strategy=None)
    from tfmel.distribute import memory
    from tfmel.utils.tensorflow_loader import tf

    def run_step_on_small_device(batch_size):
        if batch_size > 9:
            raise tf.errors.ResourceExhaustedError(None, None, "OOM when allocating tensor")

    assert memory.find_batch_size(strategy, 32, 1, run_step_on_small_device) == 8

    activation_count = get_trainer().model.count_activations(32)
    monkeypatch.setattr(memory, "get_memory_bytes", lambda: 20 * activation_count * memory.CPU_BYTES_PER_ACTIVATION)
    settings = {"config": "demo", "fold": 0, "epochs": 1, "augment": "none", "tta": 1}
    with pytest.raises(tfmel.UserError, match=r"batch_size=32 at size=32\. Lower"):
        tfmel.train(records, tmp_path, **settings)
    tfmel.train(records, tmp_path, batch_size="auto", **settings)
    assert "batch_size: 8\n" in (tmp_path / "config.yaml").read_text()
    assert tfmel.train(records, tmp_path, batch_size="auto", **settings)["folds_held"] == [0]
