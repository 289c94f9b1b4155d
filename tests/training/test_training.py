"""The loop's decisions, and what a run writes and predicts."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
import yaml
from helpers import SMALL_CONFIG, assert_same_scores, generate_noise_batch, read_image_index, read_scores
from sklearn.metrics import roc_auc_score

import tfmel
from tfmel.artifacts.checkpoint import TrainingProgress
from tfmel.artifacts.run import RunDirectory
from tfmel.config.loading import load_config
from tfmel.metrics.auc import compute_auc
from tfmel.training.epoch_policy import EpochPolicy


def simulate_epochs(aucs, **settings):
    policy, progress, learning_rates = EpochPolicy(load_config("published", settings)), TrainingProgress(), []
    for score in aucs:
        if not policy.is_finished(progress):
            learning_rates.append(policy.get_learning_rate(progress))
            policy.end_epoch(progress, score)
    return learning_rates, progress


def test_epoch_policy_reduces_lr_after_three_unfrozen_epochs_without_gain():
    learning_rates, progress = simulate_epochs(
        [0.9, 0.8, 0.8, 0.85, 0.91, 0.91, 0.910001, 0.9, 0.9, 0.9, 0.9, 0.9, 0.9]
    )
    assert learning_rates == pytest.approx([1e-3] * 3 + [1e-4] * 5 + [2e-5] * 3 + [4e-6])
    assert (progress.best_epoch, progress.stopped_early) == (6, True)


def test_epoch_policy_counts_early_stopping_from_unfreezing():
    assert len(simulate_epochs([0.9] + [0.8] * 19)[0]) == 8


@pytest.mark.parametrize("seed", range(5))
def test_compute_auc_matches_scikit_learn_with_ties(seed):
    rng = np.random.default_rng(seed)
    targets = rng.random(3000) < 0.02
    predictions = (rng.random(3000) + 0.3 * targets).round(1 + seed)
    assert compute_auc(targets, predictions) == pytest.approx(roc_auc_score(targets, predictions), abs=1e-12)


def find_updated_weights(trainer, frozen, schedule=(0, 0)):
    rng = np.random.default_rng(0)
    batch, before = generate_noise_batch(rng), trainer.model.sample_initial_weights(rng)
    trainer.load_state(frozen, before, {})
    assert trainer.fit((batch for _ in range(2)), 1e-2, schedule).step_count == 2
    return {key for key, value in trainer.read_state()[0].items() if not np.array_equal(value, before[key])}


def test_trainer_updates_the_expected_weights_in_each_phase(get_trainer):
    trainer = get_trainer()
    all_keys = {key for key in trainer.model.get_named_weights() if not key.startswith("pixels")}
    head_and_statistics = {key for key in all_keys if "running" in key or "classifier" in key}
    assert find_updated_weights(trainer, frozen=True) == head_and_statistics
    assert find_updated_weights(trainer, frozen=False) == all_keys
    assert find_updated_weights(trainer, frozen=True) == head_and_statistics


def test_freeze_batch_norm_updates_every_weight_but_the_statistics(get_trainer):
    trainer = get_trainer(freeze_batch_norm=True)
    expected = {
        key for key in trainer.model.get_named_weights() if not key.startswith("pixels") and "running" not in key
    }
    assert find_updated_weights(trainer, frozen=False) == expected


def test_trainer_keeps_fixed_stages_and_follows_the_one_cycle_schedule(get_trainer):
    trainer = get_trainer(fixed_stages=1, schedule="one-cycle")
    from tfmel.training.optimizer import compute_one_cycle_factor

    keys = trainer.model.get_named_weights().keys()
    unchanged_keys = keys - find_updated_weights(trainer, frozen=False, schedule=(0, 20))
    assert unchanged_keys == {key for key in keys if key.startswith(("pixels", "conv_stem", "bn1", "blocks.0"))}
    assert float(trainer.optimizer.outermost.learning_rate) == pytest.approx(1e-2 * (0.04 + 0.96 * 0.75))
    assert [float(compute_one_cycle_factor(np.float32(done))) for done in (0, 0.15, 0.575, 1)] == pytest.approx(
        [0.04, 1, 0.5, 0], abs=1e-6
    )


def test_train_writes_oof_summary_submission_and_history(reference, records, source):
    index, oof = read_image_index(records), pd.read_csv(reference / "oof.csv")
    assert list(oof) == ["image_name", "target", "pred", "fold"]
    assert sorted(oof.image_name) == sorted(index.index[index.fold.isin([0, 1])])
    assert (
        oof[["target", "fold"]].to_numpy().tolist() == index.loc[oof.image_name, ["target", "fold"]].to_numpy().tolist()
    )
    summary = json.loads((reference / "summary.json").read_text())
    assert summary["auc"] == pytest.approx(roc_auc_score(oof.target, oof.pred))
    assert (summary["state"], summary["folds_held"], summary["folds_missing"]) == ("partial", [0, 1], [2])

    submission = read_scores(reference / "submission.csv")
    assert list(submission.index) == list(pd.read_csv(source / "test.csv").image_name)
    np.testing.assert_allclose(submission, sum(read_scores(reference / f"fold{k}/submission.csv") for k in (0, 1)) / 2)
    assert list(pd.read_csv(reference / "fold0/history.csv").phase) == ["frozen"] + ["unfrozen"] * 3


def test_tensorboard_reads_the_history(reference):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    logged = EventAccumulator(str(reference / "fold0/tensorboard")).Reload().Scalars("val_auc")
    assert [event.value for event in logged] == pytest.approx(
        list(pd.read_csv(reference / "fold0/history.csv").val_auc)
    )


def test_train_predicts_and_unfreezes_from_the_best_weights(records, tmp_path, monkeypatch, reuse_models):
    falling = iter([0.9, 0.8, 0.7])
    monkeypatch.setattr("tfmel.training.fold_loop.compute_auc_if_defined", lambda *_: next(falling, 0.9))
    monkeypatch.setattr("tfmel.training.cross_validator.compute_metric", lambda *_: 0.5)  # keeps the first epoch
    settings = {"config": "demo", "fold": 0, "set": SMALL_CONFIG | {"freeze_epochs": 2, "lr": 1e-12}}
    assert tfmel.train(records, tmp_path / "long", **settings, epochs=3)["folds"]["0"]["best_epoch"] == 1
    tfmel.train(records, tmp_path / "short", **settings, epochs=1)
    assert_same_scores(tmp_path / "long", tmp_path / "short", 1e-7)
    state = RunDirectory(tmp_path / "long").get_fold(0).read_checkpoint()
    np.testing.assert_allclose(state.weights["classifier.weight"], state.best["classifier.weight"], atol=1e-8)


def test_train_reproduces_a_fold_from_config_yaml(reference, records, tmp_path):
    assert yaml.safe_load((reference / "config.yaml").read_text())["size"] == 32
    tfmel.train(records, tmp_path / "again", config=reference / "config.yaml", fold=1)
    assert_same_scores(tmp_path / "again", reference / "fold1", 1e-6)


def test_train_adjusts_probabilities_to_the_prevalence(tmp_path):
    from tfmel.datasets.synthetic import generate_dataset

    # Labels that the images are independent of: the expected score for each image is the prevalence.
    table = pd.read_csv(generate_dataset(tmp_path / "set", 600, 0, size=32) / "train.csv")[["image_name"]]
    table.assign(target=(np.arange(600) % 10 == 0).astype(int)).to_csv(tmp_path / "set/train.csv", index=False)
    tfmel.train(
        tfmel.pack(tmp_path / "set", tmp_path / "records", size=32), tmp_path / "run", config="demo", fold=0, epochs=1
    )
    assert read_scores(tmp_path / "run/oof.csv").mean() == pytest.approx(0.1, abs=0.03)


def test_train_stops_on_a_non_finite_loss_and_leaves_the_directory_reusable(records, tmp_path):
    with pytest.raises(tfmel.UserError, match=r"loss is not finite.*lower lr"):
        tfmel.train(records, tmp_path, config="demo", fold=0, lr=1e30, batch_size=8)
    assert not (tmp_path / "oof.csv").exists()
    assert tfmel.train(records, tmp_path, config="demo", fold=1, epochs=1)["folds_held"] == [1]


def test_predict_reproduces_the_submission_from_files_and_from_records(
    reference, source, records, tmp_path, reuse_models
):
    submission = read_scores(reference / "submission.csv")
    for inputs in (source / "jpeg/test", records):
        tfmel.predict(reference, inputs, tmp_path / "scores.csv")
        predicted = read_scores(tmp_path / "scores.csv")
        assert len(predicted) == len(submission)
        np.testing.assert_allclose(predicted[submission.index], submission, atol=1e-6)
    shutil.copy(source / f"jpeg/test/{submission.index[5]}.jpg", tmp_path / "renamed.JPG")
    single_image = tfmel.predict(reference, tmp_path / "renamed.JPG")
    assert list(single_image.image_name) == ["renamed"] and single_image.target[0] == pytest.approx(
        submission.iloc[5], abs=1e-6
    )


def test_predict_lists_every_unreadable_image(reference, tmp_path):
    for name in ("a.jpg", "b.png"):
        (tmp_path / name).write_text("not an image")
    with pytest.raises(tfmel.UserError, match=r"(?s)a\.jpg.*b\.png"):
        tfmel.predict(reference, tmp_path)
