"""Running tfmel's optimisers on given gradients."""

import numpy as np

from tfmel.distribute.devices import select_devices

SHAPES = {"stem.weight": (2, 3), "stem.bias": (3,), "block.weight": (3, 2), "head.weight": (2, 2)}
DEPTHS = dict(zip(SHAPES, (2, 2, 1, 0), strict=True))


def generate_case(seed=0):
    """Return weights and six batches of gradients, of which some have a norm below 1.5 and some above."""
    rng = np.random.default_rng(seed)

    def sample_arrays(scale):
        return [rng.normal(0, scale, shape).astype("float32") for shape in SHAPES.values()]

    return sample_arrays(1), [sample_arrays(scale) for scale in (1, 2, 0.1, 0.2, 3, 0.1)]


def flatten_arrays(arrays):
    return np.concatenate([np.ravel(array) for array in arrays])


def run_optimizer(config, weights, gradients, layout="variables"):
    """Return the final weights, flattened. `layout` is "variables", "fused" (the CPU's) or "vector" (JAX's)."""
    _ = select_devices().strategy
    import keras

    from tfmel.training.optimizer import CpuOptimizer, ScheduledOptimizer
    from tfmel.training.weight_groups import list_weight_settings

    settings = list_weight_settings(config, dict(zip(SHAPES, weights, strict=False)), DEPTHS) * config.members
    if layout == "vector":
        weights, gradients = [flatten_arrays(weights)], [[flatten_arrays(batch)] for batch in gradients]
    optimizer_class = CpuOptimizer if layout == "fused" else ScheduledOptimizer
    optimizer = optimizer_class(config, [settings] if layout == "vector" else [[each] for each in settings])
    optimizer.schedule_variables[0].assign(config.lr)
    variables = [keras.Variable(weight) for weight in weights]
    for batch in gradients:
        optimizer.apply(list(map(keras.ops.array, batch)), variables)
    return flatten_arrays(variable.numpy() for variable in variables)
