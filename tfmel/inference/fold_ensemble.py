"""A run's folds, loaded in turn into one compiled predictor, over one set of stored images."""

from collections.abc import Iterator

import numpy as np

from tfmel.artifacts.fold import FoldManifest
from tfmel.artifacts.run import RunDirectory
from tfmel.distribute.devices import DeviceStrategy
from tfmel.distribute.memory import handle_memory_errors
from tfmel.distribute.pipeline_selection import create_pipeline
from tfmel.inference.image_scorer import ImageScorer
from tfmel.inference.predictor import compute_scoring_batch_size, create_predictor
from tfmel.inference.scorers import NetworkScorer
from tfmel.inference.scores import RunScores
from tfmel.records.locations import ImageLocations
from tfmel.utils.logs import logger
from tfmel.utils.progress import track_progress


class FoldEnsemble:
    """Scores `images`, each with a row of `metadata`, with the folds of `network`, whose config `manifest` has."""

    def __init__(
        self,
        network: NetworkScorer,
        manifest: FoldManifest,
        images: ImageLocations,
        metadata: np.ndarray | None,
        strategy: DeviceStrategy,
    ) -> None:
        # The pipeline that suited the training machine may not exist on this one.
        config = manifest.config.model_copy(update={"augment_on": "auto", "resident": "auto"})
        size, training_batch_size = network.size, manifest.config_values["batch_size"]
        logger.info(strategy.describe(config.predict_precision))
        self.network, self.images, self.view_count = network, images, config.views * len(images)
        predictor = create_predictor(config, strategy, manifest.schema)
        activation_count = predictor.model.networks[0].count_activations(size)
        self.scorer = ImageScorer(
            config,
            predictor,
            create_pipeline(images, config, strategy, size, training_batch_size, activation_count),
            compute_scoring_batch_size(strategy, training_batch_size, size, self.view_count),
            metadata,
        )
        self.scorer.precompile()

    def load_each_fold(self, folds: list[int]) -> Iterator[int]:
        for fold in folds:
            self.scorer.predictor.load_weights(RunDirectory(self.network.directory).get_fold(fold).read_best_weights())
            yield fold

    def score_folds(self) -> np.ndarray:
        """Return the result of `Engine.score_folds`."""
        folds, rows = self.network.folds, np.arange(len(self.images))
        with (
            track_progress("Predicting", self.view_count * len(folds)) as advance,
            handle_memory_errors(self.scorer.batch_size, self.network.size),
        ):
            return np.stack([self.scorer.score_images(rows, fold, advance) for fold in self.load_each_fold(folds)])

    def predict(self) -> RunScores:
        """Return each image's score, averaged over test-time views and folds."""
        return self.network.combine_folds(self.score_folds(), self.images)

    def embed(self, fold: int) -> np.ndarray:
        """Return each image's embedding in the network of `fold`."""
        next(self.load_each_fold([fold]))
        with handle_memory_errors(self.scorer.batch_size, self.network.size):
            return self.scorer.embed_images(np.arange(len(self.images)))

    def explain(self, rows: np.ndarray) -> np.ndarray:
        """Return the Grad-CAM heatmap of each of `rows`, averaged over folds."""
        with handle_memory_errors(self.scorer.batch_size, self.network.size):
            return np.mean([self.scorer.explain_images(rows) for _ in self.load_each_fold(self.network.folds)], axis=0)
