"""Images a second of one train step and of prediction, beside timm and, for an EfficientNet, stock Keras."""

import argparse
import os
import re
import sys

import numpy as np
from common import PEERS_DIRECTORY, ROOT, measure_command, measure_torch_peer

from tfmel.config.registries import BACKBONES
from tfmel.distribute.devices import select_devices

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", nargs="?", default="b0", help="b0 to b7, or any value of the `model` setting")
parser.add_argument("size", nargs="?", type=int, default=128)
parser.add_argument("batch_size", nargs="?", type=int, default=32)
parser.add_argument("--rounds", type=int, help="by default 1 on a GPU, and 3 on a CPU")
parser.add_argument("--cpu-time", action="store_true", help="use one core and its CPU time, for a busy machine")
args = parser.parse_args()
if args.cpu_time:
    os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
    os.environ |= {"BENCHMARK_CLOCK": "process_time", "OMP_NUM_THREADS": "1"}
is_efficientnet = re.fullmatch(r"b\d", args.model)
model = BACKBONES.check_name(f"efficientnet-{args.model}" if is_efficientnet else args.model)
shape, on_gpu = (args.size, args.batch_size), select_devices().hardware == "gpu"
torch_arguments = BACKBONES[model].architecture, *shape, "compiled" if on_gpu else "tuned"
programs = {
    "PyTorch": lambda: measure_torch_peer("step_torch.py", *torch_arguments),
    "tfmel": lambda: measure_command(sys.executable, ROOT / "benchmarks/step_tfmel.py", model, *shape),
}
if is_efficientnet and not args.cpu_time:
    keras_arguments = args.model, *shape, "mixed_bfloat16" if on_gpu else "float32", int(on_gpu), "infer"
    keras_variables = {"KERAS_BACKEND": "jax" if on_gpu else "tensorflow", "TF_CPP_MIN_LOG_LEVEL": "3"}
    programs["stock Keras"] = lambda: measure_command(
        sys.executable, PEERS_DIRECTORY / "step_keras.py", *keras_arguments, **keras_variables
    )

throughputs: dict[str, list[list[float]]] = {name: [] for name in programs}
for _ in range(args.rounds or (1 if on_gpu else 3)):  # a shared CPU's speed drifts, so the programs take turns
    for name, program in programs.items():
        print(output := program().output, end="", flush=True)
        throughputs[name].append([float(value) for value in re.findall(r"([\d.]+) img/s", output)])

tfmel_throughputs = np.array(throughputs.pop("tfmel"))
workloads = (0, 0, "train"), (1, 1, "predict"), (2, 0, "train with freeze_batch_norm")
for column, peer_column, workload in workloads[: tfmel_throughputs.shape[1]]:
    print(f"{workload}: {np.median(tfmel_throughputs[:, column]):.0f} images/s")
    for name, peer_throughputs in throughputs.items():
        ratios = tfmel_throughputs[:, column] / np.array(peer_throughputs)[:, peer_column]
        print(f"  {np.median(ratios):.2f} x {name} ({ratios.min():.2f} to {ratios.max():.2f})")
