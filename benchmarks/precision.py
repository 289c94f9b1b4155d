"""The validation AUC of a run's first fold when it predicts in float32, bfloat16 and float16, with one view."""

import argparse
from pathlib import Path

import common  # noqa: F401 - makes the clone importable
import numpy as np
from sklearn.metrics import roc_auc_score

from tfmel.artifacts.run import RunDirectory
from tfmel.distribute.devices import select_devices
from tfmel.distribute.pipeline_selection import create_pipeline
from tfmel.splits.indexing import open_records

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("run", type=Path)
parser.add_argument("records", type=Path)
parser.add_argument("--negatives", type=int, help="score only this many of the negatives")
args = parser.parse_args()
strategy = select_devices().strategy

from tfmel.inference.image_scorer import ImageScorer  # noqa: E402 - after the backend is chosen
from tfmel.inference.predictor import create_predictor  # noqa: E402

BATCH_SIZE = 32
run, records = RunDirectory(args.run), open_records(args.records)
manifest = run.read_manifests()[0]
validation = records.index[records.index.fold == manifest.fold].sample(frac=1, random_state=0)
validation = validation.drop(validation.index[validation.target == 0][args.negatives or len(validation) :])
size, images = manifest.config.size, records.images[validation.index]
activation_count = (
    create_predictor(manifest.config, strategy, manifest.schema).model.networks[0].count_activations(size)
)
pipeline = create_pipeline(images, manifest.config, strategy, size, BATCH_SIZE, activation_count)
scores = {}
for precision in ("float32", "bfloat16", "float16"):
    config = manifest.config.model_copy(update={"predict_precision": precision})
    scorer = ImageScorer(config, create_predictor(config, strategy, manifest.schema), pipeline, BATCH_SIZE)
    scorer.predictor.load_weights(run.get_fold(manifest.fold).read_best_weights())
    scores[precision] = scorer.score_images(np.arange(len(validation)), None, lambda count: None)
    auc, difference = roc_auc_score(validation.target, scores[precision]), scores[precision] - scores["float32"]
    print(
        f"{precision}: AUC {auc:.5f} on {len(validation):,} images; scores move by at most {abs(difference).max():.4f}"
    )
