"""The one-dimensional device mesh of data-parallel JAX programs."""

from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

BATCH_AXIS = "batch"


class DeviceMesh:
    """All devices of all hosts, ordered by host so that each host owns a contiguous part of a batch."""

    def __init__(self, hardware: str) -> None:
        devices = sorted(jax.devices(hardware), key=lambda device: (device.process_index, device.id))
        self.mesh = Mesh(np.array(devices), (BATCH_AXIS,), axis_types=(AxisType.Auto,))
        self.device_count = len(devices)
        self.replicated = NamedSharding(self.mesh, PartitionSpec())
        self.by_row = NamedSharding(self.mesh, PartitionSpec(BATCH_AXIS))
        self.by_example = NamedSharding(self.mesh, PartitionSpec(None, BATCH_AXIS))  # of (steps, batch, ...)

    def replicate(self, arrays: Any) -> Any:
        """Copy a tree of NumPy arrays, which must be equal on all hosts, to every device."""
        # Unlike `device_put`, this does not compare the hosts' values, which would synchronise them.
        return jax.tree.map(lambda array: jax.make_array_from_process_local_data(self.replicated, array), arrays)

    def describe_replicated(self, arrays: Any) -> Any:
        """Return the shapes that `replicate` would give, for compiling before the data exists."""
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=self.replicated), arrays)

    def get_memory_limit(self) -> int | None:
        """Return the bytes that JAX may allocate on each device, or None for a CPU."""
        return (self.mesh.local_devices[0].memory_stats() or {}).get("bytes_limit")
