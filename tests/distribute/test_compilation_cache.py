"""The directory of XLA's persistent cache. A shell script stands in for nvidia-smi."""

import os
import shlex
from pathlib import Path

import pytest
from helpers import start_python, wait_for_output

import tfmel
from tfmel.distribute import compilation_cache

COMPILE_PROGRAM = """
import sys
from tfmel.distribute.devices import select_devices
select_devices("cpu", sys.argv[1]).strategy
if sys.argv[1] == "jax":
    import jax
    assert jax.config.jax_persistent_cache_min_compile_time_secs == 0.1
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)  # this program compiles faster than that
    print(float(jax.jit(lambda x: x * x + 1)(3.0)))
else:
    import tensorflow as tf
    print(float(tf.function(lambda x: x * x + 1, jit_compile=True)(tf.constant(3.0))))
"""


@pytest.fixture
def configure_gpu(tmp_path, monkeypatch):
    """Return a function that configures the cache for the given nvidia-smi output, and returns the flags."""
    monkeypatch.setenv("TFMEL_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("PATH", str(tmp_path))

    def configure(models, initial_flags=""):
        if models:
            (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '{models}'\n")
            (tmp_path / "nvidia-smi").chmod(0o755)
        monkeypatch.setenv("TF_XLA_FLAGS", initial_flags)
        compilation_cache.configure_tensorflow_cache("gpu")
        return os.environ["TF_XLA_FLAGS"]

    return configure


def test_tensorflow_cache_is_keyed_by_gpu_model_driver_and_packages(configure_gpu, tmp_path, monkeypatch):
    flags = [configure_gpu(models) for models in ("Tesla T4, 560", "NVIDIA A100, 560", "Tesla T4, 580")]
    assert configure_gpu("Tesla T4, 560") == flags[0]
    for package in ("tensorflow_tpu-1.0", "nvidia_cudnn_cu99-1.0"):
        (directory := tmp_path / package / f"{package}.dist-info").mkdir(parents=True)
        (directory / "METADATA").write_text("Name: {}\nVersion: {}\n".format(*package.split("-")))
        monkeypatch.syspath_prepend(directory.parent)
        flags.append(configure_gpu("Tesla T4, 560"))
    for index in "01":
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", index)
        flags.append(configure_gpu("Tesla T4, 560\nNVIDIA A100, 560"))
    directories = {Path(shlex.split(flag)[0].partition("=")[2]) for flag in flags}
    assert len(directories) == len(flags) and directories == set((tmp_path / "cache").iterdir())


def test_tensorflow_cache_is_off_for_an_unidentified_gpu(configure_gpu):
    assert configure_gpu(None) == ""


def test_tensorflow_cache_keeps_the_users_flags(configure_gpu):
    assert configure_gpu("T4", "--tf_xla_auto_jit=2").startswith("--tf_xla_auto_jit=2 --tf_xla_persistent")
    user_flag = f"{compilation_cache.TENSORFLOW_FLAG}=mine"
    assert configure_gpu("T4", user_flag) == user_flag


def test_cache_refuses_a_url(monkeypatch):
    monkeypatch.setenv("TFMEL_CACHE", "gs://bucket/cache")
    with pytest.raises(tfmel.UserError, match="is a URL"):
        compilation_cache.create_cache_directory()


@pytest.mark.parametrize("backend", ["tensorflow", "jax"])
def test_backend_fills_a_writable_cache_and_survives_an_unwritable_one(backend, tmp_path):
    pytest.importorskip(backend)
    cache = tmp_path / "with space"
    assert wait_for_output(start_python("-c", COMPILE_PROGRAM, backend, TFMEL_CACHE=cache)) == "10.0\n"
    assert any(path.is_file() for path in cache.rglob("*"))

    (tmp_path / "file").touch()  # permissions do not stop root, but a file in place of a directory does
    warning, result = wait_for_output(
        start_python("-c", COMPILE_PROGRAM, backend, TFMEL_CACHE=tmp_path / "file/cache")
    ).splitlines()
    assert "not writable" in warning and "TFMEL_CACHE" in warning and result == "10.0"
