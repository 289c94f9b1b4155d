"""`MirroredStrategy` on two logical CPUs. Logical devices are fixed at start-up, so each test uses a subprocess."""

import pytest
from helpers import start_python, wait_for_output

OVERFLOW_PROGRAM = """
import numpy as np
from tfmel.distribute.devices import select_devices
strategy = select_devices("cpu", "tensorflow").strategy
import keras
import tensorflow as tf
from tfmel.training.loss_scaling import SynchronizedLossScaleOptimizer

with strategy.scope():
    weight = keras.Variable(np.ones(3, "float32"))
    optimizer = SynchronizedLossScaleOptimizer(keras.optimizers.SGD(1.0), initial_scale=8.0, dynamic_growth_steps=3)
    optimizer.build([weight])

@tf.function
def apply_gradients(replica_gradients):
    def apply_on_replica():
        replica_id = tf.distribute.get_replica_context().replica_id_in_sync_group
        optimizer.apply([tf.fill([3], replica_gradients[replica_id])], [weight])
    strategy.tf_strategy.run(apply_on_replica)

def assert_state(expected_weight, expected_scale):
    for variable, expected in ((weight, expected_weight), (optimizer.dynamic_scale, expected_scale)):
        replica_values = strategy.tf_strategy.experimental_local_results(variable.value)
        assert len(replica_values) == 2
        for value in replica_values:
            np.testing.assert_array_equal(value.numpy(), expected)

apply_gradients(tf.constant([1.0, np.inf]))
assert_state(1.0, 4.0)
apply_gradients(tf.constant([np.nan, 1.0]))
assert_state(1.0, 2.0)
for _ in range(3):
    apply_gradients(tf.constant([0.5, 1.5]))
assert_state(-2.0, 4.0)
"""

STATELESS_PROGRAM = """
import numpy as np
from tfmel.distribute.devices import select_devices
select_devices("cpu", "jax").strategy
import jax
import keras
from tfmel.training.loss_scaling import SynchronizedLossScaleOptimizer

weight = keras.Variable(np.ones(3, "float32"))
optimizer = SynchronizedLossScaleOptimizer(keras.optimizers.SGD(1.0), initial_scale=8.0)
optimizer.build([weight])
state = [variable.value for variable in optimizer.variables]
for gradient, expected in ((np.inf, 1.0), (2.0, 0.75)):
    weights, _ = jax.jit(optimizer.stateless_apply)(state, [np.full(3, gradient, "float32")], [weight.value])
    np.testing.assert_array_equal(weights[0], expected)
"""

TWO_MODELS_PROGRAM = """
import sys
import tfmel
records, output_directory = sys.argv[1:]
options = dict(config="demo", fold=0, epochs=1, freeze_epochs=0, batch_size=16, augment="none", tta=1)
for name, overrides in (("binary", {"precision": "float16"}), ("multiclass", {"target": "diagnosis"})):
    summary = tfmel.train(records, f"{output_directory}/{name}", backend="tensorflow", **options, **overrides)
    assert summary["folds_held"] == [0]
"""


def test_loss_scaling_skips_update_when_any_replica_overflows():
    wait_for_output(start_python("-c", OVERFLOW_PROGRAM, TFMEL_CPU_DEVICES=2))


def test_loss_scaling_supports_stateless_apply_on_jax():
    pytest.importorskip("jax")
    wait_for_output(start_python("-c", STATELESS_PROGRAM))


def test_train_runs_two_different_models_in_one_process(records, tmp_path):
    output = wait_for_output(start_python("-c", TWO_MODELS_PROGRAM, records, tmp_path, TFMEL_CPU_DEVICES=2))
    assert output.count("distribution MirroredStrategy") == 2
