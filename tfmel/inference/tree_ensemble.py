"""Evaluating an XGBoost JSON model in NumPy, so that predicting needs no XGBoost."""

import json

import numpy as np

from tfmel.metrics.probabilities import logit, sigmoid

NODES_PER_BLOCK = 2**18  # rows times trees


class TreeEnsemble:
    """A `binary:logistic` or `multi:softprob` model with numeric splits. The nodes of all trees share flat arrays."""

    def __init__(self, model_json: bytes) -> None:
        learner = json.loads(model_json)["learner"]
        model, parameters = learner["gradient_booster"]["model"], learner["learner_model_param"]
        self.attributes: dict[str, str] = learner["attributes"]
        self.is_multiclass = learner["objective"]["name"] != "binary:logistic"
        base_score = np.atleast_1d(json.loads(parameters["base_score"]))
        self.base_margin = base_score if self.is_multiclass else logit(base_score)
        self.class_indicators = np.eye(max(1, int(parameters["num_class"])))[model["tree_info"]]

        def concatenate(key: str) -> np.ndarray:
            return np.concatenate([tree[key] for tree in model["trees"]])

        node_counts = [len(tree["left_children"]) for tree in model["trees"]]
        self.roots = np.cumsum([0, *node_counts[:-1]])
        children = np.stack([concatenate("right_children"), concatenate("left_children")])
        self.is_leaf = children[0] < 0
        # A leaf is its own child, so all trees take the same number of steps.
        self.children = np.where(self.is_leaf, np.arange(sum(node_counts)), children + self.roots.repeat(node_counts))
        self.max_step_count = max(node_counts)
        self.features = np.where(self.is_leaf, 0, concatenate("split_indices"))
        self.is_missing_left = concatenate("default_left").astype(bool)
        self.values = concatenate("split_conditions").astype("float32")  # a split's threshold, or a leaf's margin

    def compute_margins(self, features: np.ndarray) -> np.ndarray:
        """Return the sum of the leaves of each class, for each row of the float32 `features`."""
        nodes = np.tile(self.roots, (len(features), 1))
        for _ in range(self.max_step_count):
            if self.is_leaf[nodes].all():
                break
            values = np.take_along_axis(features, self.features[nodes], axis=1)
            is_left = np.where(np.isnan(values), self.is_missing_left[nodes], values < self.values[nodes])
            nodes = self.children[is_left.astype(int), nodes]
        return self.values[nodes] @ self.class_indicators

    def predict(self, features: np.ndarray, base_margin: np.ndarray | None = None) -> np.ndarray:
        """Return the probabilities of `features`. `base_margin` replaces the model's own, as in XGBoost."""
        blocks = np.array_split(features, len(features) * len(self.roots) // NODES_PER_BLOCK + 1)
        margins = np.concatenate([self.compute_margins(block) for block in blocks])
        margins += self.base_margin if base_margin is None else base_margin.reshape(margins.shape)
        if self.is_multiclass:
            return np.exp(margins - np.logaddexp.reduce(margins, axis=1, keepdims=True))
        return sigmoid(margins[:, 0])
