"""Many weights as one vector, so that a transfer, a dispatch or an optimiser update handles a single buffer."""

import math
from collections.abc import Mapping
from itertools import accumulate
from typing import Any

import numpy as np


class FlatLayout:
    """The position of each named weight in a float32 vector, in the order of `variables`."""

    def __init__(self, variables: Mapping[str, Any]) -> None:
        self.variables = dict(variables)
        self.offsets = [0, *accumulate(math.prod(variable.shape) for variable in variables.values())]
        self.size = self.offsets[-1]

    def flatten(self, weights: Mapping[str, Any], xp: Any = np) -> Any:
        """Concatenate this layout's entries of `weights`, with the array library `xp`."""
        return xp.concatenate([xp.ravel(weights[name]) for name in self.variables], dtype="float32")

    def split(self, vector: Any) -> dict[str, Any]:
        """Return the named weights in `vector`. For a NumPy vector they are views."""
        bounds = zip(self.variables.items(), self.offsets, self.offsets[1:], strict=False)
        return {name: vector[start:stop].reshape(variable.shape) for (name, variable), start, stop in bounds}

    def map_variables(self, weights: Mapping[str, Any]) -> list[tuple[Any, Any]]:
        """Pair each Keras variable with its entry of `weights`, as `keras.StatelessScope` takes them."""
        return [(variable, weights[name]) for name, variable in self.variables.items()]
