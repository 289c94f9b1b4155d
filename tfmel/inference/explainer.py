"""Grad-CAM for a run or a blend. It needs gradients, so it always runs in Keras."""

from collections.abc import Mapping

import numpy as np

from tfmel.artifacts.fold import FoldManifest
from tfmel.config.task import POSITIVE
from tfmel.distribute.devices import DeviceStrategy
from tfmel.inference.engines import read_fold_weights
from tfmel.inference.keras_network import KerasNetwork
from tfmel.inference.scorers import NetworkScorer, Scorer, ScoringInputs
from tfmel.pipeline.decoding import decode_image


class Explainer:
    """Holds every fold of every network of `scorer`, whose configs `manifests` has. Threads may share it."""

    def __init__(
        self, scorer: Scorer, manifests: Mapping[NetworkScorer, FoldManifest], strategy: DeviceStrategy
    ) -> None:
        self.members = []
        for network, weight in scorer.compute_network_weights().items():
            model = KerasNetwork(manifests[network], strategy, batch_size=1)
            fold_weights = [model.upload_weights(read_fold_weights(network, fold)) for fold in network.folds]
            model.precompile_explain(fold_weights[0], network.input_shapes)
            self.members.append((network, weight, model, fold_weights))

    def explain(self, inputs: ScoringInputs, classes: np.ndarray | int = POSITIVE) -> np.ndarray:
        """Return the heatmap of each image for its class in `classes`, averaged over folds and members."""
        heatmaps = []
        for network, weight, model, fold_weights in self.members:
            images = inputs.images[network.preprocessing]
            pixels = [decode_image(images.read(row), network.size) for row in range(len(images))]
            batch = {"pixels": np.array(pixels, "float32"), "classes": np.full(len(images), classes, "int32")}
            if (metadata := network.encode_metadata(inputs.table)) is not None:
                batch["metadata"] = metadata
            heatmaps.append(weight * np.mean([model.explain(weights, batch) for weights in fold_weights], axis=0))
        return np.sum(heatmaps, axis=0)
