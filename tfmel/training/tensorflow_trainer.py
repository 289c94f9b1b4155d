"""Training on the TensorFlow backend, through `keras.Model.fit`."""

import math
import time
from collections.abc import Callable, Mapping
from typing import Any

import keras
import numpy as np
from keras import ops

from tfmel.augmentation.array_ops import get_array_ops
from tfmel.augmentation.policies import AugmentationPolicy
from tfmel.config.schema import TrainConfig
from tfmel.datasets.schema import DataSchema
from tfmel.distribute.devices import DeviceStrategy
from tfmel.distribute.monitor import Monitor
from tfmel.inference.tensorflow_predictor import StepModel
from tfmel.models.kernels import Tensor
from tfmel.models.network import Weights
from tfmel.pipeline.input_pipeline import Batches
from tfmel.pipeline.tf_data import compile_with_xla
from tfmel.pipeline.transforms import Batch, transform_batch
from tfmel.training.loss import ConfiguredLoss
from tfmel.training.trainer import Optimizer, Trainer
from tfmel.training.weight_average import EMA_PREFIX, compute_ema_rate, select_ema_weights
from tfmel.training.weight_groups import list_weight_settings


class TrainStepModel(StepModel):
    """Tells `monitor` about each step, and measures the time that it waits for the step's batch."""

    monitor: Any = None
    input_wait_seconds = 0.0

    def compute_loss(
        self, x: Batch, y: Tensor, y_pred: Tensor, sample_weight: Any = None, training: bool = True
    ) -> Tensor:
        # Given a loss in `compile`, Keras would trace the whole network once more only to learn its output's shape.
        return self.configured_loss(y, y_pred)

    def train_step(self, data: Any) -> Any:
        logs = super().train_step(data)
        self.update_averages(self.optimizer.iterations)
        return logs

    def make_train_function(self, force: bool = False) -> None:
        if self.__dict__.get("train_function") is not None and not force:
            return
        super().make_train_function(force)
        train_function: Callable[..., Any] = self.train_function

        def run_step(batches: Any) -> Any:
            start_time = time.perf_counter()
            batch = next(batches)
            self.input_wait_seconds += time.perf_counter() - start_time
            self.stop_training = self.monitor.poll_stop()
            self.monitor.record_steps(1)
            return train_function(iter([batch]))

        self.train_function: Callable[..., Any] = run_step


class DivergenceCheck(keras.callbacks.Callback):
    """Sets `monitor.diverged` when the loss is not finite."""

    async_safe = True  # Keras then reads the loss in another thread, and the device does not wait

    def __init__(self, monitor: Monitor) -> None:
        super().__init__()
        self.monitor = monitor

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self.monitor.diverged |= not math.isfinite(logs["loss"])


class TensorFlowTrainer(Trainer):
    """Takes a dataset of (inputs, targets) batches."""

    def __init__(self, config: TrainConfig, strategy: DeviceStrategy, schema: DataSchema) -> None:
        super().__init__(config, strategy, schema)
        with strategy.scope():
            self.averages = {
                name: keras.Variable("zeros", weight.shape, "float32", trainable=False)
                for name, weight in self.model.get_named_weights().items()
                if config.ema_decay
            }
        self.phases: dict[bool, tuple[TrainStepModel, Optimizer]] = {}
        xp, policy = get_array_ops("tensorflow"), AugmentationPolicy(config.augment, config.hair, config.frame)
        self.transform = compile_with_xla(lambda batch: transform_batch(xp, policy, batch))

    def compute_logits(self, inputs: Batch) -> Tensor:
        if inputs.keys() - {"pixels", "metadata", "seeds"}:  # the pipeline deferred the augmentation
            inputs = self.transform(inputs)
        return self.model(**inputs, training=True, precision=self.precision)

    def update_averages(self, batch_count: Any) -> None:
        if self.averages:
            rate = compute_ema_rate(self.config.ema_decay, ops.convert_to_tensor(batch_count), self.config.accumulate)
            for name, weight in self.model.get_named_weights().items():
                self.averages[name].assign_add(rate * (ops.cast(weight, "float32") - self.averages[name]))

    def build_phase(self) -> tuple[TrainStepModel, Optimizer]:
        """Each phase has its own step and optimiser: a step traced while frozen would never update the backbone."""
        with self.strategy.scope():
            step_model = TrainStepModel(self.model, self.compute_logits)
            trainable = self.get_trainable_weights()
            settings = list_weight_settings(self.config, trainable, self.model.get_layer_depths())
            optimizer = Optimizer(self.config, self.strategy, list(trainable.values()), [[each] for each in settings])
            step_model.compile(optimizer.outermost, jit_compile=self.strategy.uses_xla, auto_scale_loss=False)
            step_model.configured_loss, step_model.update_averages = ConfiguredLoss(self.config), self.update_averages
        return step_model, optimizer

    def load_state(self, frozen: bool, weights: Mapping[str, np.ndarray], optimizer: Mapping[str, np.ndarray]) -> None:
        self.model.freeze(frozen)
        if frozen not in self.phases:
            self.phases[frozen] = self.build_phase()
        self.step_model, self.optimizer = self.phases[frozen]
        self.model.load_weights(weights)
        for name, value in self.optimizer.resolve_state(optimizer).items():
            self.optimizer.saved_variables[name].assign(value)
        averaged_weights = select_ema_weights(weights, optimizer)
        for name, average in self.averages.items():
            average.assign(averaged_weights[name])

    def read_state(self) -> tuple[Weights, Weights]:
        slots = self.optimizer.saved_variables | {EMA_PREFIX + name: value for name, value in self.averages.items()}
        return self.model.read_weights(), {name: np.array(ops.convert_to_numpy(slot)) for name, slot in slots.items()}

    def run_batches(
        self, batches: Batches, learning_rate: float, schedule: tuple[int, int], monitor: Monitor
    ) -> tuple[float, float]:
        for variable, value in self.optimizer.map_schedule(learning_rate, schedule):
            variable.assign(value)
        self.step_model.monitor, self.step_model.input_wait_seconds = monitor, 0.0
        history = self.step_model.fit(batches, verbose=0, shuffle=False, callbacks=[DivergenceCheck(monitor)]).history
        return history["loss"][0], self.step_model.input_wait_seconds
