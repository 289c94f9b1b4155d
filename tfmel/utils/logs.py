"""The logger of all of tfmel's messages.

It prints to standard output. `logging.getLogger("tfmel").setLevel("WARNING")` silences progress, and a handler added
to it captures the messages.
"""

import logging
import sys
from typing import Any


class StdoutHandler(logging.StreamHandler):
    """Writes to the current `sys.stdout`, which notebooks and `redirect_stdout` replace."""

    @property
    def stream(self) -> Any:
        return sys.stdout

    @stream.setter
    def stream(self, _: Any) -> None:
        pass


logger = logging.getLogger("tfmel")
logger.addHandler(StdoutHandler())
logger.propagate = False  # absl and Colab configure the root logger, which would print each message again
if logger.level == logging.NOTSET:
    logger.setLevel(logging.INFO)
