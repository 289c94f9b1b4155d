"""Graceful shutdown at a time limit, on SIGINT or on SIGTERM."""

import re
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

from tfmel.utils.errors import UserError


class StopRequested(Exception):
    """Training stopped on request, after saving a checkpoint."""


def parse_duration(duration: str | float) -> float:
    """Return the seconds in `duration`, which is a number of seconds or a string such as `8h30m`."""
    if not isinstance(duration, str):
        return float(duration)
    match = re.fullmatch("".join(rf"(?:(\d+(?:\.\d+)?){unit})?" for unit in "hms"), duration.replace(" ", "").lower())
    if not match or not any(match.groups()):
        raise UserError(f"Cannot read the time limit {duration!r}. Give it with units, such as 8h30m, 45m or 90s")
    return sum(float(number or 0) * seconds for number, seconds in zip(match.groups(), (3600, 60, 1), strict=True))


def compute_remaining_seconds(time_limit: str | float | None, start_time: float) -> float | None:
    """Return what is left of a `time_limit` that began at `start_time`, a value of `time.monotonic()`."""
    return None if time_limit is None else max(0.0, parse_duration(time_limit) - (time.monotonic() - start_time))


class StopController:
    """Tracks whether training must stop. `time_limit` counts from construction, and None means no limit."""

    def __init__(self, time_limit: str | float | None = None) -> None:
        self.signal: signal.Signals | None = None
        self.deadline = float("inf")
        self.extra_condition: Callable[[], bool] | None = None  # such as the pruning of a trial
        if time_limit is not None:
            seconds = parse_duration(time_limit)
            # The margin covers the current step, the last checkpoint and the exit.
            self.deadline = time.monotonic() + seconds - min(300, max(4, 0.03 * seconds))

    def is_stop_requested(self) -> bool:
        """Return whether a signal arrived, the deadline passed or `extra_condition` is true."""
        return (
            self.signal is not None
            or self.get_remaining_seconds() <= 0
            or (self.extra_condition is not None and self.extra_condition())
        )

    def get_remaining_seconds(self) -> float:
        """Return the seconds until the deadline."""
        return self.deadline - time.monotonic()

    def describe_stop(self) -> str:
        """Return a message with the cause of the stop."""
        cause = "for the time limit" if self.get_remaining_seconds() <= 0 else "with another host"
        cause = f"on {self.signal.name}" if self.signal else cause
        return f"Stopped {cause}, with all work saved. Run the same command again to resume"

    def reraise_signal(self) -> None:
        """Exit as the deferred signal would have, if there was one. Call this after saving."""
        if self.signal == signal.SIGINT:
            raise KeyboardInterrupt
        if self.signal:
            raise SystemExit(128 + self.signal)

    @contextmanager
    def handle_signals(self) -> Iterator[None]:
        """Defer the first SIGINT or SIGTERM to the end of the step. A second one goes to the previous handler."""
        if threading.current_thread() is not threading.main_thread():
            yield
            return

        def record_signal(number: int, _: FrameType | None) -> None:
            self.signal = signal.Signals(number)
            signal.signal(number, previous_handlers[self.signal])

        previous_handlers = {
            number: signal.getsignal(number) or signal.SIG_DFL for number in (signal.SIGINT, signal.SIGTERM)
        }
        for number in previous_handlers:
            signal.signal(number, record_signal)
        try:
            yield
        finally:
            for number, handler in previous_handlers.items():
                signal.signal(number, handler)
