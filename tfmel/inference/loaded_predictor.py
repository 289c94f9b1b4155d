"""The predictor that `tfmel.load` returns, and the table that it shares with `predict`."""

import os
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from PIL import Image

from tfmel.config.task import Task
from tfmel.datasets.discovery import drop_duplicate_dicoms, scan_directory
from tfmel.datasets.standalone_tables import open_table
from tfmel.imaging.decoding import ImageSource
from tfmel.inference.engines import EngineOptions
from tfmel.inference.image_batch import list_sources
from tfmel.inference.model import Model
from tfmel.inference.run_predictors import RunPredictor
from tfmel.utils.errors import UserError
from tfmel.utils.files import to_paths
from tfmel.utils.logs import logger


def build_table(columns: Mapping[str, Any]) -> pd.DataFrame:
    """Return the result of `build_result_columns` as a table, with nullable types for the columns that may be blank."""
    arrays = dict(columns)
    for name, dtype in (("flagged", "Int64"), ("is_ood", "boolean")):
        if name in arrays and arrays[name].dtype == object:
            arrays[name] = pd.array(arrays[name], dtype)
    return pd.DataFrame(arrays, copy=False)


def expand_directories(sources: list[ImageSource]) -> list[ImageSource]:
    """Return `sources` with each directory replaced by the images that `predict` finds in it."""
    expanded: list[ImageSource] = []
    for source in sources:
        if not (isinstance(source, Path) and source.is_dir()):
            expanded.append(source)
        elif names := scan_directory(source).images:
            expanded += [source / names[index] for index in drop_duplicate_dicoms(names)]
        else:
            raise UserError(f"No images in {source}. For records, use tfmel.predict")
    return expanded


class LoadedPredictor:
    """A run, a blend or an export, loaded once. Threads may call it at the same time.

    Attributes:
        task: The name of the task, and its `classes`.
        embedding_fold: The fold whose network `embed` uses by default, or None for a tabular run.
    """

    def __init__(self, run_predictor: RunPredictor, options: EngineOptions) -> None:
        scorer, self.run_predictor, self.options = run_predictor.scorer, run_predictor, options
        get_engine = cache(lambda network: run_predictor.create_engine(network, options))
        run_predictor.check_engines(options)
        try:
            rules = run_predictor.read_decision_rules()
        except UserError as error:  # as in `predict`, plain scores need only the weights
            rules = None
            logger.warning(f"The calibration and thresholds are unavailable: {error}")
        self.model = Model(scorer, get_engine, rules)
        self.task: Task = scorer.task
        self.embedding_fold = scorer.select_embedding()[1] if scorer.networks else None
        # This loads and compiles every fold, so that no later call reads the run or traces a function.
        for network in scorer.networks:
            images = self.model.preprocess([Image.new("RGB", (32, 32))]).images[network.preprocessing]
            get_engine(network).score_folds(images, network.build_missing_metadata(1))

    def predict(
        self,
        images: Any,
        metadata: Any = None,
        *,
        calibrate: bool = False,
        sensitivity: float | None = None,
        threshold: float | None = None,
    ) -> pd.DataFrame:
        """Score `images` as `tfmel.predict` does.

        Args:
            images: One image or several: paths, directories, encoded bytes, open files, PIL images, or RGB arrays of
                shape (height, width, 3). An array of rank 4 is a batch.
            metadata: For a run that takes metadata: a dict of values or of columns, a list of dicts, a DataFrame, or
                the path of a table. Rows are matched by name if there is a column of names and all images are paths,
                and otherwise by position.
            calibrate: Whether to apply the calibration fitted on the out-of-fold scores.
            sensitivity: Adds `flagged`, at the threshold with this out-of-fold sensitivity.
            threshold: Adds `flagged`: whether `target` is at least this.

        Returns:
            A row for each image, in order, with the columns of `tfmel predict --details`.

        Example:
            >>> predictor.predict("lesion.jpg", {"age": 62, "sex": "female"}, sensitivity=0.95)
        """
        if isinstance(metadata, str | os.PathLike):
            metadata = open_table(to_paths(metadata)[0]).raw_cells
        sources = expand_directories(list_sources(images))
        columns = self.model.predict(
            sources, metadata, calibrate=calibrate, sensitivity=sensitivity, threshold=threshold
        )
        return build_table(columns)

    def embed(self, images: Any, *, fold: int | None = None) -> np.ndarray:
        """Return a float32 row of pooled features for each of `images`, which are as in `predict`.

        They come from the network of one `fold`, by default `embedding_fold`, since each fold has its own feature
        space. A blend uses its first network.
        """
        return self.model.embed(expand_directories(list_sources(images)), fold)

    def __repr__(self) -> str:
        return f"<LoadedPredictor of {self.run_predictor.path}: {self.task.describe()}>"
