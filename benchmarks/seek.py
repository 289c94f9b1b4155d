"""seek.py: milliseconds to read an image at each end of a 200 MB shard. The two should be similar."""

import tempfile
import time
from pathlib import Path

import common  # noqa: F401 - makes the clone importable
import numpy as np

from tfmel.pipeline.tf_data import TfDataPipeline
from tfmel.records.locations import UNFRAMED, ImageLocations
from tfmel.utils.tensorflow_loader import tf

COUNT, LENGTH = 5000, 40_000
with tempfile.TemporaryDirectory() as work_directory:
    (path := Path(work_directory, "shard")).write_bytes(np.random.default_rng(0).bytes(COUNT * LENGTH))
    images = ImageLocations.from_spans([path], [(0, row * LENGTH, LENGTH, UNFRAMED) for row in range(COUNT)])
    pipeline = TfDataPipeline(images, 384)
    for end, first in (("start", 0), ("end", COUNT - 200)):
        reads = (
            tf.data.Dataset.from_tensor_slices(pipeline.spans[first : first + 200]).map(pipeline.read_span).batch(200)
        )
        assert next(iter(reads))[7].numpy() == images.read(first + 7)
        start_time = time.perf_counter()
        next(iter(reads))
        print(f"{end}: {5 * (time.perf_counter() - start_time):.2f} ms")
