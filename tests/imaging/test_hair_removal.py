import numpy as np
import pytest
from helpers import SMALL_CONFIG, generate_image, read_scores
from PIL import ImageDraw
from scipy import ndimage

import tfmel
from tfmel.imaging.hair_removal import (
    HAIR_REMOVAL_METHODS,
    compute_blackhat_response,
    compute_hair_mask,
    extract_sparse_component,
    remove_image_hair,
)
from tfmel.splits.indexing import open_records


@pytest.mark.parametrize("method", HAIR_REMOVAL_METHODS)
@pytest.mark.parametrize("side", [101, 192])
def test_remove_image_hair_removes_hair_and_preserves_lesion(method, side):
    clean = generate_image(0, side)
    hairy = clean.copy()
    for ends in ((0, 0.2, 1, 0.7), (0.8, 0, 0.3, 1)):
        ImageDraw.Draw(hairy).line([side * end for end in ends], (40, 30, 25), side // 96)

    def compute_mse(pixels):
        return np.mean((np.asarray(pixels, float) - np.asarray(clean)) ** 2)

    assert compute_mse(remove_image_hair(np.asarray(hairy), method)) < compute_mse(hairy) / 10
    assert compute_mse(remove_image_hair(np.asarray(clean), method)) < compute_mse(hairy) / 20
    assert not remove_image_hair(np.zeros((16, 16, 3), "uint8"), method).any()


@pytest.mark.parametrize(("side", "window_size", "density"), [(64, 3, 0), (101, 3, 0.2), (256, 7, 0.35), (90, 3, 0.6)])
def test_morphology_equals_scipy(side, window_size, density):
    grey = np.random.default_rng(side).random((side, side), "float32")
    np.testing.assert_array_equal(compute_blackhat_response(grey), ndimage.black_tophat(grey, window_size))
    components, _ = ndimage.label(grey < density, np.ones((3, 3)))
    diagonals = [np.hypot(*(axis.stop - axis.start for axis in box)) for box in ndimage.find_objects(components)]
    expected = ndimage.binary_dilation((np.array([0, *diagonals]) > side / 10)[components])
    np.testing.assert_array_equal(compute_hair_mask(255.0 * (grey < density)), expected)


def test_extract_sparse_component_recovers_sparse_matrix():
    rng = np.random.default_rng(0)
    expected = (rng.random((2000, 64)) < 0.03) * 50.0
    actual = extract_sparse_component(
        (rng.normal(0, 5, (2000, 2)) @ rng.normal(size=(2, 64)) + expected).astype("float32")
    )
    assert np.abs(actual - expected).mean() < 0.1


def test_predict_repeats_hair_removal_and_train_rejects_mixed_records(records, tmp_path, reuse_models):
    from tfmel.datasets.synthetic import generate_dataset

    source = generate_dataset(tmp_path / "set", 48, 4, size=32, seed=3)
    for path in source.glob("jpeg/test/*.jpg"):
        ImageDraw.Draw(image := generate_image(int(path.stem[-1]), 32)).line((0, 3, 31, 9), "black")
        image.save(path, quality=95)
    processed, plain = (
        tfmel.pack(source, tmp_path / str(method), size=32, folds=2, remove_hair=method)
        for method in ("blackhat", None)
    )
    assert np.array_equal(open_records(processed).perceptual_hashes, open_records(plain).perceptual_hashes)
    assert open_records(processed).images.read(50) != open_records(plain).images.read(50)
    tfmel.train(processed, tmp_path / "run", config="demo", fold=0, set=SMALL_CONFIG)
    submission = read_scores(tmp_path / "run/submission.csv")
    predicted = tfmel.predict(tmp_path / "run", source / "jpeg/test").set_index("image_name").target
    np.testing.assert_allclose(predicted[submission.index], submission, atol=1e-5)
    with pytest.raises(tfmel.UserError, match="differ in --remove-hair"):
        tfmel.train(records, tmp_path / "mixed", config="demo", external=processed)
