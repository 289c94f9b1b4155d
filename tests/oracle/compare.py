"""Runs tfmel's networks on one backend against the reference directory, and prints the largest differences."""

import json
import sys
from pathlib import Path

import numpy as np

from tfmel.config.loading import get_default_weights
from tfmel.config.schema import TrainConfig
from tfmel.distribute.devices import select_devices
from tfmel.models.hub import fetch_weights

directory, backend = Path(sys.argv[1]), sys.argv[2]
strategy = select_devices("cpu", backend).strategy

import keras  # noqa: E402 - after the backend is chosen

from tfmel.exporters.keras_builder import KerasBuilder  # noqa: E402
from tfmel.inference.graphs.network import build_network  # noqa: E402
from tfmel.models.factory import select_kernels  # noqa: E402
from tfmel.models.network import Network  # noqa: E402
from tfmel.models.pretrained import convert_pytorch_layout, read_pretrained  # noqa: E402


def compute_max_error(actual, expected):
    return float(np.abs(np.asarray(actual) - expected).max())


errors = {}
for path in sorted(directory.glob("*.npz")):
    reference = np.load(path)
    name, files = path.stem.partition("@")[0], [file for file in directory.glob(f"{path.stem}.*") if file != path]
    network = Network(name, 1000, select_kernels(strategy))
    pretrained = read_pretrained(
        fetch_weights(str(files[0]) if files else get_default_weights(name), name), network, with_head=True
    )
    network.load_weights(network.sample_initial_weights(np.random.default_rng(0)) | pretrained)
    model = keras.Sequential([keras.Input(reference["pixels"].shape[1:]), network])
    logits = model.predict_on_batch(reference["pixels"])
    errors[path.stem] = {
        "logits": compute_max_error(logits, reference["logits"]),
        "logit_std": float(reference["logits"].std(0).mean()),
    }
    if backend == "tensorflow" and name in ("alexnet", "resnet18", "efficientnet-b0", "efficientnetv2-s"):
        graph = build_network(KerasBuilder(), TrainConfig(model=name), network.read_weights(), model.inputs[0])[0]
        exported_logits = keras.Model(model.inputs[0], graph)(reference["pixels"])
        errors[path.stem]["export"] = compute_max_error(exported_logits, reference["logits"])
    if "training_logits" in reference:
        before = network.read_weights()
        model.compile(keras.optimizers.SGD(1.0), keras.losses.SparseCategoricalCrossentropy(from_logits=True))
        model.train_on_batch(reference["pixels"], np.arange(8))
        after = network.read_weights()
        keys = {
            kind: [key.partition("/")[2] for key in reference if key.startswith(kind)]
            for kind in ("gradient", "statistic")
        }
        gradients = {
            key: convert_pytorch_layout(key, reference[f"gradient/{key}"], after[key].ndim) for key in keys["gradient"]
        }
        max_gradient = max(np.abs(gradient).max() for gradient in gradients.values())
        errors[path.stem]["gradients"] = max(
            compute_max_error(before[key] - after[key], gradients[key]) for key in gradients
        ) / float(max_gradient)
        errors[path.stem]["statistics"] = max(
            compute_max_error(after[key], value := reference[f"statistic/{key}"]) / (1 + float(np.abs(value).max()))
            for key in keys["statistic"]
        )
print(json.dumps(errors))
