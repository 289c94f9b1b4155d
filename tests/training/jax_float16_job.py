"""Trains in float16 on two JAX devices, from a resident store, and asserts on the loss scale across a resume."""

import sys
from pathlib import Path

import numpy as np

from tfmel.config.loading import load_config
from tfmel.distribute.devices import select_devices
from tfmel.splits.indexing import open_records

strategy = select_devices("cpu", "jax").strategy

import jax  # noqa: E402 - after the devices are configured

from tfmel.distribute.pipeline_selection import create_pipeline  # noqa: E402
from tfmel.pipeline.plans import NO_AUGMENTATION, plan_training  # noqa: E402
from tfmel.training.trainer import create_trainer  # noqa: E402

config = load_config("demo", {"precision": "float16", "resident": True})
pipeline = create_pipeline(open_records(Path(sys.argv[1])).images, config, strategy, 32, 8, 1)
with jax.transfer_guard_device_to_device("disallow_explicit"):  # no shard may be allocated on another device first
    assert len(pipeline.store.addressable_shards) == 2

rows, trainer = np.arange(32) * 5, create_trainer(config, strategy)
plan = plan_training(rows, np.eye(2, dtype="float32")[rows % 2], np.zeros((32, 2), int), 8, NO_AUGMENTATION)


def train_steps(state, start, stop):
    trainer.load_state(False, *state)
    trainer.fit(pipeline.build_batches(plan.select_steps(start, stop)), 0.01)
    return trainer.read_state()


initial = trainer.model.sample_initial_weights(np.random.default_rng(0))
weights, optimizer = train_steps((initial, {"loss_scale": np.float32(2**40)}), 0, 2)
assert (optimizer["steps"], optimizer["loss_scale"]) == (0, 2**38), "an overflow skips the step and halves the scale"
assert all(np.array_equal(weights[key], initial[key]) for key in initial if "running" not in key)

state = initial, {"loss_scale": np.float32(2**8)}
expected = train_steps(state, 0, 4)
assert (expected[1]["steps"], expected[1]["loss_scale_steps"], expected[1]["loss_scale"]) == (4, 4, 2**8)
np.testing.assert_equal(train_steps(train_steps(state, 0, 1), 1, 4), expected)
