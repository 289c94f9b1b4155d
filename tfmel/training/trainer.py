"""The backend-independent interface of a network with its train steps."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from tfmel.config.schema import TrainConfig
from tfmel.datasets.schema import DEFAULT_SCHEMA, DataSchema
from tfmel.distribute.devices import DeviceStrategy
from tfmel.distribute.monitor import Monitor
from tfmel.models.factory import create_model
from tfmel.models.network import Weights
from tfmel.pipeline.input_pipeline import Batches
from tfmel.training.loss_scaling import SynchronizedLossScaleOptimizer
from tfmel.training.optimizer import CpuOptimizer, ScheduledOptimizer
from tfmel.training.weight_groups import WeightSettings
from tfmel.utils.errors import InfeasibleConfigError


class PassResult(NamedTuple):
    step_count: int
    loss: float  # the mean over the steps
    input_wait_seconds: float


class Optimizer:
    """The config's optimiser over `variables`, inside a loss scaler if `precision` is float16.

    Each variable holds the weights that its entry of `weight_settings` describes.
    """

    def __init__(
        self,
        config: TrainConfig,
        strategy: DeviceStrategy,
        variables: list[Any],
        weight_settings: list[list[WeightSettings]],
    ) -> None:
        self.inner = (CpuOptimizer if strategy.is_single_cpu else ScheduledOptimizer)(config, weight_settings)
        is_float16 = strategy.resolve_precision(config.precision) == "float16"
        self.outermost: Any = SynchronizedLossScaleOptimizer(self.inner) if is_float16 else self.inner
        self.outermost.build(variables)
        self.saved_variables = self.inner.get_saved_variables()
        if is_float16:
            self.saved_variables["loss_scale"] = self.outermost.dynamic_scale
            self.saved_variables["loss_scale_steps"] = self.outermost.step_counter

    def resolve_state(self, saved: Mapping[str, np.ndarray]) -> Weights:
        """Return a value for each of `saved_variables`: the saved one, or else its initial value."""
        initial = {"loss_scale": getattr(self.outermost, "initial_scale", 1)}
        return {
            name: np.asarray(saved[name] if name in saved else np.full(slot.shape, initial.get(name, 0)), slot.dtype)
            for name, slot in self.saved_variables.items()
        }

    def map_schedule(self, learning_rate: float, schedule: tuple[int, int]) -> list[tuple[Any, np.ndarray]]:
        """Pair the variables of the learning rate with their values."""
        return list(zip(self.inner.schedule_variables, np.array([learning_rate, *schedule], "float32"), strict=True))


class Trainer(ABC):
    """A network with a compiled train step for the frozen phase and one for the unfrozen, reused by every fold."""

    def __init__(self, config: TrainConfig, strategy: DeviceStrategy, schema: DataSchema) -> None:
        self.config, self.strategy, self.precision = config, strategy, strategy.resolve_precision(config.precision)
        self.model = create_model(config, strategy, schema)

    def get_trainable_weights(self) -> dict[str, Any]:
        """Return the variables that the model's current phase trains, by name, in the order of the stored slots."""
        names = {id(variable): name for name, variable in self.model.get_named_weights().items()}
        return {names[id(variable)]: variable for variable in self.model.trainable_weights}

    @abstractmethod
    def load_state(self, frozen: bool, weights: Mapping[str, np.ndarray], optimizer: Mapping[str, np.ndarray]) -> None:
        """Enter a phase with these weights and optimiser state. An empty `optimizer` starts afresh."""

    @abstractmethod
    def read_state(self) -> tuple[Weights, Weights]:
        """Return host copies of the weights and of the optimiser state, which includes their moving average."""

    @abstractmethod
    def run_batches(
        self, batches: Batches, learning_rate: float, schedule: tuple[int, int], monitor: Monitor
    ) -> tuple[float, float]:
        """Run the step on `batches` until they end or `monitor` stops. Return the mean loss and the input wait."""

    def precompile(self, frozen: bool, input_shapes: Any) -> None:  # noqa: B027 - TensorFlow compiles on first use
        """Start compiling a phase for the shapes that `InputPipeline.precompile` returned."""

    def fit(
        self,
        batches: Batches,
        learning_rate: float,
        schedule: tuple[int, int] = (0, 0),
        should_stop: Callable[[], bool] | None = None,
        on_steps: Callable[[int], object] | None = None,
    ) -> PassResult:
        """Train in the phase of the last `load_state`.

        Args:
            batches: From `InputPipeline.build_batches`.
            learning_rate: The constant rate, or the peak of the schedule.
            schedule: The optimiser step at which the config's schedule starts, and its length; 0 for a constant rate.
            should_stop: Polled between dispatches.
            on_steps: Takes the number of steps just dispatched.
        """
        monitor = Monitor(self.strategy.hosts, should_stop, on_steps)
        loss, input_wait_seconds = self.run_batches(batches, learning_rate, schedule, monitor)
        if not math.isfinite(loss):
            hint = "a lower lr or freeze_lr" + (", or with precision=float32" if self.precision == "float16" else "")
            raise InfeasibleConfigError(
                f"The loss is not finite: training diverged. Earlier epochs are kept. Start a new run with {hint}"
            )
        return PassResult(monitor.step_count, loss, input_wait_seconds)


def create_trainer(config: TrainConfig, strategy: DeviceStrategy, schema: DataSchema = DEFAULT_SCHEMA) -> Trainer:
    """Return a trainer for `config` on the backend of `strategy`."""
    if strategy.backend == "jax":
        from tfmel.training.jax_trainer import JaxTrainer

        return JaxTrainer(config, strategy, schema)
    from tfmel.training.tensorflow_trainer import TensorFlowTrainer

    return TensorFlowTrainer(config, strategy, schema)
