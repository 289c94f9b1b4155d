"""Selecting hardware, backend, precision and distribution. docs/hardware.md has the table."""

import importlib
import os
import sys
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from importlib.util import find_spec
from typing import Any

from tfmel.distribute.compilation_cache import configure_jax_cache, configure_tensorflow_cache
from tfmel.distribute.hosts import HostGroup
from tfmel.utils import system
from tfmel.utils.errors import UserError, import_optional
from tfmel.utils.startup import (
    pause_garbage_collector,
    set_tensorflow_environment,
    suppress_native_stderr,
    tensorflow_import_hooks,
)
from tfmel.utils.system import count_cores

DEVICES = ("auto", "tpu", "gpu", "cpu", "gpu-or-cpu")
BACKENDS = ("auto", "tensorflow", "jax")
NO_GPU_HINT = "Check the driver and run `pip install -e '.[cuda]'` in the clone, or use --device cpu"
GPUS_IN_USE_MESSAGE = "TensorFlow has already taken the GPUs in this process. Restart it, or the notebook"


@dataclass(frozen=True)
class DeviceStrategy:
    """The opened devices, and how work is distributed over them."""

    hardware: str
    backend: str
    replicas: int = 1  # over all hosts
    default_precision: str = "float32"
    distribution: str = "none"
    tf_strategy: Any = None
    hosts: HostGroup = field(default_factory=HostGroup)
    note: str = ""

    @property
    def is_single_cpu(self) -> bool:
        return (self.hardware, self.backend, self.replicas) == ("cpu", "tensorflow", 1)

    @property
    def uses_xla(self) -> bool:
        """Whether TensorFlow compiles steps with XLA, which is ten times slower on a CPU and cannot all-reduce."""
        return self.hardware == "gpu" and self.tf_strategy is None

    def scope(self) -> AbstractContextManager[Any]:
        return self.tf_strategy.scope() if self.tf_strategy else nullcontext()

    def resolve_precision(self, precision: str) -> str:
        return self.default_precision if precision == "auto" else precision

    def describe(self, precision: str = "auto") -> str:
        hosts = f" on {self.hosts.count} hosts" if self.hosts.count > 1 else ""
        return (
            f"{self.note}Using {self.replicas} x {self.hardware.upper()}{hosts}, backend {self.backend}, "
            f"{self.resolve_precision(precision)}, distribution {self.distribution}"
        )


@dataclass(frozen=True)
class DeviceSelection:
    """What can be decided without importing a framework, so that an invalid flag is reported at once."""

    hardware: str
    backend: str
    required: bool = True  # otherwise a GPU that is unusable falls back to the CPU
    hosts: HostGroup = field(default_factory=HostGroup)
    note: str = ""
    allow_tensorflow: bool = False  # whether TensorFlow may take GPUs that JAX cannot; `strategy.backend` is final

    @cached_property
    def strategy(self) -> DeviceStrategy:
        """Imports the framework and opens the devices on first access."""
        return create_jax_strategy(self) if self.backend == "jax" else create_tensorflow_strategy(self)

    def fall_back_to_cpu(self, reason: str = "") -> "DeviceSelection":
        """Return this selection moved to the CPU, or raise `UserError` if the GPU is `required`."""
        note = self.note + (reason or f"The backend {self.backend} sees no GPU. ")
        if self.required:
            raise UserError(note.strip() if reason else note + NO_GPU_HINT)
        return replace(self, hardware="cpu", note=note, allow_tensorflow=False)

    def use_tensorflow(self, reason: str) -> "DeviceSelection":
        """Return this selection moved to TensorFlow, with `reason` added to its note."""
        return replace(self, backend="tensorflow", note=self.note + reason, allow_tensorflow=False)


def select_devices(device: str = "auto", backend: str = "auto", hosts: HostGroup | None = None) -> DeviceSelection:
    """Resolve the `--device` and `--backend` flags for this machine and for `hosts`."""
    hosts, note = hosts or HostGroup(), ""
    for flag, value, allowed_values in (("device", device, DEVICES), ("backend", backend, BACKENDS)):
        if value not in allowed_values:
            raise UserError(f"--{flag} must be one of {', '.join(allowed_values)}, not {value!r}")
    if device in ("auto", "tpu") and system.count_tpu_chips():
        hardware = "tpu"
    elif device == "tpu":
        raise UserError("No TPU found. Choose a TPU accelerator in the notebook's settings, or use run_gpu.py")
    elif device == "gpu" or (device != "cpu" and system.has_nvidia_driver()):
        hardware = "gpu"
    else:
        hardware, note = "cpu", "" if device == "cpu" else "No GPU found. "

    is_backend_free = backend == "auto" and hosts.count == 1 and get_active_backend() is None
    if backend == "auto":
        backend = "jax" if hosts.count > 1 else get_active_backend() or get_default_backend(hardware)
    if backend == "tensorflow" and hosts.count > 1:
        raise UserError("Several hosts need --backend jax: Keras 3 cannot use MultiWorkerMirroredStrategy")
    if backend == "tensorflow" and hardware == "tpu" and not system.get_package_version("tensorflow-tpu"):
        raise UserError("This TensorFlow is not a TPU build, and those of Kaggle and Colab are not. Use --backend jax")
    if get_active_backend() not in (None, backend):
        raise UserError(
            f"This process already uses {get_active_backend()}. Restart it, or the notebook, to use {backend}"
        )
    if backend == "jax" and not find_spec("jax"):
        raise UserError(
            f"The backend jax needs JAX: pip install 'jax{ {'tpu': '[tpu]', 'gpu': '[cuda12]'}.get(hardware, '') }'"
        )
    if backend == "tensorflow" and not find_spec("tensorflow"):
        package = "'tensorflow[and-cuda]'" if hardware == "gpu" else "tensorflow-cpu"
        raise UserError(f"The backend tensorflow needs TensorFlow: pip install {package}")
    if hardware == "cpu":
        system.configure_allocator()
    allow_tensorflow = is_backend_free and (hardware, backend) == ("gpu", "jax") and bool(find_spec("tensorflow"))
    return DeviceSelection(hardware, backend, device not in ("auto", "gpu-or-cpu"), hosts, note, allow_tensorflow)


def get_active_backend() -> str | None:
    """Return the backend that tfmel's layers were imported with, which the process cannot change, or None."""
    return sys.modules["keras"].backend.backend() if "tfmel.models.kernels" in sys.modules else None


def get_default_backend(hardware: str) -> str:
    """Return the faster of the installed backends for `hardware`."""
    if hardware == "tpu":
        return "tensorflow" if system.get_package_version("tensorflow-tpu") else "jax"
    if hardware == "gpu" and any(system.get_package_version(f"jax-cuda{cuda}-plugin") for cuda in (12, 13)):
        return "jax"
    return "tensorflow" if find_spec("tensorflow") else "jax"


def load_keras(backend: str) -> Any:
    """Import Keras with `backend`. TensorFlow is imported only if it is the backend."""
    os.environ["KERAS_BACKEND"] = backend
    set_tensorflow_environment()
    if backend == "tensorflow":
        importlib.import_module("tfmel.utils.tensorflow_loader")
    if "keras" not in sys.modules:
        with pause_garbage_collector():
            importlib.import_module("keras")
    keras = sys.modules["keras"]
    if keras.backend.backend() != backend:  # importing TensorFlow imports Keras with its default backend
        keras.config.set_backend(backend)
    return sys.modules["keras"]


def count_virtual_cpus() -> int:
    """Return the number of virtual devices to split the CPU into, for testing distribution."""
    return int(os.environ.get("TFMEL_CPU_DEVICES", "1"))


def get_gpu_precision(capability: float) -> str:
    """Return the fastest training precision for a CUDA compute `capability`."""
    return "bfloat16" if capability >= 8 else "float16" if capability >= 7 else "float32"


def disable_libtpu_metadata_query() -> None:
    """Stop libtpu from querying the cloud metadata server, unless the user set TPU_SKIP_MDS_QUERY=0."""
    if os.environ.setdefault("TPU_SKIP_MDS_QUERY", "1") == "0":
        del os.environ["TPU_SKIP_MDS_QUERY"]


def create_jax_strategy(selection: DeviceSelection) -> DeviceStrategy:
    """Import JAX and open the devices of `selection`."""
    disable_libtpu_metadata_query()
    set_tensorflow_environment()
    with nullcontext() if "jax" in sys.modules else pause_garbage_collector():
        jax = import_optional("jax", "The backend jax")
    if selection.hardware != "gpu":
        jax.config.update("jax_platforms", "tpu,cpu" if selection.hardware == "tpu" else "cpu")
    if count_virtual_cpus() not in (1, jax.config.jax_num_cpu_devices):
        jax.config.update("jax_num_cpu_devices", count_virtual_cpus())
    selection.hosts.join(jax)
    try:
        devices = jax.devices(selection.hardware)
    except RuntimeError as error:
        if selection.allow_tensorflow:
            return create_tensorflow_strategy(selection.use_tensorflow("JAX cannot open the GPU. "))
        if selection.hardware == "gpu":
            return create_jax_strategy(selection.fall_back_to_cpu())
        if selection.hardware == "cpu":
            raise
        raise UserError(
            f"JAX cannot open the TPU ({str(error).splitlines()[0]}). One process owns a TPU, so restart a notebook "
            "that has used it; otherwise pip install 'jax[tpu]'"
        ) from error

    # TensorFlow would reserve the GPUs' memory as soon as it ran an op, even one of tf.data.
    if (tf := sys.modules.get("tensorflow")) and not try_hide_gpus(tf) and selection.hardware == "gpu":
        if not selection.allow_tensorflow:
            raise UserError(GPUS_IN_USE_MESSAGE)
        return create_tensorflow_strategy(selection.use_tensorflow("TensorFlow has already opened the GPUs. "))
    tensorflow_import_hooks[:] = [try_hide_gpus]
    configure_jax_cache(jax, selection.hardware)
    load_keras("jax")
    distribution = "DataParallel" if len(devices) > 1 else "none"
    if selection.hardware == "gpu":
        precision = get_gpu_precision(float(getattr(devices[0], "compute_capability", 0)))
    else:
        precision = "bfloat16" if selection.hardware == "tpu" else "float32"
    return DeviceStrategy(
        selection.hardware, "jax", len(devices), precision, distribution, None, selection.hosts, selection.note
    )


def try_hide_gpus(tf: Any) -> bool:
    """Hide the GPUs from TensorFlow. Return False if it has already opened them."""
    try:
        with suppress_native_stderr():
            tf.config.set_visible_devices([], "GPU")
    except RuntimeError:
        return False
    return True


def create_tensorflow_strategy(selection: DeviceSelection) -> DeviceStrategy:
    """Import TensorFlow and open the devices of `selection`."""
    if selection.hardware == "tpu":
        disable_libtpu_metadata_query()
        libtpu = import_optional("libtpu", "TPUStrategy")
        os.environ.setdefault("PJRT_DEVICE", "TPU")
        os.environ.setdefault("NEXT_PLUGGABLE_DEVICE_USE_C_API", "true")
        os.environ.setdefault("TF_PLUGGABLE_DEVICE_LIBRARY_PATH", libtpu.get_library_path())
    configure_tensorflow_cache(selection.hardware)
    tensorflow_import_hooks.clear()
    load_keras("tensorflow")
    from tfmel.utils.tensorflow_loader import tf

    with suppress_native_stderr():
        gpus = tf.config.list_physical_devices("GPU")
        if selection.hardware == "gpu" and not gpus:
            selection = selection.fall_back_to_cpu()
        elif selection.hardware == "gpu" and not tf.config.get_visible_devices("GPU"):
            selection = selection.fall_back_to_cpu("The GPUs are hidden from TensorFlow until this process restarts. ")
        if selection.hardware == "cpu":
            if not try_hide_gpus(tf):
                raise UserError(GPUS_IN_USE_MESSAGE)
            if count_virtual_cpus() == 1:
                with suppress(RuntimeError):  # too late in a process that has already run TensorFlow
                    # Each op uses every core. A second one fills the gaps between them, and a third gains nothing.
                    tf.config.threading.set_inter_op_parallelism_threads(min(2, count_cores()))
            if count_virtual_cpus() > 1:
                logical_devices = [tf.config.LogicalDeviceConfiguration()] * count_virtual_cpus()
                tf.config.set_logical_device_configuration(tf.config.list_physical_devices("CPU")[0], logical_devices)
        if selection.hardware == "tpu":
            tf_strategy, precision = create_tpu_strategy(tf), "bfloat16"
        else:
            devices = tf.config.list_logical_devices(selection.hardware.upper())
            tf_strategy = get_mirrored_strategy(tuple(device.name for device in devices)) if len(devices) > 1 else None
            details = tf.config.experimental.get_device_details(gpus[0]) if selection.hardware == "gpu" else {}
            precision = get_gpu_precision(details.get("compute_capability", (0, 0))[0])
    replicas, name = (
        (tf_strategy.num_replicas_in_sync, type(tf_strategy).__name__.removesuffix("V2"))
        if tf_strategy
        else (1, "none")
    )
    return DeviceStrategy(selection.hardware, "tensorflow", replicas, precision, name, tf_strategy, note=selection.note)


@cache
def get_mirrored_strategy(device_names: tuple[str, ...]) -> Any:
    """Return the process's one `MirroredStrategy` for `device_names`.

    A second instance would reuse the first one's collective keys, and abort on gradients of another shape.
    """
    from tfmel.utils.tensorflow_loader import tf

    return tf.distribute.MirroredStrategy(list(device_names))


def create_tpu_strategy(tf: Any) -> Any:
    """Return a `TPUStrategy` for the local TPU."""
    # With any name but "local", or with none, the resolver queries the metadata server.
    resolver = tf.distribute.cluster_resolver.TPUClusterResolver(tpu="local")
    try:
        tf.tpu.experimental.initialize_tpu_system(resolver)
        return tf.distribute.TPUStrategy(resolver)
    except (tf.errors.OpError, RuntimeError) as error:
        raise UserError(f"TensorFlow cannot open the TPU ({str(error).splitlines()[0]}). Use --backend jax") from error
