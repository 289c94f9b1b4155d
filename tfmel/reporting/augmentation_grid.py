"""Rendering a grid of images under a config's training augmentation."""

import numpy as np
import pandas as pd
from PIL import Image, ImageDraw

from tfmel.augmentation.policies import AugmentationPolicy
from tfmel.config.schema import TrainConfig
from tfmel.pipeline.mixing import find_nearest_images, sample_mixup, sample_smote
from tfmel.pipeline.plans import BatchPlan, plan_scoring, plan_training
from tfmel.records.record_set import RecordSet

CELL_SIZE, MARGIN, CAPTION_HEIGHT = 160, 4, 16


def sample_alternating_rows(index: pd.DataFrame, row_count: int, seed: int) -> np.ndarray:
    """Sample `row_count` rows of `index` with `seed`, alternating between classes. Unlabelled rows come last."""
    shuffled = index.sample(frac=1, random_state=seed)
    ranks = shuffled.groupby(shuffled.target.fillna(-1)).cumcount() + len(shuffled) * shuffled.target.isna()
    return ranks.sort_values(kind="stable").index[:row_count].to_numpy()


def plan_augmented_batches(records: RecordSet, config: TrainConfig, rows: np.ndarray, batch_count: int) -> BatchPlan:
    """Plan `batch_count` batches, each with `rows` of `records` augmented as in `config`."""
    indices, rng = np.tile(rows, batch_count), np.random.default_rng(config.seed)
    seeds, smote = rng.integers(2**62, size=(len(indices), 2)), None
    positives = np.flatnonzero(records.index.target.fillna(0) == 1)
    if config.smote and len(positives) > 1:
        smote = sample_smote(indices, positives, find_nearest_images(records.images, positives), config.smote, rng)
    mixup = sample_mixup(len(indices), len(rows), config.mixup, rng) if config.mixup else None
    policy = AugmentationPolicy(config.augment, config.hair, config.frame)
    targets = np.zeros((len(indices), 1), "float32")
    return plan_training(indices, targets, seeds, len(rows), policy, smote=smote, mixup=mixup)


def render_augmentation_grid(records: RecordSet, config: TrainConfig, row_count: int, column_count: int) -> Image.Image:
    """Render `row_count` images of `records`: the original in the first column, and augmented in the others."""
    from tfmel.pipeline.tf_data import TfDataPipeline

    rows = sample_alternating_rows(records.index, row_count, config.seed)
    pipeline = TfDataPipeline(records.images, config.size or records.size)
    plans = plan_scoring(rows, len(rows)), plan_augmented_batches(records, config, rows, column_count - 1)
    batches = [batch[0]["pixels"] for plan in plans for batch in pipeline.build_batches(plan)]

    column_width, row_height = CELL_SIZE + MARGIN, CELL_SIZE + MARGIN + CAPTION_HEIGHT
    grid = Image.new("RGB", (column_count * column_width + MARGIN, len(rows) * row_height + MARGIN), "white")
    for row, entry in enumerate(records.index.iloc[rows].itertuples()):
        top = row * row_height + MARGIN
        ImageDraw.Draw(grid).text((MARGIN, top), f"{entry.image_name}  {entry.diagnosis}", "black")
        for column, batch in enumerate(batches):
            cell = Image.fromarray(batch[row].numpy()).resize((CELL_SIZE, CELL_SIZE))
            grid.paste(cell, (MARGIN + column * column_width, top + CAPTION_HEIGHT))
    return grid
