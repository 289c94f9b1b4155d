"""Helpers of the benchmarks. docs/speed.md lists their environment variables."""

import io
import os
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))
PEERS_DIRECTORY = ROOT / "benchmarks" / "peers"
# The interpreter that has the `benchmark` extra. A CUDA build of PyTorch may need an environment of its own.
TORCH_PYTHON = os.environ.get("TFMEL_TORCH_PYTHON", sys.executable)
# The peers get the allocator settings that tfmel gives itself.
ALLOCATOR_VARIABLES = {
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_ARENA_MAX": "1",
    "MALLOC_TRIM_THRESHOLD_": "4000000000",
    "MALLOC_MMAP_THRESHOLD_": "4000000000",
}


def get_environment_path(name: str) -> Path:
    if name not in os.environ:
        sys.exit(f"Set {name}: see docs/speed.md")
    return Path(os.environ[name]).absolute()


@dataclass(frozen=True)
class Measurement:
    seconds: float
    peak_mb: int
    output: str
    line_seconds: list[float]  # when each line of the output arrived


def measure_command(*command: object, **variables: str) -> Measurement:
    """Run `command` with the environment `variables`, and measure it including start-up."""
    start_time = time.perf_counter()
    environment = os.environ | {"PYTHONPATH": str(ROOT)} | variables
    with subprocess.Popen(list(map(str, command)), env=environment, stdout=subprocess.PIPE, text=True) as process:
        lines = [(line, time.perf_counter() - start_time) for line in process.stdout]
        output = "".join(line for line, _ in lines)
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"Failed: {command}\n{output}")
    return Measurement(
        time.perf_counter() - start_time, usage.ru_maxrss // 1024, output, [seconds for _, seconds in lines]
    )


def measure_tfmel(*arguments: object, **variables: str) -> Measurement:
    return measure_command(sys.executable, "-m", "tfmel", *arguments, **variables)


def measure_torch_peer(program: str, *arguments: object) -> Measurement:
    return measure_command(TORCH_PYTHON, PEERS_DIRECTORY / program, *arguments, **ALLOCATOR_VARIABLES)


def generate_noise_dataset(directory: Path, count: int) -> None:
    """Write `count` small noise images, 16 per patient. One in 100 duplicates the previous one."""
    rng = np.random.default_rng(0)
    names = [f"ISIC_{number:07d}" for number in range(count)]
    for number, name in enumerate(names):
        if number % 100 != 1:
            Image.fromarray(rng.integers(0, 256, (16, 16), "uint8")).save(jpeg := io.BytesIO(), "JPEG")
        (directory / f"{name}.jpg").write_bytes(jpeg.getvalue())
    patients = [f"IP_{number:07d}" for number in np.sort(rng.integers(count // 16, size=count))]
    table = {"image_name": names, "patient_id": patients, "target": (rng.random(count) < 0.018).astype(int)}
    pd.DataFrame(table).to_csv(directory / "train.csv", index=False)
