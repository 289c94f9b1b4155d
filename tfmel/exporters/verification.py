"""Checking an export against the run's own Keras networks, on generated images."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from tfmel.datasets.metadata_encoder import MISSING
from tfmel.datasets.synthetic import generate_lesion
from tfmel.distribute.devices import DeviceStrategy
from tfmel.exporters.formats import FORMATS, NetworkWriter
from tfmel.imaging.preprocessing import preprocess_image
from tfmel.inference.engines import create_keras_loader, read_fold_weights
from tfmel.inference.host_engine import HostEngine
from tfmel.inference.image_batch import MemoryImages
from tfmel.inference.runtimes import MODEL_FILES, RUNTIMES
from tfmel.inference.views import ViewSampler
from tfmel.pipeline.decoding import decode_image

TEST_IMAGE_COUNT = 4


class NetworkVerifier:
    """Holds the scores that tfmel's layers give for one view, to compare the files of `writer` with."""

    def __init__(self, writer: NetworkWriter, strategy: DeviceStrategy) -> None:
        rng, network = np.random.default_rng(0), writer.network
        self.network = network = replace(network, views=ViewSampler(1, None, 0), statistics=None)
        lesions = [generate_lesion(rng, index % 2 == 1, network.size) for index in range(TEST_IMAGE_COUNT)]
        self.images = MemoryImages(preprocess_image(lesion, network.size).jpeg for lesion in lesions)
        self.inputs = {"pixels": np.array([decode_image(jpeg, network.size) for jpeg in self.images], "float32")}
        if network.encoder is not None:
            means = np.abs(read_fold_weights(network, network.folds[0])["metadata.mean"])
            values = means * rng.uniform(0.9, 1.1, (TEST_IMAGE_COUNT, len(means)))
            self.inputs["metadata"] = np.where(rng.random(values.shape) < 0.3, MISSING, values).astype("float32")
        config_values = writer.manifest.config_values | {"predict_precision": "float32"}
        loader = create_keras_loader(network, replace(writer.manifest, config_values=config_values), strategy)
        self.expected = self.score_folds(HostEngine(network, loader))

    def score_folds(self, engine: HostEngine) -> np.ndarray:
        probabilities = engine.score_folds(self.images, self.inputs.get("metadata"))
        return self.network.combine_folds(probabilities, self.images).fold_scores

    def measure_difference(self, format_name: str, directory: Path) -> float:
        """Return the largest error of each fold and of their mean, as `directory` holds them in `format_name`."""
        fold_scores = self.score_folds(HostEngine(self.network, RUNTIMES[format_name](directory)))
        mean = FORMATS[format_name].run_mean(directory / MODEL_FILES[format_name], self.inputs)
        errors = np.append(fold_scores - self.expected, mean.ravel() - self.expected.mean(axis=0).ravel())
        return float(np.abs(errors).max())
