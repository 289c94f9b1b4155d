"""A model that scores images in memory. `tfmel.load` and an export's script both wrap it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from typing import Any

import numpy as np

from tfmel.imaging.decoding import ImageSource
from tfmel.imaging.names import build_unique_names
from tfmel.imaging.preprocessing import METADATA_ONLY_PREPROCESSING
from tfmel.inference.image_batch import ImageBatch, MemoryImages, list_sources, preprocess_sources
from tfmel.inference.metadata_rows import SIZE_COLUMNS, build_metadata_table, check_metadata_table
from tfmel.inference.result_columns import OutputOptions, build_result_columns
from tfmel.inference.scorers import EngineFactory, Scorer
from tfmel.inference.scores import RunScores
from tfmel.metrics.decisions import DecisionRules


def build_image_names(paths: Sequence[str | None]) -> list[str]:
    """Return the name that `predict` gives each of `paths`, and the index of an image that has none."""
    unique_paths = list(dict.fromkeys(path for path in paths if path))
    parts = [path.split("/") for path in unique_paths]
    depth = sum(1 for _ in takewhile(lambda names: len(set(names)) == 1, zip(*(p[:-1] for p in parts), strict=False)))
    names = dict(zip(unique_paths, build_unique_names(["/".join(path[depth:]) for path in parts]), strict=True))
    return [names[path] if path else str(index) for index, path in enumerate(paths)]


@dataclass(frozen=True)
class Model:
    """A scorer with the engines of its networks, and its calibration and thresholds if it was validated."""

    scorer: Scorer
    get_engine: EngineFactory
    rules: DecisionRules | None

    def preprocess(self, sources: Sequence[ImageSource], file_names: Sequence[str] | None = None) -> ImageBatch:
        """Return `sources` under each preprocessing, with their original sizes as the table."""
        source_paths = [source.absolute().as_posix() if isinstance(source, Path) else None for source in sources]
        paths: Sequence[str | None] = file_names or source_paths
        labels = [path or f"image {index}" for index, path in enumerate(paths)]
        variants = {
            preprocessing: preprocess_sources(sources, labels, preprocessing)
            for preprocessing in self.scorer.preprocessings or [METADATA_ONLY_PREPROCESSING]
        }
        first = next(iter(variants.values()))
        return ImageBatch(
            paths,
            {name: [getattr(image, name) or math.nan for image in first] for name in SIZE_COLUMNS},
            {key: MemoryImages(image.jpeg for image in images) for key, images in variants.items()},
        )

    def add_metadata(self, batch: ImageBatch, metadata: Any, strict: bool = False) -> ImageBatch:
        """Return `batch` with the table of `metadata`, if the model takes any. See `build_metadata_table`."""
        if not self.scorer.encoders:
            return batch
        table = build_metadata_table(metadata, batch.paths, self.scorer.encoders, strict)
        check_metadata_table(table, self.scorer.encoders)
        for name in SIZE_COLUMNS:
            table[name] = list(np.where(np.isnan(table[name]), batch.table[name], table[name]))
        return ImageBatch(batch.paths, table, batch.images)

    def score(self, batch: ImageBatch) -> RunScores:
        if not batch.paths:
            scores = np.empty((0, *self.scorer.task.score_shape))
            return RunScores(scores, scores[None])
        return self.scorer.score(batch, self.get_engine)

    def predict(self, images: Any, metadata: Any = None, **options: Any) -> dict[str, Any]:
        """Return the columns of `tfmel predict --details` for `images`. `options` are fields of `OutputOptions`."""
        output_options = OutputOptions(**options)
        output_options.check(self.scorer.task, self.rules)
        batch = self.add_metadata(self.preprocess(list_sources(images)), metadata)
        names = build_image_names(batch.paths)
        return build_result_columns(names, self.score(batch), self.scorer.task, output_options, self.rules)

    def embed(self, images: Any, fold: int | None = None) -> np.ndarray:
        """Return the embedding of each of `images` in the network that `Scorer.select_embedding` gives for `fold`."""
        network, fold = self.scorer.select_embedding(fold)
        batch = self.preprocess(list_sources(images))
        if not batch.paths:
            return np.empty((0, 0), "float32")
        return self.get_engine(network).embed(batch.images[network.preprocessing], fold)
