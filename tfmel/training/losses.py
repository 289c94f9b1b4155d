"""The registered loss functions. Importing this does not import Keras, whose backend may not be chosen yet."""

from collections.abc import Callable
from functools import partial
from typing import Any

from tfmel.config.registries import LOSSES
from tfmel.config.schema import TrainConfig
from tfmel.utils.errors import UserError


def register_loss(name: str, function: Callable[..., Any] | None = None) -> Any:
    """Make `loss=name` available. Without `function`, return a decorator.

    Args:
        name: The value of the `loss` setting.
        function: A `keras.losses.Loss`, or a function in `keras.ops` from `targets` and `logits`, both of shape
            (batch, classes), to the loss of each example or their mean. A row of `targets` is one-hot, times the class
            weight, after smoothing and mixup. If it has a parameter `config`, that receives the `TrainConfig`.

    Example:
        >>> tfmel.register_loss("brier", lambda targets, logits: ops.sum((ops.softmax(logits) - targets) ** 2, -1))
    """
    if function is None:
        return partial(register_loss, name)
    if not callable(function) or isinstance(function, type):
        raise UserError(f"The loss {name} needs a function of (targets, logits) or a Loss instance, not {function!r}")
    LOSSES.register(name, function)
    return function


def compute_cross_entropy(targets: Any, logits: Any, config: TrainConfig) -> Any:
    """Cross-entropy with weighted targets. With `focal_gamma` above 0, the focal loss (arXiv 1708.02002)."""
    from keras import ops

    log_probabilities = ops.log_softmax(logits)
    if config.focal_gamma:
        # Clipped above 0, where a gamma below 1 has no finite gradient.
        targets = targets * ops.power(ops.maximum(1 - ops.exp(log_probabilities), 1e-6), config.focal_gamma)
    return -ops.sum(targets * log_probabilities, axis=-1)


def register_builtin_losses() -> None:
    register_loss("cross-entropy", compute_cross_entropy)
