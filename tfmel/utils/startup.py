"""Reducing the import time and log output of the frameworks. This module imports none of them."""

import gc
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

# Called with the TensorFlow module when `tfmel.utils.tensorflow_loader` is first imported.
tensorflow_import_hooks: list[Callable[[Any], object]] = []


def set_tensorflow_environment() -> None:
    """Set the variables that TensorFlow reads at import, whichever library imports it. XLA shares the log level."""
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")


@contextmanager
def suppress_native_stderr() -> Iterator[None]:
    """Discard file descriptor 2, to which TensorFlow's C++ start-up writes before it reads its log level."""
    sys.stderr.flush()
    saved_stderr_fd = os.dup(2)
    with tempfile.TemporaryFile() as sink:
        os.dup2(sink.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(saved_stderr_fd, 2)
            os.close(saved_stderr_fd)


@contextmanager
def pause_garbage_collector() -> Iterator[None]:
    """Disable garbage collection during an import, then freeze the new objects, which take seconds to traverse."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        if was_enabled:
            gc.enable()
