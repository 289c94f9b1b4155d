import io

import numpy as np
import pytest
from helpers import SMALL_CONFIG, generate_image, snapshot_files
from PIL import Image
from scipy.spatial.distance import cdist
from sklearn.datasets import load_sample_images

import tfmel
from tfmel.artifacts.run import STATISTICS_FILE, RunDirectory
from tfmel.imaging.preprocessing import preprocess_image
from tfmel.inference.ood import OOD_THRESHOLD, FeatureStatistics, compute_image_features
from tfmel.training.ood_fitting import fit_feature_statistics, sample_reference_rows


def test_run_statistics_flag_photographs_blank_frames_and_noise_but_not_lesions(reference):
    statistics = FeatureStatistics.from_arrays(RunDirectory(reference).read_feature_statistics())

    def flag_images(images):
        return statistics.score_images(preprocess_image(image, 32).jpeg for image in images) > OOD_THRESHOLD

    arrays = [*load_sample_images().images, np.random.default_rng(0).integers(256, size=(48, 48, 3), dtype="uint8")]
    blanks = [Image.new("RGB", (48, 48), colour) for colour in ("black", "white", (224, 172, 150))]
    assert flag_images([*map(Image.fromarray, arrays), *blanks]).all()
    assert flag_images(generate_image(seed) for seed in range(1000, 1200)).mean() <= 0.02


def test_threshold_holds_for_unseen_patients_whose_images_are_correlated():
    rng = np.random.default_rng(0)
    features = np.repeat(rng.normal(size=(2200, 10)), 10, axis=0) + rng.normal(0, 0.1, (22_000, 10))
    statistics = fit_feature_statistics(features[:2000], np.arange(2000) // 10)
    scores = statistics.score_features(features[2000:])
    assert 0.001 < np.mean(scores > OOD_THRESHOLD) < 0.03
    expected = cdist((features[2000:] - statistics.mean) @ statistics.whitening, statistics.centres).min(axis=1)
    np.testing.assert_allclose(scores, expected)


def test_identical_greyscale_images_give_finite_scores():
    buffer = io.BytesIO()
    Image.new("L", (20, 20), 90).save(buffer, "JPEG")
    features = compute_image_features([buffer.getvalue()] * 8)
    scores = fit_feature_statistics(features, np.arange(8)).score_features(features + np.eye(8, 1))
    assert list(scores > OOD_THRESHOLD) == [True] + [False] * 7


def test_reference_rows_hold_every_image_of_a_rare_class():
    targets = (np.arange(30_000) % 60 == 0).astype(int)
    rows = sample_reference_rows(targets)
    assert len(set(rows)) == 2048 and targets[rows].sum() == 500


def test_repeating_train_restores_the_statistics_and_no_other_file(records, run):
    expected, expected_arrays = snapshot_files(run), RunDirectory(run).read_feature_statistics()
    (run / STATISTICS_FILE).write_bytes(b"damaged")
    with pytest.raises(tfmel.UserError, match="Delete it"):
        RunDirectory(run).read_feature_statistics()
    (run / STATISTICS_FILE).unlink()
    tfmel.train(records, run, config="demo", fold=[0, 1], set=SMALL_CONFIG)
    actual = snapshot_files(run)
    del actual[run / STATISTICS_FILE], expected[run / STATISTICS_FILE]
    assert actual == expected
    np.testing.assert_equal(RunDirectory(run).read_feature_statistics(), expected_arrays)
