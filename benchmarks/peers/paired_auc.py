"""Is one set of HAM-128 predictions better than another? paired_auc.py OURS.csv THEIRS.csv METADATA.csv

Both files have image_name and pred. Lesions are resampled, since one lesion's images are not independent.
"""

import sys

import numpy as np
import pandas as pd
from sklearn.metrics import roc_auc_score as auc

ours, theirs = (pd.read_csv(path).set_index("image_name").pred for path in sys.argv[1:3])
rows = pd.read_csv(sys.argv[3]).set_index("image_id").loc[theirs.index]
truth, ours, theirs = (rows.dx == "mel").values, ours[rows.index].values, theirs.values
lesion, lesions = pd.factorize(rows.lesion_id)
draws = np.random.default_rng(0).multinomial(len(lesions), np.full(len(lesions), 1 / len(lesions)), 1000)
gaps = [auc(truth, ours, sample_weight=w) - auc(truth, theirs, sample_weight=w) for w in draws[:, lesion]]
low, high = np.quantile(gaps, [0.025, 0.975])
print(f"{auc(truth, ours):.4f} against {auc(truth, theirs):.4f}; difference {low:+.4f} to {high:+.4f} (95%)")
