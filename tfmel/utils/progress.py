"""Progress: a bar in a terminal or notebook, plain lines in a log."""

import logging
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tqdm import tqdm

from tfmel.utils.logs import logger

LOG_INTERVAL_SECONDS = 30


def format_duration(seconds: float) -> str:
    """Format `seconds` as `1h05m`, `2m30s` or `45s`."""
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    if hours:
        return f"{hours}h{minutes:02d}m"
    return f"{minutes}m{seconds:02d}s" if minutes else f"{seconds}s"


@contextmanager
def track_progress(label: str, total: int, initial: int = 0) -> Iterator[Callable[[int], object]]:
    """Show progress from `initial` to `total` images under `label`. Yields a function that adds an image count."""
    if logger.isEnabledFor(logging.INFO) and (sys.stdout.isatty() or "ipykernel" in sys.modules):
        with tqdm(desc=label, total=total, initial=initial, unit="img", leave=False, file=sys.stdout) as bar:
            yield lambda count: bar.update(min(count, total - bar.n))
        return

    start_time = last_log_time = time.monotonic()
    new_count, lock = 0, threading.Lock()

    def advance(count: int) -> None:
        nonlocal new_count, last_log_time
        with lock:
            new_count = min(new_count + count, total - initial)
            now = time.monotonic()
            if new_count and now - last_log_time >= LOG_INTERVAL_SECONDS:
                last_log_time = now
                remaining_seconds = (total - initial - new_count) * (now - start_time) / new_count
                logger.info(
                    f"{label}: {initial + new_count:,} of {total:,} images, {format_duration(remaining_seconds)} left"
                )

    yield advance
