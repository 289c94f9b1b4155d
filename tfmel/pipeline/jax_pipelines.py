"""The pipelines of the JAX backend. Each yields chunks of several batches, so that one dispatch runs many steps."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property, partial
from itertools import batched
from typing import NamedTuple

import jax
import numpy as np

from tfmel.augmentation.array_ops import Array, get_array_ops
from tfmel.augmentation.policies import AugmentationPolicy, blend_images
from tfmel.pipeline.device_mesh import DeviceMesh
from tfmel.pipeline.image_store import describe_store, gather_images, load_store, load_window
from tfmel.pipeline.input_pipeline import InputPipeline
from tfmel.pipeline.plans import STEP_COLUMNS, BatchPlan, Columns
from tfmel.pipeline.transforms import Batch, transform_batch
from tfmel.records.locations import ImageLocations
from tfmel.utils.jax_program import Program

ROW_COLUMNS = ("rows", "smote_rows")
PREFETCH_CHUNKS = 2


class Chunk(NamedTuple):
    """Step inputs of shape (steps, batch, ...) on the devices. Batches from `step_count` on are padding."""

    inputs: Batch
    step_count: int


class JaxPipeline(InputPipeline):
    """Decodes the images of each chunk on the host, then gathers and augments them on the devices.

    Args:
        images: The encoded images that plans refer to.
        size: The side of the decoded images.
        mesh: The devices.
        get_chunk_steps: Maps a batch size to the number of batches in a chunk.
    """

    description = "Images are streamed to the devices and augmented there"

    def __init__(
        self, images: ImageLocations, size: int, mesh: DeviceMesh, get_chunk_steps: Callable[[int], int]
    ) -> None:
        super().__init__(images, size)
        self.mesh, self.get_chunk_steps = mesh, get_chunk_steps
        self.programs: dict[AugmentationPolicy, Program] = {}

    def build_batches(self, plan: BatchPlan) -> Iterator[Chunk]:
        program = self.get_program(plan.policy)
        for store, columns, step_count in self.load_chunks(plan):
            yield Chunk(program(store, self.mesh.replicate(columns)), step_count)

    def precompile(self, plan: BatchPlan) -> Batch:
        columns = self.mesh.describe_replicated(next(self.split_plan(plan))[0])
        self.get_program(plan.policy).precompile(self.describe_store(plan), columns)
        return self.describe_inputs(plan)

    def describe_inputs(self, plan: BatchPlan) -> Batch:
        """Return the shapes of a chunk's inputs."""
        examples = {name: values for name, values in plan.columns.items() if name in STEP_COLUMNS}
        examples["pixels"] = np.empty((0, self.size, self.size, 3), "uint8")
        leading_shape = self.get_chunk_steps(plan.batch_size), plan.batch_size
        return {
            name: jax.ShapeDtypeStruct((*leading_shape, *values.shape[1:]), values.dtype, sharding=self.mesh.by_example)
            for name, values in examples.items()
        }

    def describe_store(self, plan: BatchPlan) -> jax.ShapeDtypeStruct:
        images_per_example = sum(name in plan.columns for name in ROW_COLUMNS)
        image_count = self.get_chunk_steps(plan.batch_size) * plan.batch_size * images_per_example
        return describe_store(self.mesh, image_count, self.size)

    def load_chunks(self, plan: BatchPlan) -> Iterator[tuple[Array, Columns, int]]:
        """Yield each chunk's store, its columns with rows that index that store, and its step count."""

        def load_chunk(columns: Columns, step_count: int) -> tuple[Array, Columns, int]:
            names = [name for name in ROW_COLUMNS if name in columns]
            rows = np.unique([columns[name] for name in names])
            window_rows = {name: np.searchsorted(rows, columns[name]).astype("int32") for name in names}
            return (
                load_window(self.describe_store(plan), self.images, rows, self.size),
                columns | window_rows,
                step_count,
            )

        return prefetch_results(partial(load_chunk, *chunk) for chunk in self.split_plan(plan))

    def split_plan(self, plan: BatchPlan) -> Iterator[tuple[Columns, int]]:
        """Yield columns of shape (steps, batch, ...) with their step count. Padding repeats the last batch."""
        chunk_steps = self.get_chunk_steps(plan.batch_size)
        batches = np.arange(plan.step_count * plan.batch_size).reshape(plan.step_count, plan.batch_size)
        for start in range(0, plan.step_count, chunk_steps):
            examples = batches[np.minimum(np.arange(start, start + chunk_steps), plan.step_count - 1)]
            columns = {name: values[examples] for name, values in plan.columns.items()}
            yield columns, min(chunk_steps, plan.step_count - start)

    def get_program(self, policy: AugmentationPolicy) -> Program:
        """Return the program from a store and a chunk's columns to its step inputs.

        It is separate from the steps, whose long compilation then depends on neither the data set nor the policy.
        """
        xp, mesh, size = get_array_ops("jax"), self.mesh, self.size

        def build_batch(store: Array, columns: Batch) -> Batch:
            pixels = gather_images(mesh, store, columns["rows"], size)
            if "smote_rows" in columns:
                neighbours = gather_images(mesh, store, columns["smote_rows"], size)
                pixels = blend_images(xp, pixels, neighbours, columns["smote_shares"])
            return transform_batch(xp, policy, columns | {"pixels": pixels})

        def build_chunk(store: Array, columns: Batch) -> Batch:
            return jax.lax.map(partial(build_batch, store), columns)

        if policy not in self.programs:
            self.programs[policy] = Program(build_chunk, out_shardings=mesh.by_example)
        return self.programs[policy]


class ResidentPipeline(JaxPipeline):
    """Decodes every image once, on first use, and keeps it in device memory."""

    description = "Images are resident in device memory"
    is_resident = True

    @cached_property
    def store(self) -> Array:
        return load_store(describe_store(self.mesh, len(self.images), self.size), self.images, self.size)

    def describe_store(self, plan: BatchPlan) -> jax.ShapeDtypeStruct:
        return describe_store(self.mesh, len(self.images), self.size)

    def load_chunks(self, plan: BatchPlan) -> Iterator[tuple[Array, Columns, int]]:
        return ((self.store, columns, step_count) for columns, step_count in self.split_plan(plan))


class HostAugmentedPipeline(JaxPipeline):
    """Decodes and augments with tf.data. Each host produces the part of every batch that its devices own."""

    description = "Images are streamed and augmented by tf.data"

    @cached_property
    def tf_data(self) -> InputPipeline:
        from tfmel.pipeline.tf_data import TfDataPipeline

        return TfDataPipeline(self.images, self.size)

    def precompile(self, plan: BatchPlan) -> Batch:
        return self.describe_inputs(plan)

    def build_batches(self, plan: BatchPlan) -> Iterator[Chunk]:
        chunk_steps = self.get_chunk_steps(plan.batch_size)
        dataset = self.tf_data.build_batches(plan.select_shard(jax.process_index(), jax.process_count()))
        chunks = batched((inputs | dict(zip(["targets"], rest)) for inputs, *rest in dataset), chunk_steps)  # noqa: B905

        def load_chunk() -> Chunk:
            batches = next(chunks)
            padded = [*batches, *[batches[-1]] * (chunk_steps - len(batches))]
            inputs = {name: np.stack([batch[name] for batch in padded]) for name in batches[0]}
            upload = partial(jax.make_array_from_process_local_data, self.mesh.by_example)
            return Chunk(jax.tree.map(upload, inputs), len(batches))

        return prefetch_results([load_chunk] * -(-plan.step_count // chunk_steps))


def prefetch_results[T](tasks: Iterable[Callable[[], T]]) -> Iterator[T]:
    """Run `tasks` in order in another thread, `PREFETCH_CHUNKS` ahead of the consumer."""
    pending: deque[Future[T]] = deque()
    with ThreadPoolExecutor(1) as executor:
        for task in tasks:
            pending.append(executor.submit(task))
            if len(pending) > PREFETCH_CHUNKS:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
