"""selection_bias.py [SEEDS]: `plateau` on shuffled labels, where any AUC above 0.5 is optimism."""

import logging
import sys
import tempfile
from pathlib import Path

import common  # noqa: F401 - makes the clone importable
import numpy as np
import pandas as pd

import tfmel
from tfmel.datasets.synthetic import generate_dataset

IMAGE_COUNT, POSITIVE_COUNT, FOLD_COUNT = 500, 50, 10
logging.getLogger("tfmel").setLevel("ERROR")
aucs = []
with tempfile.TemporaryDirectory() as work_directory:
    source = generate_dataset(Path(work_directory, "images"), IMAGE_COUNT, 0, size=32)
    table = pd.read_csv(source / "train.csv")[["image_name", "patient_id"]]
    for seed in range(int(sys.argv[1]) if sys.argv[1:] else 4):
        # The generator's own seed would reproduce its true labels.
        targets = (np.random.default_rng((1, seed)).permutation(IMAGE_COUNT) < POSITIVE_COUNT).astype(int)
        table.assign(target=targets).to_csv(source / "train.csv", index=False)
        records, run = (
            tfmel.pack(source, f"{work_directory}/records{seed}", size=16, folds=FOLD_COUNT),
            Path(work_directory, str(seed)),
        )
        summary = tfmel.train(
            records, run, config="demo", epochs=10, early_stop=3, freeze_epochs=2, augment="crop", tta=1
        )
        for fold, result in summary["folds"].items():
            aucs.append((pd.read_csv(run / f"fold{fold}/history.csv").val_auc.max(), result["auc"]))

for name, column in zip(("The best epoch's validation AUC", "The reported AUC"), np.transpose(aucs), strict=True):
    print(f"{name}: {column.mean():.3f} ± {column.std(ddof=1) / len(column) ** 0.5:.3f} over {len(column)} folds")
