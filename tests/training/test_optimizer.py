"""The optimisers against Keras's. tests/oracle compares them with PyTorch's."""

import numpy as np
import pytest
from helpers import ROOT, start_python, wait_for_output
from optimizer_cases import DEPTHS, flatten_arrays, generate_case, run_optimizer

from tfmel.config.loading import load_config
from tfmel.distribute.devices import select_devices


@pytest.fixture(scope="module")
def keras():
    _ = select_devices().strategy
    import keras

    return keras


@pytest.mark.parametrize(
    "name", ["_iterations", "_get_variable_index", "_backend_update_step", "_all_reduce_sum_gradients"]
)
def test_keras_optimizer_has_the_private_attributes_in_use(keras, name):
    assert hasattr(keras.optimizers.SGD(), name)


@pytest.mark.parametrize("layout", ["variables", "fused", "vector"])
@pytest.mark.parametrize(("name", "accumulate"), [("adam", 3), ("adamw", 1), ("adamw", 2), ("sgd", 2)])
def test_optimizer_matches_keras_on_the_clipped_mean_gradient(keras, name, accumulate, layout):
    weight_decay, (weights, gradients) = 0.2 * (name == "adamw"), generate_case()
    settings = {"optimizer": name, "accumulate": accumulate, "weight_decay": weight_decay}
    config = load_config("demo", settings | {"lr": 0.1, "layer_decay": 0.5, "clip_norm": 1.5})
    variables = [keras.Variable(weight) for weight in weights]
    optimizers = [
        keras.optimizers.SGD(0.1 * 0.5**depth, 0.9)
        if name == "sgd"
        else keras.optimizers.AdamW(0.1 * 0.5**depth, weight_decay * (weight.ndim > 1), epsilon=1e-8)
        for weight, depth in zip(weights, DEPTHS.values(), strict=True)
    ]
    for start in range(0, len(gradients), accumulate):
        means = [np.mean(parts, 0) for parts in zip(*gradients[start : start + accumulate], strict=True)]
        scale = min(1, 1.5 / np.linalg.norm(flatten_arrays(means)))
        for optimizer, mean, variable in zip(optimizers, means, variables, strict=True):
            optimizer.apply([keras.ops.array(scale * mean)], [variable])
    expected = flatten_arrays(variable.numpy() for variable in variables)
    np.testing.assert_allclose(run_optimizer(config, weights, gradients, layout), expected, atol=1e-5)


@pytest.mark.parametrize("layout", ["variables", "vector"])
def test_optimizer_updates_each_member_as_if_alone(layout):
    settings, cases = {"optimizer": "sgd", "lr": 0.1, "clip_norm": 1.5}, [generate_case(seed) for seed in (0, 1)]
    expected = [run_optimizer(load_config("demo", settings), *case) for case in cases]
    gradients = [
        [part / 2 for part in (*first, *second)] for first, second in zip(cases[0][1], cases[1][1], strict=True)
    ]
    actual = run_optimizer(load_config("demo", settings | {"members": 2}), cases[0][0] + cases[1][0], gradients, layout)
    np.testing.assert_allclose(actual, np.concatenate(expected), atol=1e-5)


def test_compute_ema_rate_warms_up_and_waits_for_accumulation(keras):
    from tfmel.training.weight_average import compute_ema_rate

    rates = [float(compute_ema_rate(0.9, keras.ops.array(count), 2)) for count in (1, 2, 3, 4, 1000)]
    assert rates == pytest.approx([0, 9 / 11, 0, 9 / 12, 0.1], abs=1e-6)


@pytest.mark.hosted
@pytest.mark.parametrize("backend", ["tensorflow", "jax"])
def test_optimizer_settings_resume_exactly_in_float16_on_two_devices(records, backend):
    pytest.importorskip(backend)
    job = ROOT / "tests/training/distributed_families_job.py"
    wait_for_output(start_python(job, backend, records, TFMEL_CPU_DEVICES=2))
