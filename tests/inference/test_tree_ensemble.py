import numpy as np
import pytest

from tfmel.inference.tree_ensemble import TreeEnsemble


@pytest.mark.parametrize("class_count", [2, 4])
@pytest.mark.parametrize("has_base_margin", [False, True])
def test_tree_ensemble_equals_xgboost(class_count, has_base_margin):
    xgboost, rng = pytest.importorskip("xgboost"), np.random.default_rng(0)
    features = rng.integers(0, 9, (400, 5)).astype("float32") / 7  # many values equal a threshold
    targets = ((3 * features[:, 0] ** 3 + features[:, 1] * rng.random(400)).astype(int)).clip(0, class_count - 1)
    features[rng.random(features.shape) < 0.2] = np.nan
    objective = {"objective": "multi:softprob", "num_class": 4} if class_count > 2 else {"objective": "binary:logistic"}
    margin = rng.normal(size=(400, 4) if class_count > 2 else 400) if has_base_margin else None
    matrix = xgboost.DMatrix(features, targets, base_margin=margin, nthread=1)
    booster = xgboost.train(objective | {"max_depth": 4, "gamma": 0.5, "nthread": 1}, matrix, 12)
    actual = TreeEnsemble(bytes(booster.save_raw("json"))).predict(features, margin)
    np.testing.assert_allclose(actual, booster.predict(matrix), atol=1e-6)
