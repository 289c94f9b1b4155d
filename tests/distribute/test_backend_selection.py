"""Detecting accelerators, falling back between backends, and broadcasting between hosts."""

import socket
import sys
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
from helpers import start_python, wait_for_output

import tfmel
from tfmel.distribute import devices
from tfmel.distribute.hosts import HostGroup
from tfmel.utils import system

LAZY_TENSORFLOW_PROGRAM = """
import sys
from tfmel.distribute import devices
calls = []
devices.try_hide_gpus = calls.append
devices.select_devices("cpu", "jax").strategy
assert "tensorflow" not in sys.modules
from tfmel.utils.tensorflow_loader import tf
assert calls == [tf]
"""

BROADCAST_PROGRAM = """
import sys
import jax
from tfmel.distribute.hosts import HostGroup
coordinator, index = sys.argv[1], int(sys.argv[2])
jax.config.update("jax_platforms", "cpu")
# As libtpu may, give the leader a JAX process index other than 0.
jax.distributed.initialize(coordinator, 2, 1 - index, cluster_detection_method="deactivate")
assert jax.process_index() == 1 - index
assert HostGroup(coordinator, 2, index).run_on_leader(lambda: f"from host {index}") == "from host 0"
"""


@pytest.mark.parametrize("device_id", ["0x007c", "0x0083"])
def test_tpu_chips_counts_pci_function_zero_of_tpu8(device_id, tmp_path, monkeypatch):
    monkeypatch.setenv("TFMEL_SYSTEM_ROOT", str(tmp_path))
    for address in ("04.0", "04.1", "05.0"):
        (directory := tmp_path / f"sys/bus/pci/devices/0000:00:{address}").mkdir(parents=True)
        (directory / "vendor").write_text("0x1ae0\n")
        (directory / "device").write_text(f"{device_id}\n")
    assert system.count_tpu_chips() == 2


def test_lead_broadcasts_from_the_leader_whatever_its_jax_process_index():
    pytest.importorskip("jax")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        coordinator = f"127.0.0.1:{probe.getsockname()[1]}"
    processes = [start_python("-c", BROADCAST_PROGRAM, coordinator, index) for index in range(2)]
    try:
        for process in processes:
            wait_for_output(process)
    finally:
        for process in processes:
            process.kill()


def test_jax_imports_tensorflow_only_on_demand_and_then_hides_the_gpus():
    pytest.importorskip("jax")
    assert wait_for_output(start_python("-c", LAZY_TENSORFLOW_PROGRAM)) == ""


@pytest.fixture
def frameworks(monkeypatch):
    """Mocks of JAX and TensorFlow that each see one GPU, in a process that has not used a backend."""
    jax, tf = MagicMock(), MagicMock()
    jax.devices.return_value = [SimpleNamespace(compute_capability="9.0")]
    jax.config.jax_num_cpu_devices = 1
    tf.config.list_physical_devices.return_value = tf.config.get_visible_devices.return_value = ["GPU:0"]
    tf.config.list_logical_devices.return_value = ["device"]
    tf.config.experimental.get_device_details.return_value = {"compute_capability": (7, 5)}
    monkeypatch.setitem(sys.modules, "jax", jax)
    monkeypatch.setitem(sys.modules, "tensorflow", tf)
    monkeypatch.setitem(sys.modules, "tfmel.utils.tensorflow_loader", SimpleNamespace(tf=tf))
    monkeypatch.setattr(system, "has_nvidia_driver", lambda: True)
    monkeypatch.setattr(system, "get_package_version", {"jax-cuda12-plugin": "1"}.get)
    monkeypatch.setattr(devices, "find_spec", lambda name: True)
    monkeypatch.setattr(devices, "get_active_backend", lambda: None)
    monkeypatch.setattr(devices, "tensorflow_import_hooks", [])
    for name in ("load_keras", "configure_jax_cache", "configure_tensorflow_cache"):
        monkeypatch.setattr(devices, name, MagicMock())
    return SimpleNamespace(jax=jax, tf=tf)


def get_selection(*arguments):
    strategy = devices.select_devices(*arguments).strategy
    return strategy.hardware, strategy.backend, strategy.default_precision


def test_auto_uses_jax_on_the_gpu_and_hides_it_from_tensorflow(frameworks):
    assert get_selection() == ("gpu", "jax", "bfloat16")
    frameworks.tf.config.set_visible_devices.assert_called_with([], "GPU")


@pytest.mark.parametrize("device", ["auto", "gpu", "gpu-or-cpu"])
def test_auto_uses_tensorflow_if_jax_cannot_open_the_gpu(device, frameworks):
    frameworks.jax.devices.side_effect = RuntimeError("Unknown backend gpu")
    assert get_selection(device) == ("gpu", "tensorflow", "float16")
    frameworks.tf.config.set_visible_devices.assert_not_called()
    devices.load_keras.assert_called_once_with("tensorflow")


def test_auto_uses_tensorflow_if_it_has_already_opened_the_gpu(frameworks):
    frameworks.tf.config.set_visible_devices.side_effect = RuntimeError("Visible devices cannot be modified")
    assert get_selection() == ("gpu", "tensorflow", "float16")
    with pytest.raises(tfmel.UserError, match="already taken the GPUs"):
        get_selection("gpu", "jax")


def test_auto_uses_the_cpu_only_if_neither_backend_sees_the_gpu(frameworks):
    frameworks.jax.devices.side_effect = RuntimeError("Unknown backend gpu")
    frameworks.tf.config.list_physical_devices.return_value = []
    assert get_selection() == ("cpu", "tensorflow", "float32")
    with pytest.raises(tfmel.UserError, match=r"JAX cannot open the GPU.*tensorflow sees no GPU"):
        get_selection("gpu")


def test_explicit_jax_and_several_hosts_never_switch_to_tensorflow(frameworks):
    frameworks.jax.devices.side_effect = RuntimeError("Unknown backend gpu")
    for arguments in (("gpu", "jax"), ("gpu", "auto", HostGroup("127.0.0.1:1", 2, 0))):
        with pytest.raises(tfmel.UserError, match="jax sees no GPU"):
            get_selection(*arguments)


def test_tensorflow_does_not_report_hidden_gpus_as_in_use(frameworks):
    frameworks.tf.config.get_visible_devices.return_value = []
    assert get_selection("auto", "tensorflow")[0] == "cpu"
    with pytest.raises(tfmel.UserError, match="hidden from TensorFlow"):
        get_selection("gpu", "tensorflow")
