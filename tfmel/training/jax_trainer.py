"""Training on the JAX backend: a chunk of steps per dispatch, on donated buffers."""

import math
import time
from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import keras
import numpy as np

from tfmel.config.schema import TrainConfig
from tfmel.datasets.schema import DataSchema
from tfmel.distribute.devices import DeviceStrategy
from tfmel.distribute.monitor import Monitor
from tfmel.models.flat_weights import FlatLayout
from tfmel.models.kernels import Tensor
from tfmel.models.network import Weights
from tfmel.pipeline.device_mesh import DeviceMesh
from tfmel.pipeline.input_pipeline import Batches
from tfmel.pipeline.transforms import Batch
from tfmel.training.loss import ConfiguredLoss
from tfmel.training.trainer import Optimizer, Trainer
from tfmel.training.weight_average import EMA_PREFIX, compute_ema_rate, select_ema_weights
from tfmel.training.weight_groups import list_weight_settings
from tfmel.utils.jax_program import Program


class TrainState(NamedTuple):
    trainable: Tensor
    statistics: Tensor  # and the other weights that the optimiser does not update
    optimizer: list[Tensor]  # in the order of the Keras optimiser's `variables`
    averages: list[Tensor]  # of `trainable` and `statistics`, with `ema_decay`


class TrainPhase:
    """The program of the frozen or the unfrozen phase.

    The optimiser sees all trainable weights as one variable, so its update is one kernel and not one per weight.
    """

    def __init__(self, trainer: "JaxTrainer", frozen: bool) -> None:
        self.model, self.precision, self.mesh = trainer.model, trainer.precision, trainer.mesh
        self.config, self.loss = trainer.config, ConfiguredLoss(trainer.config)
        self.model.freeze(frozen)
        trainable, weights = trainer.get_trainable_weights(), self.model.get_named_weights()
        self.trainable = FlatLayout(trainable)
        self.statistics = FlatLayout({name: weight for name, weight in weights.items() if name not in trainable})
        self.averaged_layouts = [self.trainable, self.statistics] if self.config.ema_decay else []
        vector = keras.Variable(np.zeros(self.trainable.size, "float32"), name="trainable")
        settings = list_weight_settings(self.config, trainable, self.model.get_layer_depths())
        self.optimizer = Optimizer(self.config, trainer.strategy, [vector], [settings])
        self.slot_indices = {id(slot): index for index, slot in enumerate(self.optimizer.outermost.variables)}
        self.program = Program(self.train_chunk, donate_argnums=0, out_shardings=self.mesh.replicated)

    def train_chunk(self, state: TrainState, inputs: Batch, step_count: Tensor) -> tuple[TrainState, Tensor]:
        """Train on the first `step_count` batches of `inputs`. Return the new state and the sum of the losses."""

        def run_step(index: Tensor, carry: tuple[TrainState, Tensor]) -> tuple[TrainState, Tensor]:
            state, loss = self.train_batch(carry[0], {name: values[index] for name, values in inputs.items()})
            return state, carry[1] + loss

        return jax.lax.fori_loop(jnp.int32(0), step_count, run_step, (state, jnp.float32(0)))

    def train_batch(self, state: TrainState, batch: Batch) -> tuple[TrainState, Tensor]:
        optimizer, targets = self.optimizer.outermost, batch.pop("targets")
        constants = self.statistics.map_variables(self.statistics.split(state.statistics))
        constants += zip(optimizer.variables, state.optimizer, strict=True)

        def compute_loss(weights: dict[str, Tensor]) -> tuple[Tensor, tuple[Tensor, dict[str, Tensor]]]:
            with keras.StatelessScope(constants + self.trainable.map_variables(weights)) as scope:
                loss = self.loss(targets, self.model(**batch, training=True, precision=self.precision))
                scaled_loss = optimizer.scale_loss(loss)
            statistics = {name: scope.get_current_value(each) for name, each in self.statistics.variables.items()}
            return scaled_loss, (loss, statistics)

        gradients, (loss, statistics) = jax.grad(compute_loss, has_aux=True)(self.trainable.split(state.trainable))
        gradient = self.trainable.flatten(gradients, jnp)
        (trainable,), slots = optimizer.stateless_apply(state.optimizer, [gradient], [state.trainable])
        vectors, averages = (trainable, self.statistics.flatten(statistics, jnp)), []
        if state.averages:
            batch_count = slots[self.slot_indices[id(self.optimizer.saved_variables["steps"])]]
            rate = compute_ema_rate(self.config.ema_decay, batch_count, self.config.accumulate)
            averages = [mean + rate * (vector - mean) for mean, vector in zip(state.averages, vectors, strict=True)]
        return TrainState(*vectors, slots, averages), loss

    def flatten_state(self, weights: Mapping[str, np.ndarray], saved: Mapping[str, np.ndarray]) -> TrainState:
        """Convert the stored form, in which a slot such as `mean` has one entry per weight."""
        vectors = dict(saved)
        for name in self.optimizer.saved_variables.keys() & saved.keys():
            if name.endswith("/0"):
                parts = [saved[f"{name[:-1]}{index}"].ravel() for index in range(len(self.trainable.variables))]
                vectors[name] = np.concatenate(parts)
        slots = [np.zeros(slot.shape, slot.dtype) for slot in self.optimizer.outermost.variables]
        for name, value in self.optimizer.resolve_state(vectors).items():
            slots[self.slot_indices[id(self.optimizer.saved_variables[name])]] = value
        averages = [layout.flatten(select_ema_weights(weights, saved)) for layout in self.averaged_layouts]
        return TrainState(self.trainable.flatten(weights), self.statistics.flatten(weights), slots, averages)

    def split_state(self, state: TrainState) -> tuple[Weights, Weights]:
        """The inverse of `flatten_state`."""
        saved: Weights = {}
        for name, slot in self.optimizer.saved_variables.items():
            value = state.optimizer[self.slot_indices[id(slot)]]
            if name.endswith("/0"):
                saved |= {
                    f"{name[:-1]}{index}": part for index, part in enumerate(self.trainable.split(value).values())
                }
            else:
                saved[name] = value
        for layout, average in zip(self.averaged_layouts, state.averages, strict=True):
            saved |= {EMA_PREFIX + name: value for name, value in layout.split(average).items()}
        return self.trainable.split(state.trainable) | self.statistics.split(state.statistics), saved


class JaxTrainer(Trainer):
    """Takes `Chunk`s. The state lives on the devices; the Keras variables only name the weights."""

    def __init__(self, config: TrainConfig, strategy: DeviceStrategy, schema: DataSchema) -> None:
        super().__init__(config, strategy, schema)
        self.mesh = DeviceMesh(strategy.hardware)
        self.phases: dict[bool, TrainPhase] = {}

    def get_phase(self, frozen: bool) -> TrainPhase:
        if frozen not in self.phases:
            self.phases[frozen] = TrainPhase(self, frozen)
        return self.phases[frozen]

    def precompile(self, frozen: bool, input_shapes: Batch) -> None:
        phase = self.get_phase(frozen)
        trainable, statistics = (np.empty(layout.size, "float32") for layout in (phase.trainable, phase.statistics))
        slots = [np.empty(slot.shape, slot.dtype) for slot in phase.optimizer.outermost.variables]
        state = TrainState(trainable, statistics, slots, [trainable, statistics] if phase.averaged_layouts else [])
        state_shapes, step_count = self.mesh.describe_replicated((state, np.int32(0)))
        phase.program.precompile(state_shapes, input_shapes, step_count)

    def load_state(self, frozen: bool, weights: Mapping[str, np.ndarray], optimizer: Mapping[str, np.ndarray]) -> None:
        self.phase = self.get_phase(frozen)
        self.state = self.mesh.replicate(self.phase.flatten_state(weights, optimizer))

    def read_state(self) -> tuple[Weights, Weights]:
        state = jax.device_get(self.state)
        # On a CPU these arrays are views of buffers that the next dispatch donates.
        return self.phase.split_state(jax.tree.map(np.array, state) if self.strategy.hardware == "cpu" else state)

    def run_batches(
        self, batches: Batches, learning_rate: float, schedule: tuple[int, int], monitor: Monitor
    ) -> tuple[float, float]:
        for variable, value in self.phase.optimizer.map_schedule(learning_rate, schedule):
            self.state.optimizer[self.phase.slot_indices[id(variable)]] = self.mesh.replicate(value)
        losses: list[Tensor] = []
        input_wait_seconds, dispatch_time = 0.0, time.perf_counter()
        for inputs, step_count in batches:
            if losses and losses[-1].is_ready():  # the devices ran out of work while this chunk was loaded
                input_wait_seconds += time.perf_counter() - dispatch_time
            monitor.poll_stop()
            self.state, loss = self.phase.program(self.state, inputs, self.mesh.replicate(np.int32(step_count)))
            losses.append(loss)
            monitor.record_steps(step_count)
            if monitor.stopped:
                break
            if len(losses) > 1:  # reading the previous chunk's loss bounds the queue, and leaves the devices busy
                monitor.diverged = not math.isfinite(losses[-2])
            dispatch_time = time.perf_counter()
        return math.fsum(jax.device_get(losses)) / monitor.step_count, input_wait_seconds
