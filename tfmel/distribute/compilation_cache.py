"""XLA's persistent compilation cache, for JAX and for TensorFlow."""

import os
import platform
import subprocess
import tempfile
from importlib import metadata
from pathlib import Path
from typing import Any

from tfmel.utils import system
from tfmel.utils.files import compute_digest, to_paths
from tfmel.utils.logs import logger

DEFAULT_DIRECTORY = "~/.cache/tfmel"
JAX_MIN_COMPILE_SECONDS = 0.1  # JAX's default of 1 s leaves out dozens of small programs
TENSORFLOW_FLAG = "--tf_xla_persistent_cache_directory"
COMPILER_PACKAGE_PREFIXES = ("tensorflow", "nvidia", "libtpu")
NVIDIA_SMI_TIMEOUT_SECONDS = 20


def is_cache_enabled(device_type: str) -> bool:
    """Return whether programs for `device_type` are cached: on accelerators, or wherever `TFMEL_CACHE` is set."""
    return device_type != "cpu" or bool(os.environ.get("TFMEL_CACHE"))


def create_cache_directory(subdirectory: str = "") -> Path | None:
    """Create `subdirectory` of the cache and return its path, or warn and return None if it is not writable."""
    root = os.environ.get("TFMEL_CACHE") or DEFAULT_DIRECTORY
    try:
        directory = to_paths(root)[0].absolute() / subdirectory
        directory.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=directory, buffering=0) as probe:
            probe.write(b"0")
    except (OSError, RuntimeError) as error:  # RuntimeError: the user has no home directory
        logger.info(
            f"Compiling without a cache, since {root} is not writable ({error}). Set TFMEL_CACHE to another directory"
        )
        return None
    return directory


def configure_jax_cache(jax: Any, device_type: str) -> None:
    """Enable JAX's cache, whose keys include the device kind and library versions. The user's JAX options win."""
    if "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS" not in os.environ:
        jax.config.update("jax_persistent_cache_min_compile_time_secs", JAX_MIN_COMPILE_SECONDS)
    needs_directory = is_cache_enabled(device_type) and not jax.config.jax_compilation_cache_dir
    if needs_directory and (directory := create_cache_directory()):
        jax.config.update("jax_compilation_cache_dir", str(directory))


def configure_tensorflow_cache(device_type: str) -> None:
    """Add the cache to `TF_XLA_FLAGS`, which TensorFlow parses when it first lists devices.

    TensorFlow's keys include neither the device model nor versions, and an incompatible entry is an error. So each
    combination gets a subdirectory, and a device that cannot be identified gets no cache.
    """
    flags = os.environ.get("TF_XLA_FLAGS", "")
    if TENSORFLOW_FLAG in flags or not is_cache_enabled(device_type):
        return
    if not (device_model := get_device_model(device_type)):
        return
    if directory := create_cache_directory(f"tensorflow-{compute_digest([device_model, *list_compiler_versions()])}"):
        os.environ["TF_XLA_FLAGS"] = f'{flags} {TENSORFLOW_FLAG}="{directory}"'.strip()


def list_compiler_versions() -> list[str]:
    """Return `name==version` for the installed TensorFlow, CUDA and libtpu packages."""
    requirements = (f"{package.name}=={package.version}" for package in metadata.distributions())
    return sorted(requirement for requirement in requirements if requirement.startswith(COMPILER_PACKAGE_PREFIXES))


def get_device_model(device_type: str) -> str | None:
    """Return text that identifies the model of `device_type` without opening it, or None if it is unknown."""
    if device_type == "tpu":
        return " ".join(system.list_tpu_device_ids())
    if device_type == "cpu":
        cpuinfo = system.get_system_root() / "proc/cpuinfo"
        lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
        return platform.machine() + next((line for line in lines if line.startswith(("flags", "Features"))), "")
    command = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    try:
        models = subprocess.check_output(
            command, text=True, stderr=subprocess.DEVNULL, timeout=NVIDIA_SMI_TIMEOUT_SECONDS
        )
    except (OSError, subprocess.SubprocessError):
        return None
    # nvidia-smi lists every GPU, and this variable selects among different models.
    return models + os.environ.get("CUDA_VISIBLE_DEVICES", "") if len(set(models.splitlines())) > 1 else models
