"""Checking that the hardware, libraries, backend and weights can run a model. Makes no network request."""

import re
import shutil
import sys
from importlib.util import find_spec

from tfmel.config.loading import load_config
from tfmel.config.registries import BACKBONES
from tfmel.distribute.devices import NO_GPU_HINT, get_active_backend, select_devices
from tfmel.models.hub import find_local_weights
from tfmel.utils import default_paths, system
from tfmel.utils.errors import UserError
from tfmel.utils.logs import logger
from tfmel.utils.subprocesses import SubprocessCrashError, call_in_subprocess
from tfmel.utils.system import count_cores
from tfmel.utils.version import __version__

MIN_VERSIONS = {
    "tensorflow": "2.20",
    "tensorflow-cpu": "2.20",
    "keras": "3.13.2",
    "jax": "0.7.2",
    "numpy": "2.0.2",
    "pydicom": "3",
}
FIRST_NUMPY_WITHOUT_TENSORFLOW = "2.6"
OPTIONAL_PACKAGES = {
    "tensorflow": "the TensorFlow backend, augment_on=host and export",
    "jax": "the fastest GPU training, TPUs and several hosts",
    "pydicom": "DICOM files",
    "openpyxl": ".xlsx tables",
    "xgboost": "the tabular model",
    "optuna": "tune",
}
BACKENDS = ("tensorflow", "jax")
# Builds without CUDA libraries, which would overwrite those of the `cuda` extra.
CPU_PACKAGES = {"xgboost": "xgboost-cpu"} if sys.platform == "linux" else {}
LOW_DISK_BYTES = 2 * 2**30


def parse_version(version: str) -> list[int]:
    """Return the first three numbers of `version`."""
    return [int(part) for part in re.findall(r"\d+", version)[:3]]


def probe_devices() -> tuple[str, str]:
    """Open the default devices, and return their type and description."""
    strategy = select_devices().strategy
    return strategy.hardware, strategy.describe()


def check_backend() -> list[str]:
    """Log the default backend and devices, and return the problems in opening them."""
    try:
        # Opening devices fixes them and the backend for the process. Once open, no other process can have a TPU.
        device_type, description = probe_devices() if get_active_backend() else call_in_subprocess(probe_devices)
    except UserError as error:
        return [str(error)]
    except SubprocessCrashError as error:
        return [f"The backend fails to load ({str(error).splitlines()[-1]}). Reinstall with `-c constraints.txt`"]
    logger.info(f"Backend: {description}")
    if device_type == "cpu" and system.has_nvidia_driver():
        return [f"There is an NVIDIA driver, but no usable GPU. {NO_GPU_HINT}"]
    return []


def check_hardware() -> list[str]:
    """Log the cores, memory, disk and accelerators, and return the problems."""
    problems = []
    free_bytes = shutil.disk_usage(default_paths.get_working_directory()).free
    driver = "an" if system.has_nvidia_driver() else "no"
    memory = system.get_memory_bytes() / 2**30
    logger.info(
        f"Hardware: {count_cores()} cores, {memory:.0f} GiB of memory, {free_bytes / 2**30:.0f} GiB of free disk"
    )
    logger.info(f"Accelerators: {system.count_tpu_chips()} TPU chips, {driver} NVIDIA driver")
    if free_bytes < LOW_DISK_BYTES:
        problems.append("The disk is nearly full. Free some space, or give --out a directory on another disk")
    return problems


def check_packages() -> list[str]:
    """Log the library versions and the missing optional packages, and return the problems."""
    problems = []
    versions = {"tfmel": __version__} | system.get_package_versions(
        (*system.LIBRARIES, *OPTIONAL_PACKAGES, "xgboost-cpu")
    )
    logger.info("Versions: " + ", ".join(f"{name} {version}" for name, version in versions.items()))
    for name, min_version in MIN_VERSIONS.items():
        if name in versions and parse_version(versions[name]) < parse_version(min_version):
            problems.append(f"{name} {versions[name]} is too old: pip install '{name}>={min_version}'")
    if find_spec("tensorflow") and parse_version(versions.get("numpy", "0")) >= parse_version(
        FIRST_NUMPY_WITHOUT_TENSORFLOW
    ):
        problems.append(
            f"TensorFlow fails to import with numpy {versions['numpy']}: "
            f"pip install 'numpy<{FIRST_NUMPY_WITHOUT_TENSORFLOW}'"
        )
    for name, purpose in OPTIONAL_PACKAGES.items():
        if not find_spec(name) and (name not in BACKENDS or any(map(find_spec, BACKENDS))):
            logger.info(f"Optional: for {purpose}, pip install {CPU_PACKAGES.get(name, name)}")
    return problems


def check_weights() -> list[str]:
    """Log the pretrained weights that are available offline, and return the problems."""
    problems = []
    weight_paths = {
        model: path
        for model, entry in BACKBONES.entries.items()
        if entry.weights and (path := find_local_weights(entry.weights, model))
    }
    for model, path in weight_paths.items():
        logger.info(f"Weights: {model} at {path}")
    if (default := load_config("published").model) not in weight_paths:
        problems.append(
            f"The weights of the default model, {default}, are not here, so `train` will download them. Without "
            f"internet, run `tfmel weights {default}` on another machine and attach its directory"
        )
    return problems
