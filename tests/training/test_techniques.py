"""Losses, schedules, accumulation, averaging, mixing and the metadata head."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from helpers import ALL_TECHNIQUES, SMALL_CONFIG, assert_same_scores, generate_noise_batch, read_scores
from scipy.special import logit, softmax

import tfmel
from tfmel.artifacts.run import RunDirectory
from tfmel.config.loading import load_config
from tfmel.datasets.metadata import NETWORK_COLUMNS
from tfmel.distribute.devices import select_devices
from tfmel.pipeline.decoding import decode_images
from tfmel.splits.indexing import open_records
from tfmel.splits.pool import ImagePool
from tfmel.utils.interruption import StopController


@pytest.fixture(scope="module", autouse=True)
def backend():
    return select_devices().strategy


@pytest.mark.parametrize(("gamma", "smoothing", "weight"), [(0, 0, 1), (0, 0.1, 1), (2, 0, 1), (0.5, 0.1, 7)])
def test_cross_entropy_matches_keras(gamma, smoothing, weight):
    import keras

    from tfmel.training.loss import ConfiguredLoss, build_class_targets

    logits, labels = np.random.default_rng(0).normal(0, 2, (18, 9)).astype("float32"), np.arange(18) % 9
    expected = keras.losses.categorical_focal_crossentropy(np.eye(9)[labels], logits, 1.0, gamma, True, smoothing)
    actual = ConfiguredLoss(load_config("demo", {"focal_gamma": gamma})).call(
        build_class_targets(labels, 9, smoothing, weight), logits
    )
    np.testing.assert_allclose(actual, expected * np.where(labels == 1, weight, 1), rtol=1e-4)


@pytest.mark.parametrize(
    ("settings", "shares"),
    [
        ({"schedule": "cosine", "warmup_epochs": 1}, [0.1, (1 + 3**0.5 / 2) / 2, 0.5, (1 - 3**0.5 / 2) / 2]),
        ({"schedule": "cyclic", "cycle_epochs": 3}, [0.4, 1, 0.4, 0.4]),
    ],
)
def test_train_applies_the_schedule(settings, shares, records, tmp_path, get_trainer, reuse_models):
    settings = SMALL_CONFIG | settings | {"freeze_epochs": 0, "tta": 1}
    tfmel.train(records, tmp_path, config="demo", fold=0, set=settings)
    assert list(pd.read_csv(tmp_path / "fold0/history.csv").lr / 5e-3) == pytest.approx(shares, abs=1e-5)
    optimizer = get_trainer(**settings).optimizer.outermost
    assert float(optimizer.learning_rate) / 5e-3 == pytest.approx(0 if "warmup_epochs" in settings else 0.7, abs=1e-5)


def test_train_averages_weights_and_updates_batch_norm_statistics(records, tmp_path, get_trainer, reuse_models):
    settings, epoch_weights = (
        SMALL_CONFIG | {"augment": "none", "positive_share": None, "lr": 0.03, "average_from": 2, "tta": 1},
        [],
    )
    for epochs in (2, 3, 4):
        tfmel.train(records, tmp_path, config="demo", fold=0, set=settings, epochs=epochs)
        epoch_weights.append(RunDirectory(tmp_path).get_fold(0).read_checkpoint().weights)
    selected, mean = (
        RunDirectory(tmp_path).get_fold(0).read_best_weights(),
        {key: sum(end[key] for end in epoch_weights) / 3 for key in epoch_weights[0]},
    )
    for key in selected:
        assert "running" in key or np.allclose(selected[key], mean[key], atol=1e-6)

    pool, network = ImagePool(open_records(records), [], load_config("demo")), get_trainer().model
    pixels = decode_pool(pool)[pool.create_split(0).training]
    network.load_weights(mean | {key: 0 * value for key, value in mean.items() if "running" in key})
    network(pixels, training=True)  # one step moves the statistics a tenth of the way from zero
    true = 10 * network.read_weights()["bn2.running_mean"]
    assert np.abs(selected["bn2.running_mean"] - true).mean() < np.abs(mean["bn2.running_mean"] - true).mean() / 2


def test_ensemble_trains_members_independently_and_averages_logits(get_trainer, get_predictor):
    from tfmel.models.member_weights import merge_member_weights, split_member_weights

    rng = np.random.default_rng(0)
    starts, pixels = (
        [get_trainer().model.sample_initial_weights(rng) for _ in range(2)],
        generate_noise_batch(rng, 16)[0]["pixels"],
    )
    targets = np.eye(2, dtype="float32")[np.arange(16) // 2 % 2]

    def train_members(members, weights, rows):
        trainer, predictor = get_trainer(members=members), get_predictor(members=members)
        trainer.load_state(False, weights, {})
        trainer.fit((({"pixels": pixels[rows]}, targets[rows]) for _ in range(2)), 1e-3)
        predictor.load_weights(weights := trainer.read_state()[0])
        inputs = {"pixels": pixels[:8], "slots": np.arange(8, dtype="int32"), "explain": np.zeros(8, bool)}
        return weights, logit(predictor.score(((inputs,) for _ in range(1)), 8))

    joint_weights, expected = train_members(2, merge_member_weights(starts), slice(None))
    separate_weights, logits = zip(
        *(train_members(1, start, slice(k, None, 2)) for k, start in enumerate(starts)), strict=True
    )
    for member, single_image, start in zip(split_member_weights(joint_weights), separate_weights, starts, strict=True):
        mean_update = np.abs(single_image["conv_stem.weight"] - start["conv_stem.weight"]).mean()
        assert np.abs(member["conv_stem.weight"] - single_image["conv_stem.weight"]).mean() < 0.01 * mean_update
    np.testing.assert_allclose(expected, np.mean(logits, axis=0), atol=1e-3)
    assert np.abs(logits[0] - logits[1]).min() > 2e-3


def test_epoch_sampler_gives_each_member_its_own_permutation(records):
    pool, _, _, rows, _ = build_epoch(records, members=2, positive_share=None)
    first, second = rows[::2], rows[1::2]
    assert sorted(first) == sorted(second) == list(pool.create_split(0).training) and (first != second).mean() > 0.9


def test_cpu_covariance_gradient_matches_autodiff():
    from tfmel.models.cpu_kernels import CpuKernels
    from tfmel.models.kernels import Kernels
    from tfmel.utils.tensorflow_loader import tf

    rng, gradients = np.random.default_rng(0), []
    rows, to_rows, to_covariance = (tf.constant(rng.normal(1, 2, (count, 5)), "float32") for count in (40, 40, 5))
    for kernels in (CpuKernels(), Kernels()):
        with tf.GradientTape() as tape:
            tape.watch(rows)
            centred, _, covariance = kernels.compute_row_moments(rows)
        gradients.append(tape.gradient((centred, covariance), rows, (to_rows, to_covariance)))
    np.testing.assert_allclose(*gradients, atol=1e-5)


def test_apply_dropout_is_seeded_and_samples_reduce_variance():
    from tfmel.models.layers import apply_dropout

    ones, seed = np.ones((50, 400), "float32"), np.arange(0, 100, 2, dtype="int32")
    one, five = (np.asarray(apply_dropout(ones, 0.5, seed, samples)) for samples in (1, 5))
    assert (one.mean(), five.mean(), one.var(), five.var()) == pytest.approx((1, 1, 1, 0.2), abs=0.03)
    assert (
        np.array_equal(one, apply_dropout(ones, 0.5, seed))
        and abs(np.mean(one == apply_dropout(ones, 0.5, seed + 1)) - 0.5) < 0.02
    )
    assert np.mean(apply_dropout(ones, 0.3, seed) == 0) == pytest.approx(0.3, abs=0.02)


def decode_pool(pool):
    return decode_images(pool.images, np.arange(len(pool.table)), 32, len(pool.table)).reshape(-1, 32, 32, 3)


def build_epoch(records, **settings):
    from tfmel.pipeline.tf_data import TfDataPipeline
    from tfmel.training.epoch_sampler import EpochSampler

    pool = ImagePool(open_records(records), [], load_config("demo", settings | {"augment": "none"}))
    plan = EpochSampler(pool, pool.create_split(0), 16).plan_epoch(0)
    parts = [(inputs["pixels"], targets) for inputs, targets in TfDataPipeline(pool.images, 32).build_batches(plan)]
    pixels, targets = map(np.concatenate, zip(*parts, strict=True))
    return pool, decode_pool(pool).astype(float), pixels, plan.columns["rows"], targets


def test_mixup_mixes_pixels_and_targets_equally(records):
    pool, plain, pixels, rows, targets = build_epoch(records, mixup=1.0)
    partners = rows[np.arange(len(rows)) ^ 1]
    has_other_label = pool.targets[rows] != pool.targets[partners]
    shares = np.abs(targets[:, 1] - pool.targets[rows])[:, None, None, None]
    assert np.abs(plain[rows] + shares * (plain[partners] - plain[rows]) - pixels)[has_other_label].max() <= 0.51
    assert 0.15 < shares[has_other_label].mean() < 0.35 and np.allclose(targets.sum(1), 1)


def test_smote_interpolates_only_training_melanomas(records):
    pool, plain, pixels, rows, targets = build_epoch(records, smote=0.5)
    changed = (pixels != plain[rows]).any((1, 2, 3))
    assert targets[changed, 1].all() and 0.3 < changed[targets[:, 1] == 1].mean() < 0.7
    allowed = [row for row in pool.create_split(0).training if pool.targets[row]]
    for image, row in zip(pixels[changed], rows[changed], strict=True):
        mean_update, directions = (image - plain[row]).ravel(), (plain[allowed] - plain[row]).reshape(len(allowed), -1)
        shares = directions @ mean_update / np.maximum((directions**2).sum(1), 1)
        assert np.abs(shares[:, None] * directions - mean_update).max(1).min() < 1


@pytest.mark.parametrize(("share", "weight"), [(None, "balanced"), (0.25, 3.0)])
def test_odds_ratio_compensates_for_class_weights(records, share, weight):
    from tfmel.training.epoch_sampler import EpochSampler

    pool, *_, targets = build_epoch(records, positive_share=share, positive_weight=weight)
    assert targets[:, 1].sum() / targets[:, 0].sum() == pytest.approx(1)
    assert EpochSampler(pool, pool.create_split(0), 16).odds_ratio == pytest.approx(0.25 / 0.75)


def test_network_imputes_missing_metadata_with_the_training_mean(get_trainer):
    network, rng = get_trainer(**ALL_TECHNIQUES | {"members": 1}).model, np.random.default_rng(0)
    known = rng.random((8, len(NETWORK_COLUMNS)), "float32")
    network.load_weights(network.sample_initial_weights(rng) | {"metadata.mean": known[0], "metadata.scale": known[1]})
    pixels = generate_noise_batch(rng)[0]["pixels"]
    missing, mean_output, other = (softmax(network(pixels, x), 1) for x in (0 * known - 1, 0 * known + known[0], known))
    assert np.allclose(missing, mean_output) and not np.allclose(missing, other)


def test_metadata_is_fitted_on_training_folds_and_found_by_predict(
    all_techniques_run, records, source, tmp_path, reuse_models
):
    index = open_records(records).index
    age = (
        RunDirectory(all_techniques_run).get_fold(0).read_best_weights()["metadata.mean"][NETWORK_COLUMNS.index("age")]
        * 90
    )
    assert age == pytest.approx(index.age_approx[index.fold.isin([1, 2])].mean())

    submission = read_scores(all_techniques_run / "submission.csv")
    name = submission.index[3]
    (single_image := tmp_path / "a/b/c" / f"{name}.jpg").parent.mkdir(parents=True)
    single_image.write_bytes((source / f"jpeg/test/{name}.jpg").read_bytes())
    assert tfmel.predict(all_techniques_run, [single_image, source / "test.csv"]).target[0] == pytest.approx(
        submission[name], abs=1e-6
    )
    assert 1e-6 < abs(tfmel.predict(all_techniques_run, single_image).target[0] - submission[name]) < 0.5


def test_train_resumes_exactly_with_all_techniques(all_techniques_run, records, tmp_path, monkeypatch, reuse_models):
    for steps in (5, 9, 12, 30, 10**6):  # mid-accumulation in both phases, then while measuring the statistics
        polls = iter(range(steps))
        monkeypatch.setattr(StopController, "is_stop_requested", lambda _, polls=polls: next(polls, None) is None)
        summary = tfmel.train(records, tmp_path, config="demo", fold=0, set=ALL_TECHNIQUES)
        assert bool(summary["folds_held"]) == (steps > 30)
    assert_same_scores(tmp_path, all_techniques_run, 1e-6)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"model": "alexnet"}, "at least 63, not 32"),
        ({"all_data": True}, "nothing to validate on"),
        ({"average_from": 9}, "from 1 to 4"),
        ({"dropout_samples": 5}, "dropout above 0"),
        ({"resident": True, "augment_on": "host"}, "augment_on=auto"),
        ({"resident": True}, "--backend jax"),
        ({"accumulate": 50}, "3 batches"),
        ({"hold_out": 0}, "no fold 0"),
    ],
)
def test_train_rejects_infeasible_configs_before_writing(settings, cause, records, tmp_path):
    with pytest.raises(tfmel.UserError, match=cause):
        tfmel.train(records, tmp_path / "run", config="demo", fold=0, set=settings)
    assert not (tmp_path / "run").exists()


def test_image_pool_rejects_metadata_setting_without_metadata(records):
    opened = open_records(records)
    without_metadata = replace(
        opened, index=opened.index.assign(sex="", age_approx=np.nan, anatom_site_general_challenge="")
    )
    with pytest.raises(tfmel.UserError, match="no sex, age or site"):
        ImagePool(without_metadata, [], load_config("winner"))


def test_diagnosis_target_scores_the_positive_class_of_a_custom_target_column(records):
    opened = open_records(records)
    inverted = replace(opened, index=opened.index.assign(target=1 - opened.index.target))
    pool = ImagePool(inverted, [], load_config("demo", {"target": "diagnosis"}))
    assert np.array_equal(pool.labels == 1, pool.targets == 1) and pool.targets.sum() == 108


@pytest.mark.parametrize(("max_oversampling", "expected_share"), [(2, 0.5), (6, 0.75), (None, 0.75)])
def test_max_oversampling_limits_the_sampled_share(records, max_oversampling, expected_share):
    from tfmel.training.epoch_sampler import EpochSampler

    config = load_config("demo", {"positive_share": 0.75, "max_oversampling": max_oversampling})
    pool = ImagePool(open_records(records), [], config)
    sampler = EpochSampler(pool, pool.create_split(0), 16)
    assert pool.targets[sampler.plan_epoch(0).columns["rows"]].mean() == sampler.sampled_prevalence == expected_share
