"""Writing files while the accelerator runs the next steps."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor


class BackgroundWriter:
    """Runs tasks in order in one thread, or at once in the caller's if not `enabled`.

    After a task fails, the later ones are skipped and the next call raises its error. Leaving the context waits for
    all tasks.
    """

    def __init__(self, enabled: bool) -> None:
        self.executor = ThreadPoolExecutor(1, "tfmel-writer") if enabled else None
        self.last_task: Future[object] | None = None
        self.last_checkpoint: Future[object] | None = None

    def submit(self, task: Callable[[], object]) -> None:
        """Run `task` after all earlier tasks. It must not read anything that the caller modifies later."""
        if self.executor is None:
            task()
            return
        if (previous := self.last_task) is not None and previous.done():
            previous.result()
        self.last_task = self.executor.submit(lambda: (previous and previous.result(), task())[1])

    def submit_checkpoint(self, task: Callable[[], object]) -> None:
        """Like `submit`, but first wait for the previous checkpoint, which bounds the work that a kill can lose."""
        if self.last_checkpoint is not None:
            self.last_checkpoint.result()
        self.submit(task)
        self.last_checkpoint = self.last_task

    def __enter__(self) -> "BackgroundWriter":
        return self

    def __exit__(self, *_: object) -> None:
        if self.executor is not None:
            self.executor.shutdown()
        if self.last_task is not None:
            self.last_task.result()
