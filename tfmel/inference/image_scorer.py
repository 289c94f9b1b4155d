"""Scoring stored images with test-time augmentation, identically in `train` and `predict`."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from tfmel.augmentation.policies import AugmentationPolicy
from tfmel.config.schema import TrainConfig
from tfmel.inference.predictor import Predictor
from tfmel.inference.views import compute_view_seeds
from tfmel.pipeline.input_pipeline import InputPipeline
from tfmel.pipeline.plans import BatchPlan, plan_scoring


@dataclass(frozen=True)
class ImageScorer:
    """A predictor over the images of one pipeline. `metadata` has one row per image."""

    config: TrainConfig
    predictor: Predictor
    pipeline: InputPipeline
    batch_size: int
    metadata: np.ndarray | None = None

    def precompile(self) -> None:
        """Start compiling the scoring step, and the pipeline's programs for views and for plain images."""
        rows = np.zeros(1, int)
        self.predictor.precompile(self.pipeline.precompile(self.plan_plain(rows)))
        self.pipeline.precompile(self.plan_views(rows, fold=0))

    def plan_plain(self, rows: np.ndarray, explain: bool = False) -> BatchPlan:
        return plan_scoring(rows, self.batch_size, metadata=self.metadata, explain=explain)

    def plan_views(self, rows: np.ndarray, fold: int) -> BatchPlan:
        view_count = self.config.views
        if view_count == 1 or self.config.tta_views == "dihedral":
            return plan_scoring(rows, self.batch_size, view_count, metadata=self.metadata)
        seeds = compute_view_seeds(self.config.seed, fold, self.pipeline.get_content_hashes(rows), view_count)
        policy = AugmentationPolicy(self.config.augment)
        return plan_scoring(rows, self.batch_size, view_count, policy=policy, seeds=seeds, metadata=self.metadata)

    def split_passes(self, image_count: int, view_count: int = 1) -> list[np.ndarray]:
        """Split `range(image_count)` into parts whose outputs fit in memory."""
        return np.array_split(np.arange(image_count), -(-image_count * view_count // self.predictor.max_views_per_pass))

    def score_images(
        self,
        rows: np.ndarray,
        fold: int | None,
        advance: Callable[[int], object],
        should_stop: Callable[[], bool] | None = None,
    ) -> np.ndarray:
        """Return the score of each of `rows`, or NaN if stopped before it.

        Args:
            rows: Image indices.
            fold: Seeds the test-time views. With None, the plain images are scored.
            advance: Takes the number of views just scored.
            should_stop: Polled between dispatches.
        """
        view_count = 1 if fold is None else self.config.views
        scores = np.full((len(rows), *self.predictor.task.score_shape), np.nan)
        for part in self.split_passes(len(rows), view_count):
            plan = self.plan_plain(rows[part]) if fold is None else self.plan_views(rows[part], fold)
            scores[part] = self.predictor.score(
                self.pipeline.build_batches(plan),
                len(part),
                view_count,
                should_stop,
                lambda step_count: advance(step_count * self.batch_size),
            )
            if np.isnan(scores[part]).any():
                break
        return scores

    def embed_images(self, rows: np.ndarray) -> np.ndarray:
        """Return the pooled features of each of `rows`, without test-time augmentation."""
        plans = (self.plan_plain(rows[part]) for part in self.split_passes(len(rows)))
        return np.concatenate(
            [self.predictor.collect_field(self.pipeline.build_batches(plan), "embeddings") for plan in plans]
        )

    def explain_images(self, rows: np.ndarray) -> np.ndarray:
        """Return the Grad-CAM map of each of `rows`."""
        batches = self.pipeline.build_batches(self.plan_plain(rows, explain=True))
        return self.predictor.explain(batches, self.pipeline.size)
