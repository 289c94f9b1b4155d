"""Calling a function in a new interpreter, so that its backend and devices do not bind this process."""

import json
import os
import pkgutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from tfmel.utils.errors import UserError
from tfmel.utils.logs import logger

STDERR_LINE_LIMIT = 30


class SubprocessCrashError(RuntimeError):
    """The subprocess raised something other than `UserError`, or was killed. The message ends with its stderr."""


def call_in_subprocess(
    function: Callable[..., Any], *arguments: Any, environment: Mapping[str, str] | None = None
) -> Any:
    """Return `function(*arguments)` from a new interpreter, forwarding its stdout and re-raising its `UserError`.

    `function` must be importable, and `arguments` and the result must be JSON-serializable. `environment` is added
    to `os.environ`. Unlike `multiprocessing`, this does not import the caller's `__main__` again.
    """
    # A notebook puts its clone on sys.path, which a subprocess does not inherit.
    variables = {**os.environ, **(environment or {}), "PYTHONPATH": os.pathsep.join(map(str, sys.path))}
    with tempfile.TemporaryDirectory() as directory, tempfile.TemporaryFile("w+", errors="replace") as stderr:
        result_path, name = Path(directory, "result.json"), f"{function.__module__}:{function.__name__}"
        command = [sys.executable, "-P", "-m", __name__, name, json.dumps(arguments), str(result_path)]
        with subprocess.Popen(command, env=variables, stdout=subprocess.PIPE, stderr=stderr, text=True) as process:
            try:
                for line in process.stdout or ():
                    logger.info(line.rstrip("\n"))  # a notebook shows sys.stdout, not the file descriptor
            except KeyboardInterrupt:
                process.send_signal(signal.SIGINT)
                process.wait()
                raise
        if not result_path.exists():
            stderr.seek(0)
            stderr_tail = "".join(stderr.readlines()[-STDERR_LINE_LIMIT:])
            raise SubprocessCrashError(f"{name} exited with status {process.returncode}\n{stderr_tail}".strip())
        outcome = json.loads(result_path.read_text())
    if "error" in outcome:
        raise UserError(outcome["error"])
    return outcome["result"]


def run_request(name: str, arguments_json: str, result_path: str) -> None:
    """Call the function `name` (`module:function`), and write its result or `UserError` to `result_path`."""
    try:
        outcome = {"result": pkgutil.resolve_name(name)(*json.loads(arguments_json))}
    except UserError as error:
        outcome = {"error": str(error)}
    Path(result_path).write_text(json.dumps(outcome))


if __name__ == "__main__":
    run_request(*sys.argv[1:])
