"""ablation.py OUT [CHANGE...]: `fast` with `augment=crop` on folds 1 and 2 of HAM-128 at 64 px, one change a row."""

import contextlib
import io
import sys
from pathlib import Path

import numpy as np
from common import get_environment_path

import tfmel
from tfmel.artifacts.results import open_results
from tfmel.metrics.intervals import compute_paired_difference

CHANGES = [
    *("seed=1", "seed=2", "target=binary", "metadata=true", "dropout=0.5 dropout_samples=5"),
    *("augment=uniform", "augment=winner", "hair=0.5", "frame=0.5", "mixup=0.4"),
    *("remove_hair=blackhat", "remove_hair=rpca", "positive_share=none"),
    *("positive_share=none positive_weight=balanced", "focal_gamma=2", "label_smoothing=0.1", "smote=0.5"),
    *("schedule=cosine", "schedule=cyclic", "schedule=plateau", "average_from=3", "accumulate=2"),
]
output_directory = Path(sys.argv[1])


def train_variant(change: str):
    settings, run = (
        dict(pair.split("=") for pair in change.split()),
        output_directory / (change.replace(" ", ",") or "fast"),
    )
    records = output_directory / f"records-{(hair_method := settings.pop('remove_hair', None))}"
    with contextlib.redirect_stdout(io.StringIO()):
        if not (records / "manifest.json").exists():
            tfmel.pack(get_environment_path("TFMEL_TEST_DATA") / "ham128", records, size=64, remove_hair=hair_method)
        tfmel.train(records, run, config="fast", fold=[1, 2], set={"augment": "crop"} | settings)
    return open_results(run)


baseline = train_variant("")
print("| Change | AUC | Difference | 95% interval | Seconds | Verdict |\n|---|---|---|---|---|---|")
for change in ["", *(sys.argv[2:] or CHANGES)]:
    results = train_variant(change)
    predictions = results.oof.set_index("image_name").pred[baseline.oof.image_name]
    difference = compute_paired_difference(
        *map(np.asarray, (baseline.oof.target, predictions, baseline.oof.pred, baseline.oof.group))
    )
    verdict = "Better" if difference.low > 0 else "Worse" if difference.high < 0 else "Within noise"
    figures = (
        f"{results.summary['auc']:.4f} | {difference.value:+.4f} | {difference.low:+.3f} to {difference.high:+.3f}"
    )
    print(
        f"| `{change or 'fast'}` | {figures} | {sum(results.summary['seconds'].values()):.0f} | {verdict} |", flush=True
    )
