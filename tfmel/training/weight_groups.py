"""The learning rate and the weight decay of each weight."""

import math
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any, NamedTuple

from keras import ops

from tfmel.config.schema import TrainConfig
from tfmel.models.kernels import Tensor

UNDECAYED_SUFFIXES = ("cls_token", "reg_token", "pos_embed")


class WeightSettings(NamedTuple):
    size: int
    learning_rate_factor: float
    weight_decay: float


def list_weight_settings(
    config: TrainConfig, weights: Mapping[str, Any], depths: Mapping[str, int]
) -> list[WeightSettings]:
    """Return the settings of each of `weights`. As in timm, biases, norms, scales and embeddings do not decay."""
    return [
        WeightSettings(
            math.prod(weight.shape),
            config.layer_decay ** depths.get(key, 0),
            config.weight_decay if len(weight.shape) > 1 and not key.endswith(UNDECAYED_SUFFIXES) else 0.0,
        )
        for key, weight in weights.items()
    ]


def expand_setting(settings: Sequence[WeightSettings], field: str) -> float | Tensor:
    """Return `field` for each element of the concatenated weights, or one number if all have the same."""
    runs = [
        (value, sum(each.size for each in run)) for value, run in groupby(settings, lambda each: getattr(each, field))
    ]
    # Broadcasts, which fuse into the update. A NumPy vector would be a constant as large as the network.
    return (
        runs[0][0] if len(runs) == 1 else ops.concatenate([ops.full((size,), value, "float32") for value, size in runs])
    )
