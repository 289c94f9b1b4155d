"""Preprocessing many images in parallel into one temporary file, collecting the errors."""

from collections import deque
from collections.abc import Callable, Generator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, nullcontext
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from threadpoolctl import threadpool_limits

from tfmel.imaging.perceptual_hash import FULL_HASH_LENGTH
from tfmel.imaging.preprocessing import PreprocessedImage
from tfmel.records.framing import WRITE_BUFFER_SIZE
from tfmel.records.locations import UNFRAMED, ImageLocations
from tfmel.records.workers import preprocess_chunk, start_workers
from tfmel.utils.files import handle_write_errors
from tfmel.utils.progress import track_progress
from tfmel.utils.system import count_cores

# Below this count, starting the processes takes longer than threads wait for the GIL.
MIN_COUNT_FOR_PROCESSES = 1000
THREAD_CHUNK_SIZE, PROCESS_CHUNK_SIZE = 4, 16


@dataclass(frozen=True)
class StagedImages:
    """Preprocessed images. `errors` maps the index of each unusable image to the reason."""

    locations: ImageLocations
    perceptual_hashes: np.ndarray
    originals: np.ndarray  # width, height and file size
    errors: dict[int, str]


def preprocess_images(
    get_source: Callable[[int], Path | bytes], count: int, size: int, remove_hair: str | None
) -> Generator[PreprocessedImage | str, None, None]:
    """Yield each preprocessed image in order, or its error message. The arguments are those of `stage_images`."""
    worker_count = count_cores()
    use_processes = worker_count > 1 and count >= MIN_COUNT_FOR_PROCESSES
    chunk_size = PROCESS_CHUNK_SIZE if use_processes else THREAD_CHUNK_SIZE
    pending: deque[Future[list[PreprocessedImage | str]]] = deque()
    with (
        start_workers(worker_count) if use_processes else nullcontext(preprocess_chunk) as preprocess,
        ThreadPoolExecutor(worker_count) as pool,
    ):

        def preprocess_range(start: int) -> list[PreprocessedImage | str]:
            return preprocess(list(map(get_source, range(start, min(start + chunk_size, count)))), size, remove_hair)

        for start in range(0, count, chunk_size):
            pending.append(pool.submit(preprocess_range, start))
            if len(pending) > 4 * worker_count:  # bounds the memory
                yield from pending.popleft().result()
        for chunk in pending:
            yield from chunk.result()


def stage_images(
    get_source: Callable[[int], Path | bytes], count: int, size: int, path: Path | None, remove_hair: str | None = None
) -> StagedImages:
    """Preprocess images on all cores.

    Args:
        get_source: Returns the path or encoded bytes of the image at an index.
        count: The number of images.
        size: The output side in pixels.
        path: The file that receives the JPEGs. With None, only hashes, sizes and errors are kept.
        remove_hair: A key of `HAIR_REMOVAL_METHODS`, or None.
    """
    spans, originals = np.tile([0, 0, 0, UNFRAMED], (count, 1)), np.zeros((count, 3), "int64")
    perceptual_hashes, errors = np.zeros((count, FULL_HASH_LENGTH), "int8"), {}
    with (
        handle_write_errors(path) if path else nullcontext(),
        path.open("wb", WRITE_BUFFER_SIZE) if path else nullcontext() as file,
        track_progress("Reading images", count) as advance,
        threadpool_limits(1) if remove_hair else nullcontext(),  # the workers already use every core
        closing(preprocess_images(get_source, count, size, remove_hair)) as images,
    ):
        for index, image in enumerate(images):
            if isinstance(image, str):
                errors[index] = image
            else:
                perceptual_hashes[index] = image.perceptual_hash
                originals[index] = image.width, image.height, image.file_size
                if file:
                    spans[index, 1:3] = file.tell(), file.write(image.jpeg)
            advance(1)
    return StagedImages(ImageLocations.from_spans([path] if path else [], spans), perceptual_hashes, originals, errors)
