"""Adam, AdamW and SGD whose learning rate and schedule are variables, so that one compiled step serves every fold.

This module uses Keras's private API, since an optimiser has no public hook between the all-reduce and the update.
"""

import math
from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from tfmel.config.schema import TrainConfig
from tfmel.models.kernels import Tensor
from tfmel.training.weight_groups import WeightSettings, expand_setting

BETA_1, BETA_2, EPSILON = 0.9, 0.999, 1e-8  # PyTorch's defaults
SGD_MOMENTUM = 0.9
CLIP_EPSILON = 1e-6
ONE_CYCLE_WARMUP_FRACTION = 0.15
ONE_CYCLE_START_FACTOR = 0.04
CYCLIC_MIN_FACTOR = 0.1


def compute_cosine_factor(fraction: Tensor) -> Tensor:
    """A cosine decay from 1 to 0."""
    return (1 + ops.cos(math.pi * ops.minimum(fraction, 1.0))) / 2


def compute_one_cycle_factor(fraction: Tensor) -> Tensor:
    """A cosine warm-up, then a longer cosine decay."""
    warmup = 1 - (1 - ONE_CYCLE_START_FACTOR) * compute_cosine_factor(fraction / ONE_CYCLE_WARMUP_FRACTION)
    decay = compute_cosine_factor((fraction - ONE_CYCLE_WARMUP_FRACTION) / (1 - ONE_CYCLE_WARMUP_FRACTION))
    return ops.where(fraction < ONE_CYCLE_WARMUP_FRACTION, warmup, decay)


def compute_cyclic_factor(fraction: Tensor) -> Tensor:
    """Triangular cycles between `CYCLIC_MIN_FACTOR` and 1 (arXiv 1506.01186)."""
    return 1 - (1 - CYCLIC_MIN_FACTOR) * ops.abs(2 * (fraction - ops.floor(fraction)) - 1)


# Each maps the elapsed fraction of the schedule to a factor on the peak learning rate.
SCHEDULES = {
    "plateau": ops.ones_like,
    "cosine": compute_cosine_factor,
    "one-cycle": compute_one_cycle_factor,
    "cyclic": compute_cyclic_factor,
}


class LearningRateSchedule(keras.optimizers.schedules.LearningRateSchedule):
    """`variables` hold the peak learning rate, the first step and the step count. With a count of 0 it is constant."""

    variables: list[Any]

    def __init__(self, name: str) -> None:
        self.compute_factor = SCHEDULES[name]

    def __call__(self, step: Tensor) -> Tensor:
        peak, first_step, step_count = map(ops.convert_to_tensor, self.variables)
        fraction = (ops.cast(step, "float32") - first_step) / ops.maximum(step_count, 1.0)
        return peak * ops.where(step_count > 0, self.compute_factor(fraction), 1.0)


class ScheduledOptimizer(keras.optimizers.Optimizer):
    """The optimiser of `config`, with its schedule, weight decay, layer decay, clipping and accumulation.

    Keras's own clipping precedes the all-reduce, and its accumulation branches, which a `tf.distribute` all-reduce
    cannot cross. Here the batches between two updates multiply the update by 0.

    Args:
        config: The settings.
        weight_settings: For each variable, the settings of the weights that are concatenated in it.
    """

    def __init__(self, config: TrainConfig, weight_settings: Sequence[Sequence[WeightSettings]]) -> None:
        schedule = LearningRateSchedule(config.schedule)
        super().__init__(schedule, name=config.optimizer)
        self.config, self.get_settings = config, weight_settings.__getitem__  # Keras would track a list
        names = "peak", "first_step", "step_count"
        self.schedule_variables = schedule.variables = [self.add_variable((), dtype="float32", name=n) for n in names]

    def build(self, variables: list[Any]) -> None:
        if not self.built:
            super().build(variables)
            self.means = self.add_optimizer_variables(variables, "mean")
            self.squares = self.add_optimizer_variables(variables, "square") if self.config.optimizer != "sgd" else []
            self.sums = self.add_optimizer_variables(variables, "sum") if self.config.accumulate > 1 else []

    def get_saved_variables(self) -> dict[str, Any]:
        """Return the variables to checkpoint, under keys that do not depend on the version of Keras."""
        groups = {"mean": self.means, "square": self.squares, "sum": self.sums}
        slots = {f"{name}/{index}": slot for name, group in groups.items() for index, slot in enumerate(group)}
        return {"steps": self._iterations} | slots

    def compute_update_flag(self) -> Tensor:
        """Return 1 for a batch that updates the weights, and 0 for one that only accumulates."""
        if self.config.accumulate == 1:
            return 1.0
        return ops.cast(ops.equal((self.iterations + 1) % self.config.accumulate, 0), "float32")

    def prepare_gradients(self, gradients: Sequence[Tensor], variables: Sequence[Any]) -> list[Tensor]:
        """Add the all-reduced `gradients` to the accumulated ones, and clip the result if this batch updates."""
        config = self.config
        # The loss is a mean over all members' examples. Only Adam's own update is invariant to that factor.
        depends_on_scale = config.clip_norm or config.optimizer == "sgd" or self.has_l2_penalty
        factor = (config.members if depends_on_scale else 1) / config.accumulate
        gradients = [gradient if factor == 1 else gradient * factor for gradient in gradients]
        if self.sums:
            indices = map(self._get_variable_index, variables)
            gradients = [
                ops.add(self.sums[index], gradient) for index, gradient in zip(indices, gradients, strict=True)
            ]
        if not config.clip_norm:
            return gradients
        # Each member is clipped by its own norm. Their weights are consecutive, in one vector or in many variables.
        parts = ops.split(gradients[0], config.members) if len(gradients) < config.members else gradients
        clipped, part_count = [], len(parts) // config.members
        for start in range(0, len(parts), part_count):
            member_parts = parts[start : start + part_count]
            norm = ops.sqrt(sum(map(self.compute_squared_norm, member_parts)))
            scale = ops.minimum(1.0, config.clip_norm / (norm + CLIP_EPSILON))
            scale = ops.where(ops.equal(self.compute_update_flag(), 1), scale, 1.0)
            clipped += [part * scale for part in member_parts]
        return [ops.concatenate(clipped)] if len(gradients) < config.members else clipped

    @property
    def has_l2_penalty(self) -> bool:
        """Whether the weight decay is added to the gradient, as in PyTorch's Adam and SGD."""
        return self.config.weight_decay > 0 and self.config.optimizer != "adamw"

    def compute_squared_norm(self, gradient: Tensor) -> Tensor:
        return ops.sum(ops.square(gradient))

    def _all_reduce_sum_gradients(self, pairs: Any) -> list[tuple[Tensor, Any]]:
        """Called by Keras's `_backend_update_step` on TensorFlow."""
        gradients, variables = zip(*super()._all_reduce_sum_gradients(pairs), strict=True)
        return list(zip(self.prepare_gradients(gradients, variables), variables, strict=True))

    def _backend_update_step(self, gradients: list[Tensor], variables: list[Any], learning_rate: Tensor) -> None:
        if keras.backend.backend() != "tensorflow":
            gradients = self.prepare_gradients(gradients, variables)
        super()._backend_update_step(gradients, variables, learning_rate)

    def update_step(self, gradient: Tensor, variable: Any, learning_rate: Tensor) -> None:
        index, is_update = self._get_variable_index(variable), self.compute_update_flag()
        if self.sums:
            self.assign(self.sums[index], (1 - is_update) * gradient)
            learning_rate = is_update * learning_rate
        settings = self.get_settings(index)
        if self.config.layer_decay < 1:
            learning_rate = learning_rate * expand_setting(settings, "learning_rate_factor")
        if any(each.weight_decay for each in settings):
            weight_decay = expand_setting(settings, "weight_decay")
            if self.has_l2_penalty:
                gradient = gradient + ops.multiply(variable, weight_decay)
            else:
                self.assign(variable, ops.multiply(variable, 1 - learning_rate * weight_decay))
        if self.squares:
            self.apply_adam(gradient, variable, learning_rate, is_update)
        else:
            momentum = self.means[index]
            self.assign_add(momentum, is_update * (gradient - ops.multiply(momentum, 1 - SGD_MOMENTUM)))
            self.assign_sub(variable, ops.multiply(momentum, learning_rate))

    def apply_adam(self, gradient: Tensor, variable: Any, learning_rate: Tensor, is_update: Tensor) -> None:
        mean, square = (slots[self._get_variable_index(variable)] for slots in (self.means, self.squares))
        update_count = ops.cast(self.iterations + 1, "float32") / self.config.accumulate
        self.assign_add(mean, ops.subtract(gradient, mean) * (is_update * (1 - BETA_1)))
        self.assign_add(square, ops.subtract(ops.square(gradient), square) * (is_update * (1 - BETA_2)))
        step_size = (
            learning_rate * ops.sqrt(1 - ops.power(BETA_2, update_count)) / (1 - ops.power(BETA_1, update_count))
        )
        self.assign_sub(variable, ops.multiply(mean, step_size) / (ops.sqrt(square) + EPSILON))


class CpuOptimizer(ScheduledOptimizer):
    """For TensorFlow on one CPU, where each op is a pass over a weight: Adam is one fused kernel, not a dozen ops."""

    def compute_squared_norm(self, gradient: Tensor) -> Tensor:
        from tfmel.utils.tensorflow_loader import tf

        return 2 * tf.nn.l2_loss(gradient)

    def apply_adam(self, gradient: Tensor, variable: Any, learning_rate: Tensor, is_update: Tensor) -> None:
        from tfmel.utils.tensorflow_loader import tf

        if self.sums:
            return super().apply_adam(gradient, variable, learning_rate, is_update)
        index, step = self._get_variable_index(variable), ops.cast(self.iterations + 1, "float32")
        slots = {"var": variable.handle, "m": self.means[index].handle, "v": self.squares[index].handle}
        constants = {"beta1": BETA_1, "beta2": BETA_2, "epsilon": EPSILON}
        powers = {"beta1_power": BETA_1**step, "beta2_power": BETA_2**step}
        tf.raw_ops.ResourceApplyAdam(grad=gradient, lr=learning_rate, **slots, **constants, **powers)
