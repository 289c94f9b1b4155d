"""Scoring on the JAX backend, a chunk of batches per dispatch."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
import keras
import numpy as np

from tfmel.config.schema import TrainConfig
from tfmel.datasets.schema import DataSchema
from tfmel.distribute.devices import DeviceStrategy
from tfmel.distribute.monitor import Monitor
from tfmel.inference.predictor import Outputs, Predictor
from tfmel.models.flat_weights import FlatLayout
from tfmel.models.kernels import Tensor
from tfmel.pipeline.device_mesh import DeviceMesh
from tfmel.pipeline.input_pipeline import Batches
from tfmel.pipeline.transforms import Batch
from tfmel.utils.jax_program import Program


class JaxPredictor(Predictor):
    """Takes `Chunk`s. The weights are one vector on the devices; the Keras variables only name them."""

    def __init__(self, config: TrainConfig, strategy: DeviceStrategy, schema: DataSchema) -> None:
        super().__init__(config, strategy, schema)
        self.mesh, self.layout = DeviceMesh(strategy.hardware), FlatLayout(self.model.get_named_weights())
        # Replicated outputs let every host read every score.
        self.program = Program(self.score_chunk, out_shardings=self.mesh.replicated)

    def load_weights(self, weights: Mapping[str, np.ndarray]) -> None:
        self.weight_vector = self.mesh.replicate(self.layout.flatten(weights))

    def precompile(self, input_shapes: Batch) -> None:
        vector, step_count = self.mesh.describe_replicated((np.empty(self.layout.size, "float32"), np.int32(0)))
        self.program.precompile(vector, input_shapes, step_count)

    def score_chunk(self, weight_vector: Tensor, inputs: Batch, step_count: Tensor) -> Outputs:
        """Score the first `step_count` batches of `inputs`."""

        @jax.jit  # traces the network once, for both the shapes and the loop
        def score_batch(weight_vector: Tensor, inputs: Batch, index: Tensor) -> Outputs:
            with keras.StatelessScope(self.layout.map_variables(self.layout.split(weight_vector))):
                return self.compute_outputs({name: values[index] for name, values in inputs.items()})

        def run_step(index: Tensor, outputs: Outputs) -> Outputs:
            batch_outputs = score_batch(weight_vector, inputs, index)
            return jax.tree.map(lambda chunk, batch: chunk.at[index].set(batch), outputs, batch_outputs)

        shapes = score_batch.eval_shape(weight_vector, inputs, step_count)
        outputs = jax.tree.map(lambda shape: jnp.zeros((len(inputs["slots"]), *shape.shape), shape.dtype), shapes)
        return jax.lax.fori_loop(jnp.int32(0), step_count, run_step, outputs)

    def run_batches(self, batches: Batches, monitor: Monitor, field: str) -> tuple[np.ndarray, np.ndarray]:
        results: list[tuple[tuple[Tensor, Tensor], int]] = []
        for inputs, step_count in batches:
            monitor.poll_stop()
            outputs = self.program(self.weight_vector, inputs, self.mesh.replicate(np.int32(step_count)))
            results.append(((getattr(outputs, field), outputs.slots), step_count))
            monitor.record_steps(step_count)
            if monitor.stopped:
                break
            if len(results) > 1:  # bounds the queue, while the devices have the next chunk to run
                jax.block_until_ready(results[-2])
        chunks = [[values[:count] for values in outputs] for outputs, count in jax.device_get(results)]
        values, slots = (np.concatenate(np.concatenate(parts)) for parts in zip(*chunks, strict=True))
        return values, slots
