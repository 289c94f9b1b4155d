"""TensorFlow, imported with oneDNN on and its start-up noise hidden. Use `from ... import tf`."""

import importlib
from typing import Any

from tfmel.utils.errors import UserError
from tfmel.utils.startup import (
    pause_garbage_collector,
    set_tensorflow_environment,
    suppress_native_stderr,
    tensorflow_import_hooks,
)

set_tensorflow_environment()
try:
    with suppress_native_stderr(), pause_garbage_collector():
        tf: Any = importlib.import_module("tensorflow")
except ModuleNotFoundError as error:
    raise UserError(f"This operation needs TensorFlow ({error}): pip install tensorflow-cpu") from error
tf.get_logger().setLevel("ERROR")
for hook in tensorflow_import_hooks:
    hook(tf)
