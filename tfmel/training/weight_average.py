"""The exponential moving average of all weights, batch-norm statistics included. It is part of the optimiser state."""

from collections.abc import Mapping
from typing import Any

EMA_PREFIX = "ema/"
# As in TensorFlow's ExponentialMovingAverage, the decay after n updates is at most (1 + n) / (10 + n). Otherwise the
# untrained head would remain in the average of a short run.
WARMUP_UPDATES = 10


def select_ema_weights(weights: Mapping[str, Any], optimizer_state: Mapping[str, Any]) -> Any:
    """Return the average in `optimizer_state`, or `weights` itself if there is none."""
    averages = {key: optimizer_state[EMA_PREFIX + key] for key in weights if EMA_PREFIX + key in optimizer_state}
    return averages or weights


def compute_ema_rate(decay: float, batch_count: Any, accumulation_steps: int) -> Any:
    """Return the weights' share in the new average after `batch_count` batches: 0 while gradients accumulate."""
    from keras import ops

    update_count = ops.cast(batch_count // accumulation_steps, "float32")
    rate = 1 - ops.minimum(decay, (1 + update_count) / (WARMUP_UPDATES + update_count))
    return rate * ops.cast(ops.equal(batch_count % accumulation_steps, 0), "float32")
