"""pack.py: `pack` on 600 camera originals, start-up included, beside a full OpenCV decode on every core."""

import sys
import tempfile
from pathlib import Path

from common import ROOT, TORCH_PYTHON, get_environment_path, measure_command, measure_tfmel

FULL_DECODE = """
import os, sys, cv2
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
cv2.setNumThreads(1)
def resize_image(path):
    image = cv2.imread(str(path))
    side = min(image.shape[:2])
    top, left = ((length - side) // 2 for length in image.shape[:2])
    square = cv2.resize(image[top : top + side, left : left + side], (384, 384), interpolation=cv2.INTER_AREA)
    return cv2.imencode(".jpg", square)[1]
list(ThreadPoolExecutor(os.cpu_count()).map(resize_image, Path(sys.argv[1]).glob("*.jpg")))
"""
originals = sorted((get_environment_path("TFMEL_TEST_DATA") / "fullsize").glob("*.jpg"))
with tempfile.TemporaryDirectory() as temporary_directory:
    (source := Path(temporary_directory, "source")).mkdir()
    for number in range(600):
        (source / f"{number}.jpg").symlink_to(originals[number % len(originals)])
    peer = measure_command(TORCH_PYTHON, "-c", FULL_DECODE, source).seconds
    print(f"full decode: {peer:.1f} s")
    out = Path(temporary_directory, "records")
    for name, result in {
        "command": measure_tfmel("pack", source, "--out", out),
        "script": measure_command(sys.executable, ROOT / "tfrecords/create.py", source, "--out", out),
        "Python call": measure_command(
            sys.executable, "-c", "import sys, tfmel; tfmel.pack(*sys.argv[1:])", source, out
        ),
    }.items():
        print(f"{name}: {result.seconds:.1f} s, {peer / result.seconds:.2f} times as fast")
