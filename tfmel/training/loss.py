"""The training targets and the loss. Class weights, label smoothing and mixup are all encoded in the targets."""

import inspect
from functools import partial

import keras
import numpy as np
from keras import ops

from tfmel.config.registries import LOSSES
from tfmel.config.schema import TrainConfig
from tfmel.config.task import POSITIVE
from tfmel.models.kernels import Tensor
from tfmel.utils.errors import UserError


def build_class_targets(
    labels: np.ndarray, num_classes: int, label_smoothing: float = 0.0, positive_weight: float = 1.0
) -> np.ndarray:
    """Return a row of `num_classes` for each of `labels`, which sums to the weight of that example's loss."""
    targets = np.eye(num_classes) * (1 - label_smoothing) + label_smoothing / num_classes
    targets[POSITIVE] *= positive_weight
    return targets.astype("float32")[labels]


class ConfiguredLoss(keras.losses.Loss):
    """The registered loss that `config.loss` names."""

    def __init__(self, config: TrainConfig) -> None:
        super().__init__(dtype="float32")
        function = LOSSES[config.loss]
        if isinstance(function, keras.losses.Loss):
            if function.get_config().get("from_logits") is False:
                raise UserError(f"The loss {config.loss} receives logits. Construct it with from_logits=True")
            function = function.call
        takes_config = "config" in inspect.signature(function).parameters
        self.function = partial(function, config=config) if takes_config else function

    def call(self, targets: Tensor, logits: Tensor) -> Tensor:
        """Return one loss per example, which Keras averages over all replicas."""
        losses = self.function(targets, logits)
        if not len(losses.shape):
            return losses * ops.ones_like(logits[:, 0])
        return losses if len(losses.shape) == 1 else ops.mean(losses, tuple(range(1, len(losses.shape))))
