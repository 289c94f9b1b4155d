"""distributed_families_job.py BACKEND RECORDS: every optimiser setting in float16 on two devices, across a resume."""

import sys
from pathlib import Path

import numpy as np

sys.path.append(str(Path(__file__).parents[1]))
from tiny_backbones import register_tiny_backbones

from tfmel.config.loading import load_config
from tfmel.distribute.devices import select_devices
from tfmel.distribute.pipeline_selection import create_pipeline
from tfmel.pipeline.plans import NO_AUGMENTATION, plan_training
from tfmel.splits.indexing import open_records

strategy = select_devices("cpu", sys.argv[1]).strategy

from tfmel.training.trainer import create_trainer  # noqa: E402 - after the backend is chosen

SETTINGS = {"precision": "float16", "size": 32, "accumulate": 2, "ema_decay": 0.9, "layer_decay": 0.5}
CASES = {
    "test-dinov2-reg": {"optimizer": "adamw", "weight_decay": 0.1, "drop_path": 0.3, "clip_norm": 1},
    "test-keras": {"optimizer": "sgd", "clip_norm": 1e-2},
}
rows, rng = np.arange(32) * 3, np.random.default_rng(0)
targets, seeds = np.eye(2, dtype="float32")[rows % 2], rng.integers(2**62, size=(32, 2))
plan = plan_training(rows, targets, seeds, 8, NO_AUGMENTATION, dropout=True)


def check_model(model):
    config = load_config("demo", SETTINGS | CASES[model] | {"model": model})
    pipeline = create_pipeline(open_records(Path(sys.argv[2])).images, config, strategy, 32, 8, 1)
    trainer = create_trainer(config, strategy)

    def train_steps(state, start, stop):
        trainer.load_state(False, *state)
        trainer.fit(pipeline.build_batches(plan.select_steps(start, stop)), 0.01)
        return trainer.read_state()

    initial = trainer.model.sample_initial_weights(rng), {"loss_scale": np.float32(2**8)}
    uninterrupted, first_update = train_steps(initial, 0, 4), train_steps(initial, 0, 2)
    resumed = train_steps(train_steps(first_update, 2, 3), 3, 4)
    assert uninterrupted[1]["steps"] == 4
    for actual, expected in zip(resumed, uninterrupted, strict=True):
        np.testing.assert_equal(actual, expected)
    for key, weight in first_update[0].items():
        np.testing.assert_allclose(first_update[1][f"ema/{key}"], (2 * initial[0][key] + 9 * weight) / 11, 1e-5, 1e-6)
    if config.optimizer == "sgd":  # the momentum is now the clipped gradient
        squares = [np.sum(value**2) for key, value in first_update[1].items() if key.startswith("mean/")]
        np.testing.assert_allclose(np.sqrt(sum(squares)), config.clip_norm, rtol=1e-3)


assert strategy.replicas == 2
register_tiny_backbones()
for model in CASES:
    check_model(model)
