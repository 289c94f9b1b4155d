"""peak_memory.py [COUNT...]: the peak of a whole `train` at 384 px as the set grows to the contest's size.

The model is the tiny one, so that what grows with the set is not hidden. A real model adds a constant.
"""

import sys
import tempfile
from pathlib import Path

from common import generate_noise_dataset, measure_tfmel

for count in map(int, sys.argv[1:] or (3_300, 33_000)):
    with tempfile.TemporaryDirectory() as source, tempfile.TemporaryDirectory() as out:
        generate_noise_dataset(Path(source), count)
        measure_tfmel("pack", source, "--out", records := Path(out, "records"), "--size", 384)
        settings = [f"--set={pair}" for pair in ("epochs=1", "freeze_epochs=1", "tta=1", "augment=crop")]
        result = measure_tfmel(
            "train", "--records", records, "--out", Path(out, "run"), "--config=demo", "--fold=0", *settings
        )
        records_mb = sum(path.stat().st_size for path in records.iterdir()) // 2**20
        print(f"{count:,} images, {records_mb:,} MB of records: peak {result.peak_mb:,} MB in {result.seconds:.0f} s")
