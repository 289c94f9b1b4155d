"""The share of unseen lesions, photographs, screenshots, blank frames and noise that is flagged out of distribution.

The statistics are fitted as `train` fits them, but without fold 0, whose images are the unseen lesions.
"""

import argparse
import time
from pathlib import Path

import common  # noqa: F401 - makes the clone importable
import numpy as np
from PIL import Image

from tfmel.imaging.preprocessing import preprocess_image
from tfmel.inference.ood import OOD_THRESHOLD, compute_image_features
from tfmel.splits.indexing import open_records
from tfmel.training.ood_fitting import fit_feature_statistics, sample_reference_rows

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("records", type=Path)
parser.add_argument("directories", type=Path, nargs="*", help="of images that are not lesions")
parser.add_argument("--away", type=Path, help="the records of another clinic")
args = parser.parse_args()
records, rng = open_records(args.records), np.random.default_rng(1)
labelled = records.index[records.index.split == "train"]
reference, unseen = labelled[labelled.fold != 0], labelled[labelled.fold == 0]

start_time = time.process_time()
reference = reference.iloc[sample_reference_rows(reference.target.to_numpy(int))]
features = compute_image_features(map(records.images.read, reference.index))
statistics = fit_feature_statistics(features, reference.group.to_numpy())
print(f"Fitted to {len(reference):,} images in {time.process_time() - start_time:.1f} CPU s")


def generate_noise(index: int) -> Image.Image:
    """Return uniform or Gaussian noise, in colour or grey."""
    shape = (*(rng.integers(64, 640),) * 2, *(3,) * (index % 4 > 0))
    values = rng.uniform(0, 256, shape) if index % 2 else rng.normal(rng.uniform(0, 255), rng.uniform(3, 80), shape)
    return Image.fromarray(values.clip(0, 255).astype("uint8"))


colours = [(level,) * 3 for level in range(0, 256, 15)] + list(map(tuple, rng.integers(256, size=(82, 3)).tolist()))
sources = {directory.name: sorted(directory.iterdir()) for directory in args.directories}
sources["blank frames"] = [Image.new("RGB", (300, 200), colour) for colour in colours]
sources["noise"] = list(map(generate_noise, range(100)))
image_sets = {
    f"unseen {records.task.classes[target]}": map(records.images.read, rows.index)
    for target, rows in unseen.groupby("target")
}
for name, images in sources.items():
    image_sets[name] = [preprocess_image(image, records.size).jpeg for image in images]
if args.away:
    away = open_records(args.away)
    image_sets["another clinic"] = [
        preprocess_image(away.images.read(row), records.size).jpeg for row in rng.permutation(len(away.index))[:1000]
    ]
for name, jpegs in image_sets.items():
    is_ood = statistics.score_images(jpegs) > OOD_THRESHOLD
    print(f"{name}: {is_ood.sum():,} of {len(is_ood):,} flagged ({is_ood.mean():.1%})")
