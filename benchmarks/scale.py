"""scale.py [COUNT...]: CPU time and peak memory of packing, fold assignment and leakage filtering by image count."""

import os
import sys
import tempfile
from pathlib import Path

from common import generate_noise_dataset, measure_command, measure_tfmel

STAGE_SCRIPT = """
import sys, time
from pathlib import Path
from tfmel.splits.folds import SplitOptions, assign_folds
from tfmel.splits.pool import ImagePool
from tfmel.config.loading import load_config
from tfmel.splits.indexing import open_records
records = open_records(Path(sys.argv[2]))
start_time = time.process_time()
if sys.argv[1] == "folding":
    assign_folds(records.index.assign(fold="", tfrecord=""), records.perceptual_hashes, SplitOptions(5))
else:  # against the whole set again as external data, the worst case
    pool = ImagePool(records, [records], load_config("published"))
    for fold in pool.folds:
        assert sum(pool.create_split(fold).left_out.values()) == (records.index.fold == fold).sum()
print(time.process_time() - start_time)
"""


def get_child_cpu_seconds() -> float:
    return os.times().children_user + os.times().children_system


for count in map(int, sys.argv[1:] or (33_000, 330_000)):
    with tempfile.TemporaryDirectory() as source, tempfile.TemporaryDirectory() as records:
        generate_noise_dataset(Path(source), count)
        start_seconds = get_child_cpu_seconds()
        packed = measure_tfmel("pack", source, "--out", records, "--size", 32)
        cpu_seconds = get_child_cpu_seconds() - start_seconds
        print(f"{count:,} images: packing {cpu_seconds:.1f} s, {packed.peak_mb} MB", end="")
        for stage in ("folding", "filtering"):
            measurement = measure_command(sys.executable, "-c", STAGE_SCRIPT, stage, records)
            print(f"; {stage} {float(measurement.output.splitlines()[-1]):.1f} s, {measurement.peak_mb} MB", end="")
        print(flush=True)
