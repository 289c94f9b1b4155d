"""Hardware and library information, from the kernel's files and package metadata. Makes no network request."""

import ctypes
import os
import platform
import resource
from importlib import metadata
from pathlib import Path

GOOGLE_VENDOR_ID = "0x1ae0"
# Google's network and storage adapters share the vendor, so the device must match too.
TPU_DEVICE_IDS = {"0x0027", "0x005e", "0x0062", "0x0063", "0x006f", "0x0076", "0x007c", "0x0083"}
LIBRARIES = ("tensorflow", "tensorflow-cpu", "tensorflow-tpu", "keras", "jax", "libtpu", "numpy", "pandas", "pillow")
M_TRIM_THRESHOLD, M_MMAP_MAX, M_ARENA_MAX = -1, -4, -8


def get_system_root() -> Path:
    """Return the root of `/sys` and `/dev`, which tests override with `TFMEL_SYSTEM_ROOT`."""
    return Path(os.environ.get("TFMEL_SYSTEM_ROOT", "/"))


def list_tpu_device_ids() -> list[str]:
    """Return the PCI device id of each TPU chip. A chip may have several PCI functions, so only function 0 counts."""
    devices = sorted(path.parent for path in get_system_root().glob("sys/bus/pci/devices/*.0/vendor"))
    google_devices = (device for device in devices if (device / "vendor").read_text().strip() == GOOGLE_VENDOR_ID)
    device_ids = ((device / "device").read_text().strip() for device in google_devices)
    return [device_id for device_id in device_ids if device_id in TPU_DEVICE_IDS]


def count_tpu_chips() -> int:
    """Return the number of local TPU chips."""
    return len(list_tpu_device_ids())


def has_nvidia_driver() -> bool:
    """Return whether an NVIDIA driver's device node exists."""
    return any((get_system_root() / node).exists() for node in ("dev/nvidiactl", "dev/dxg"))  # the second under WSL


def get_memory_bytes() -> int:
    """Return the physical memory, or the container's limit if that is lower."""
    physical_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    limit = get_system_root() / "sys/fs/cgroup/memory.max"
    text = limit.read_text().strip() if limit.exists() else ""
    return min(physical_bytes, int(text)) if text.isdigit() else physical_bytes


def get_peak_memory_bytes() -> int:
    """Return the peak resident set size of this process."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if platform.system() == "Darwin" else 1024)


def get_package_version(package: str) -> str | None:
    """Return the installed version of `package`, or None."""
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def get_package_versions(packages: tuple[str, ...] = LIBRARIES) -> dict[str, str]:
    """Return the versions of Python and of those `packages` that are installed."""
    versions = {package: get_package_version(package) for package in packages}
    return {"python": platform.python_version()} | {name: version for name, version in versions.items() if version}


def configure_allocator() -> None:
    """Stop glibc from returning each large tensor to the kernel, only to page it in again on the next step."""
    if platform.libc_ver()[0] == "glibc":
        for option, value in ((M_MMAP_MAX, 0), (M_TRIM_THRESHOLD, 2**31 - 1), (M_ARENA_MAX, 1)):
            ctypes.CDLL(None).mallopt(option, value)


def count_cores() -> int:
    """Return the number of CPU cores available to this process."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
