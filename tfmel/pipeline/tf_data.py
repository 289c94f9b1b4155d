"""The tf.data pipeline. It reads each image from its shard by offset, so it holds no data set in memory."""

from collections.abc import Callable
from functools import cache, cached_property, partial
from typing import Any

import numpy as np

from tfmel.augmentation.array_ops import Array, get_array_ops
from tfmel.augmentation.policies import AugmentationPolicy, blend_images
from tfmel.pipeline.input_pipeline import InputPipeline
from tfmel.pipeline.plans import AUGMENT_PREFIX, BatchPlan
from tfmel.pipeline.transforms import Batch, apply_mixup, augment_images
from tfmel.records.framing import FRAME_HEADER_SIZE, ensure_framed
from tfmel.records.locations import ImageLocations
from tfmel.utils.system import count_cores
from tfmel.utils.tensorflow_loader import tf

Dataset = Any
PREFETCH_BATCHES = 4
xp = get_array_ops("tensorflow")
# The mapped functions are plain graph code, and AutoGraph would only add to the start-up time.
graph_code = tf.autograph.experimental.do_not_convert
compile_with_xla = partial(tf.function, jit_compile=True, autograph=False)
compiled_blend = compile_with_xla(lambda first, second, share: blend_images(xp, first, second, share))
compiled_mixup = compile_with_xla(lambda batch: apply_mixup(xp, batch))


class TfDataPipeline(InputPipeline):
    """With `defer_augmentation`, training batches keep their augmentation columns for the train step to apply."""

    description = "Images are streamed by tf.data"

    def __init__(self, images: ImageLocations, size: int, defer_augmentation: bool = False) -> None:
        super().__init__(images, size)
        self.defer_augmentation = defer_augmentation

    def build_batches(self, plan: BatchPlan) -> Dataset:
        """Return a dataset of (inputs, targets) for a training plan, and of (inputs,) for a scoring plan."""
        columns = dict(plan.columns)
        rows, is_training = columns.pop("rows"), "targets" in columns
        augments = not (self.defer_augmentation and is_training)
        if "smote_rows" in columns:
            columns["smote_span"] = self.spans[columns.pop("smote_rows")]

        def build_example(pixels: Array, example: Batch) -> Batch:
            if "smote_span" in example:
                pixels = self.blend_neighbour(pixels, example.pop("smote_span"), example.pop("smote_shares"))
            names = [name for name in example if augments and name.startswith((AUGMENT_PREFIX, "views"))]
            if names:
                pixels = compile_augmentation(plan.policy)(pixels, {name: example.pop(name) for name in names})
            return example | {"pixels": pixels}

        def finish_batch(batch: Batch) -> tuple[Any, ...]:
            if augments and "mixup_partners" in batch:
                batch = compiled_mixup(batch)
            return (batch, batch.pop("targets")) if is_training else (batch,)

        examples = tf.data.Dataset.zip(self.decode_rows(rows), tf.data.Dataset.from_tensor_slices(columns))
        examples = examples.map(graph_code(build_example), count_cores(), deterministic=True)
        batches = examples.batch(plan.batch_size, drop_remainder=True).map(graph_code(finish_batch))
        return disable_autotune(batches.prefetch(PREFETCH_BATCHES))

    def decode_rows(self, rows: np.ndarray) -> Dataset:
        """Return a dataset of the images. Consecutive repeats, such as test-time views, are decoded once."""
        starts = np.flatnonzero(np.diff(rows, prepend=-1))
        runs = tf.data.Dataset.from_tensor_slices((self.spans[rows[starts]], np.diff(starts, append=len(rows))))
        decoded = runs.map(
            graph_code(lambda span, count: (self.load_image(span), count)), count_cores(), deterministic=True
        )
        return decoded.flat_map(graph_code(lambda image, count: tf.data.Dataset.from_tensors(image).repeat(count)))

    def blend_neighbour(self, image: Array, span: Array, share: Array) -> Array:
        return tf.cond(
            share > 0, lambda: compiled_blend(image[None], self.load_image(span)[None], share[None])[0], lambda: image
        )

    @cached_property
    def framed_images(self) -> ImageLocations:
        return ensure_framed(self.images)

    @cached_property
    def spans(self) -> np.ndarray:
        """For each image: its file's index, its record's offset, its offset within that record, and its length."""
        images = self.framed_images
        return np.stack(
            [images.file, images.record, images.offset - images.record - FRAME_HEADER_SIZE, images.length], 1
        )

    def read_span(self, span: Array) -> Array:
        """Return the encoded image at one row of `spans`."""
        file_index, record_offset, start, length = tf.unstack(span)
        path = tf.gather([str(path) for path in self.framed_images.paths], file_index)
        # This op seeks. FixedLengthRecordDataset reads all the bytes that it skips, which takes 60 ms in a large shard.
        variant = tf.raw_ops.TFRecordDatasetV2(
            filenames=path, compression_type="", buffer_size=0, byte_offsets=record_offset
        )
        records = tf.data.experimental.from_variant(variant, tf.TensorSpec([], tf.string))
        return tf.strings.substr(records.take(1).get_single_element(), start, length)

    def load_image(self, span: Array) -> Array:
        """Decode an image, and resize its centre square if its side is not `size`."""
        image, size = tf.io.decode_jpeg(self.read_span(span), channels=3, dct_method="INTEGER_ACCURATE"), self.size
        height, width = tf.shape(image)[0], tf.shape(image)[1]

        def resize_image() -> Array:
            side = tf.minimum(height, width)
            square = tf.slice(image, ((height - side) // 2, (width - side) // 2, 0), (side, side, 3))
            return tf.cast(tf.image.resize(square, (size, size), antialias=True) + 0.5, tf.uint8)

        has_size = tf.equal(height, size) & tf.equal(width, size)
        return tf.ensure_shape(tf.cond(has_size, lambda: image, resize_image), (size, size, 3))


@cache
def compile_augmentation(policy: AugmentationPolicy) -> Callable[[Array, Batch], Array]:
    """Compile `policy` for one image. A batch of 1 runs only the sampled ops, which is what a CPU needs."""

    def augment_image(pixels: Array, parameters: Batch) -> Array:
        batch = {name: values[None] for name, values in (parameters | {"pixels": pixels}).items()}
        return augment_images(xp, policy, batch)["pixels"][0]

    return compile_with_xla(augment_image)


def disable_autotune(dataset: Dataset) -> Dataset:
    """Give `dataset` a fixed thread pool instead of tf.data's autotuner."""
    options = tf.data.Options()
    # The autotuner sleeps for doubling intervals, and an epoch cannot end until it wakes: 50 s of work takes 82 s.
    options.autotune.enabled = False
    options.threading.private_threadpool_size = count_cores()  # the shared pool has at most two threads on a CPU
    return dataset.with_options(options)
