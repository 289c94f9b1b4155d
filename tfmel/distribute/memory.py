"""Out-of-memory errors, and the search for a batch size that fits."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tfmel.distribute.devices import DeviceStrategy
from tfmel.utils.errors import InfeasibleConfigError
from tfmel.utils.system import get_memory_bytes

# `auto` starts from the published batch on each device. A larger one would need other learning rates.
MAX_AUTO_BATCH_PER_DEVICE = 32
# A training step keeps at least each convolution's output and its activation, in float32.
CPU_BYTES_PER_ACTIVATION = 8


class OutOfMemoryError(InfeasibleConfigError):
    """The batch does not fit in device or host memory."""


@contextmanager
def handle_memory_errors(batch_size: int, size: int, is_resident: bool = False) -> Iterator[None]:
    """Convert either backend's out-of-memory error to one that names `batch_size` and `size`."""
    try:
        yield
    except Exception as error:
        # By name and text, since each backend has its own class and only one of them need be installed.
        error_text = f"{type(error).__name__} {error}"
        if not any(marker in error_text for marker in ("MemoryError", "ResourceExhausted", "RESOURCE_EXHAUSTED")):
            raise
        raise OutOfMemoryError(
            f"Out of memory with batch_size={batch_size} at size={size}. Lower one of them, take a smaller model, "
            "or use --set batch_size=auto"
            + (". With --set resident=false the images take no device memory" if is_resident else "")
        ) from error


def check_host_memory(strategy: DeviceStrategy, activation_count: int, max_fraction: float = 1) -> None:
    """On a CPU the system kills a process that takes too much, with no error to catch, so estimate first.

    `activation_count` is that of a whole batch, and `max_fraction` the part of the memory that it may take.
    """
    required_bytes = activation_count // strategy.hosts.count * CPU_BYTES_PER_ACTIVATION
    if strategy.hardware == "cpu" and required_bytes > max_fraction * get_memory_bytes():
        raise MemoryError


def find_batch_size(
    strategy: DeviceStrategy, size: int, activation_count: int, run_step: Callable[[int], object]
) -> int:
    """Halve the batch size until `run_step` succeeds with it. `activation_count` is that of one example."""
    batch_size = MAX_AUTO_BATCH_PER_DEVICE * strategy.replicas
    while True:
        try:
            with handle_memory_errors(batch_size, size):
                check_host_memory(strategy, batch_size * activation_count, max_fraction=0.5)
                if strategy.hardware != "cpu":
                    run_step(batch_size)
            return batch_size
        except OutOfMemoryError:
            if batch_size <= max(2, strategy.replicas):
                raise
            batch_size //= 2
