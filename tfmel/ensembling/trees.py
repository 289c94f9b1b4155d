"""The tabular model: gradient-boosted trees on an image's metadata, which may correct other runs' scores."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np

from tfmel.config.tabular import TabularConfig
from tfmel.config.task import Task
from tfmel.datasets.metadata_encoder import MetadataEncoder
from tfmel.ensembling.blending import fit_logistic_regression
from tfmel.ensembling.tree_inputs import TreeInputs
from tfmel.records.columns import Columns
from tfmel.utils.errors import import_optional

MIN_ROW_COUNT_FOR_THREADS = 20_000  # with fewer, synchronising the threads takes longer than the work


def import_xgboost() -> Any:
    """Import XGBoost, or raise a UserError with the install command."""
    return import_optional("xgboost", "The tabular model")


def fit_trees(
    table: Columns, member_scores: Sequence[np.ndarray], encoder: MetadataEncoder, task: Task, config: TabularConfig
) -> bytes:
    """Fit the `target` of `table` and return the model as XGBoost JSON. Class weights replace oversampling."""
    targets = np.asarray(table["target"], int)
    counts = np.bincount(targets, minlength=len(task.classes)).clip(1)
    parameters = {"max_depth": config.depth, "eta": config.eta, "gamma": config.gamma, "seed": config.seed}
    parameters |= {"nthread": 1} if len(targets) < MIN_ROW_COUNT_FOR_THREADS else {}
    odds_ratio: float | list[float]
    if task.is_multiclass:
        class_weights = np.maximum(1.0, config.positive_ratio * counts.max() / counts)
        odds_ratio = (counts.max() / (class_weights * counts)).tolist()
        objective, weights = {"objective": "multi:softprob", "num_class": len(counts)}, class_weights[targets]
    else:
        positive_weight = max(1.0, float(config.positive_ratio * counts[0] / counts[1]))
        odds_ratio = 1 / positive_weight
        objective, weights = {"objective": "binary:logistic", "scale_pos_weight": positive_weight}, None
    inputs = TreeInputs(encoder, odds_ratio)
    if len(member_scores):
        member_weights, intercept = fit_logistic_regression(targets, np.stack(member_scores, axis=1))
        inputs = TreeInputs(encoder, odds_ratio, tuple(member_weights.tolist()), intercept)
    features, base_margin = inputs.build_features(table), inputs.compute_base_margin(member_scores)
    matrix = import_xgboost().DMatrix(features, targets, weight=weights, base_margin=base_margin)
    model = import_xgboost().train(parameters | objective, matrix, config.trees)
    model.set_attr(tfmel=json.dumps(inputs.to_stored()))
    return bytes(model.save_raw("json"))


def predict_trees(model_json: bytes, table: Columns, member_scores: Sequence[np.ndarray] = ()) -> np.ndarray:
    """Return the probabilities that `model_json` gives the rows of `table`, with the scores of its stacked runs."""
    model = import_xgboost().Booster(model_file=bytearray(model_json))
    inputs = TreeInputs.from_stored(json.loads(model.attr("tfmel")))
    features, base_margin = inputs.build_features(table), inputs.compute_base_margin(member_scores)
    return inputs.adjust_probabilities(model.inplace_predict(features, base_margin=base_margin))
