"""Preprocessing images in worker processes, since Pillow holds the GIL while it parses headers and encodes to memory.

`multiprocessing` does not fit: forking is unsafe once JAX has started threads, and spawning runs the caller's script
again. A worker is this module run as a program. It exits at the end of its standard input, so it cannot outlive its
parent.
"""

import os
import pickle
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from queue import SimpleQueue

from tfmel.imaging.decoding import InvalidImageError
from tfmel.imaging.preprocessing import PreprocessedImage, preprocess_image
from tfmel.utils.errors import UserError

Sources = Sequence[Path | bytes]
PreprocessChunk = Callable[[Sources, int, str | None], list[PreprocessedImage | str]]
WORKER_ENVIRONMENT = {
    **dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1"),
    # Otherwise glibc returns each image's buffers to the kernel, and page-faults on them again for the next.
    **dict.fromkeys(("MALLOC_MMAP_THRESHOLD_", "MALLOC_TRIM_THRESHOLD_"), str(2**25)),
}


def preprocess_chunk(sources: Sources, size: int, remove_hair: str | None) -> list[PreprocessedImage | str]:
    """Return each source's image, preprocessed with `size` and `remove_hair`, or its error message."""
    results: list[PreprocessedImage | str] = []
    for source in sources:
        try:
            results.append(preprocess_image(source, size, remove_hair))
        except InvalidImageError as error:
            results.append(str(error))
    return results


@contextmanager
def _start_worker() -> Iterator[PreprocessChunk]:
    environment = os.environ | WORKER_ENVIRONMENT | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))}
    command = [sys.executable, "-P", "-m", __name__]
    # In its own session the worker does not receive Ctrl-C, which the parent handles.
    process = subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment, start_new_session=True
    )
    requests, responses = process.stdin, process.stdout
    assert requests and responses

    def call_worker(sources: Sources, size: int, remove_hair: str | None) -> list[PreprocessedImage | str]:
        try:
            pickle.dump((sources, size, remove_hair), requests)
            requests.flush()
            response = pickle.load(responses)
        except (BrokenPipeError, EOFError, pickle.UnpicklingError) as error:
            raise UserError(
                f"An image worker process exited with status {process.wait()}. If memory ran out, use fewer cores"
            ) from error
        if isinstance(response, Exception):
            raise response
        return response

    try:
        yield call_worker
    finally:
        process.kill()
        process.wait()
        responses.close()
        with suppress(BrokenPipeError):
            requests.close()


@contextmanager
def start_workers(count: int) -> Iterator[PreprocessChunk]:
    """Yield a `preprocess_chunk` that runs in one of `count` processes. Up to `count` threads may call it at once."""
    idle_workers: SimpleQueue[PreprocessChunk] = SimpleQueue()

    def call_idle_worker(sources: Sources, size: int, remove_hair: str | None) -> list[PreprocessedImage | str]:
        worker = idle_workers.get()
        try:
            return worker(sources, size, remove_hair)
        finally:
            idle_workers.put(worker)

    with ExitStack() as stack:
        for _ in range(count):
            idle_workers.put(stack.enter_context(_start_worker()))
        yield call_idle_worker


def _serve_requests() -> None:
    # Standard output becomes standard error, so that a library's message cannot corrupt a response.
    responses = os.fdopen(os.dup(1), "wb", buffering=2**20)
    os.dup2(2, 1)
    with suppress(EOFError, BrokenPipeError, pickle.UnpicklingError), responses:
        while True:
            arguments = pickle.load(sys.stdin.buffer)
            try:
                response: object = preprocess_chunk(*arguments)
            except Exception as error:  # raised again in the parent
                response = error
            pickle.dump(response, responses)
            responses.flush()


if __name__ == "__main__":
    _serve_requests()
