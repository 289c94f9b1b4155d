"""tfmel's side of step.py: images per second of the train step and of prediction, on batches already decoded."""

import argparse
import os
import re
import tempfile
import time
from collections import Counter
from pathlib import Path

import common  # noqa: F401 - makes the clone importable
import numpy as np

from tfmel.config.loading import load_config
from tfmel.distribute import devices
from tfmel.models.registry import CONVNET_DEFAULTS

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", help="b0 to b7, or any value of the `model` setting")
parser.add_argument("size", type=int)
parser.add_argument("batch_size", type=int)
parser.add_argument("--profile", action="store_true", help="also list the kernels' shares of the time")
args = parser.parse_args()
if args.profile:
    # A CPU then runs one op at a time, each still on every core, so the shares add up.
    devices.count_cores = lambda: 1
strategy = devices.select_devices().strategy

from tfmel.inference.predictor import create_predictor  # noqa: E402 - after the backend is chosen
from tfmel.training.trainer import create_trainer  # noqa: E402

CHUNK_STEPS = 4
read_clock = getattr(time, os.environ.get("BENCHMARK_CLOCK", "perf_counter"))
model = f"efficientnet-{args.model}" if re.fullmatch(r"b\d", args.model) else args.model
base_settings = CONVNET_DEFAULTS | {"model": model, "weights": "none", "size": args.size}  # plain Adam, like the peers
cpu_step_count = max(3, 10 * 128**2 // args.size**2) if "efficientnet" in model else 2
step_count = cpu_step_count if strategy.hardware == "cpu" else 10 * CHUNK_STEPS
rng, slots = np.random.default_rng(0), np.arange(args.batch_size, dtype="int32")
pixels = rng.integers(0, 256, (args.batch_size, args.size, args.size, 3), "uint8")


def prepare_batches(inputs: dict[str, np.ndarray]) -> tuple[object, object]:
    """Return `step_count` repeats of one batch, as the backend takes them, and their shapes."""
    if strategy.backend == "tensorflow":
        from tfmel.pipeline.tf_data import disable_autotune, tf

        element = (inputs, inputs.pop("targets")) if "targets" in inputs else (inputs,)
        return disable_autotune(tf.data.Dataset.from_tensors(element).repeat(step_count)), None
    import jax

    from tfmel.pipeline.device_mesh import DeviceMesh
    from tfmel.pipeline.jax_pipelines import Chunk

    chunk = {name: np.stack([values] * CHUNK_STEPS) for name, values in inputs.items()}
    chunk = jax.device_put(chunk, DeviceMesh(strategy.hardware).by_example)
    return [Chunk(chunk, min(CHUNK_STEPS, step_count - start)) for start in range(0, step_count, CHUNK_STEPS)], chunk


def prepare_training(frozen: bool = False, **settings: object):
    trainer = create_trainer(load_config("published", base_settings | settings), strategy)
    batches, shapes = prepare_batches({"pixels": pixels, "targets": np.eye(2, dtype="float32")[slots % 2]})
    trainer.load_state(frozen, trainer.model.sample_initial_weights(rng), {})
    trainer.precompile(frozen, shapes)
    return lambda: trainer.fit(batches, 1e-5)


def prepare_prediction():
    predictor = create_predictor(load_config("published", base_settings), strategy)
    batches, shapes = prepare_batches({"pixels": pixels, "slots": slots, "explain": slots < 0})
    predictor.load_weights(predictor.model.sample_initial_weights(rng))
    predictor.precompile(shapes)
    return lambda: predictor.score(batches, args.batch_size)


def time_call(function) -> float:
    start_time = read_clock()
    function()
    return read_clock() - start_time


def profile_tensorflow(function, directory: str) -> Counter[str]:
    from tensorflow.tsl.profiler.protobuf.xplane_pb2 import XSpace

    from tfmel.utils.tensorflow_loader import tf

    with tf.profiler.experimental.Profile(directory, tf.profiler.experimental.ProfilerOptions(host_tracer_level=3)):
        total_seconds = time_call(function)
    seconds: Counter[str] = Counter()
    for plane in XSpace.FromString(next(Path(directory).rglob("*.xplane.pb")).read_bytes()).planes:
        for event in (event for line in plane.lines for event in line.events):
            parts = plane.event_metadata[event.metadata_id].name.split(":")
            if len(parts) == 2 and " " not in parts[1]:  # an op, as name:kind
                seconds[parts[1].removeprefix("_Mkl").removeprefix("Native")] += event.duration_ps / 1e12
    seconds["XLA's fused kernels, and time between ops"] = total_seconds - seconds.total()
    return seconds


def profile_jax_gpu(function, directory: str) -> Counter[str]:
    import jax

    with jax.profiler.trace(directory):
        function()
    kinds = {"reduce": "reductions", "fusion|wrapped": "pointwise", "nvjet|gemm|cutlass": "matrix products"}
    kinds = {"wgrad": "convolutions' weight gradients", "conv[^e]|fprop|dgrad": "convolutions"} | kinds
    seconds: Counter[str] = Counter()
    for plane in jax.profiler.ProfileData.from_file(str(next(Path(directory).rglob("*.xplane.pb")))).planes:
        for event in (event for line in plane.lines if "Stream" in line.name for event in line.events):
            kind = next((kind for pattern, kind in kinds.items() if re.search(pattern, event.name)), "other")
            seconds[kind] += event.duration_ns / 1e9
    return seconds


start_time = time.perf_counter()
workloads = {"train": prepare_training(), "predict": prepare_prediction()}
if "net" in model:  # the EfficientNets and ResNets have batch norm
    workloads["train with freeze_batch_norm"] = prepare_training(freeze_batch_norm=True)
for workload in workloads.values():
    workload()
print(f"{strategy.describe()}; ready after {time.perf_counter() - start_time:.0f} s")
# In turns, so that a change in the machine's speed affects all equally.
medians = np.median([[time_call(workload) for workload in workloads.values()] for _ in range(3)], axis=0)
for (name, workload), median_seconds in zip(workloads.items(), medians, strict=True):
    print(f"{name}: {step_count * args.batch_size / median_seconds:.1f} img/s")
    if args.profile:
        with tempfile.TemporaryDirectory() as directory:
            profile = (profile_jax_gpu if strategy.backend == "jax" else profile_tensorflow)(workload, directory)
        for kind, seconds in profile.most_common(10):
            print(f"  {seconds / profile.total():4.0%} {kind} ({1000 * seconds / step_count:.2f} ms a step)")
