"""Several processes training one model: the leader does all file I/O, and broadcasts the results."""

import pickle
import signal
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from tfmel.utils.errors import UserError


@dataclass(frozen=True)
class HostGroup:
    """Process `index` of `count`, which connect through `coordinator` (HOST:PORT)."""

    coordinator: str | None = None
    count: int = 1
    index: int = 0

    def __post_init__(self) -> None:
        if not 0 <= self.index < self.count:
            raise UserError(f"--process-id must be from 0 to {self.count - 1}, one less than --num-processes")
        if (self.count > 1) != bool(self.coordinator):
            raise UserError("Several hosts need --coordinator HOST:PORT, --num-processes and --process-id, all three")

    @property
    def is_leader(self) -> bool:
        return self.index == 0

    def join(self, jax: Any) -> None:
        """Initialise JAX's distributed runtime."""
        if self.count > 1 and not jax.distributed.is_initialized():
            # Not `keras.distribution.initialize`, which leaves cluster detection on: that queries a metadata server.
            jax.distributed.initialize(self.coordinator, self.count, self.index, cluster_detection_method="deactivate")
            # JAX installs a handler that ignores SIGTERM, which JAX 0.7 cannot disable.
            with suppress(ValueError):  # raised outside the main thread
                signal.signal(signal.SIGTERM, signal.getsignal(signal.SIGTERM) or signal.SIG_DFL)

    def run_on_leader[T](self, action: Callable[[], T]) -> T:
        """Run `action` on the first host alone. Every host gets its result, or raises its `UserError`."""
        if self.count == 1:
            return action()
        from jax.experimental.multihost_utils import broadcast_one_to_all

        message = b""
        if self.is_leader:
            try:
                message = pickle.dumps(action())
            except UserError as error:
                message = pickle.dumps(error)
        # On a TPU pod libtpu assigns `jax.process_index()`, so the default source, index 0, may not be the leader.
        broadcast = partial(broadcast_one_to_all, is_source=self.is_leader)
        # Rounded up to a power of two, since each new length would compile a new program.
        length = 1 << int(broadcast(np.int32(len(message).bit_length())))
        outcome = pickle.loads(np.asarray(broadcast(np.frombuffer(message.ljust(length), "uint8")), "uint8").data)
        if isinstance(outcome, UserError):
            raise outcome
        return outcome

    def reduce_any(self, flag: bool) -> bool:
        """Return whether `flag` is true on any host."""
        if self.count == 1:
            return flag
        from jax.experimental.multihost_utils import process_allgather

        return bool(process_allgather(np.int32(flag)).any())
