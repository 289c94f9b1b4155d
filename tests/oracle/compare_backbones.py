"""compare_backbones.py REFERENCE BACKEND: prints the largest differences from the files of torch_backbones.py."""

import json
import sys
from pathlib import Path

import numpy as np

from tfmel.config.loading import load_config
from tfmel.distribute.devices import select_devices
from tfmel.models.hub import fetch_weights

directory, backend = Path(sys.argv[1]), sys.argv[2]
strategy = select_devices("cpu", backend).strategy

import keras  # noqa: E402 - after the backend is chosen

from tfmel.models.factory import create_model  # noqa: E402
from tfmel.models.pretrained import convert_pytorch_layout, read_pretrained  # noqa: E402


def run_network(network, pixels, upstream, keys):
    """Return the feature maps, the features, and the gradients of the weights `keys`."""
    variables = network.get_named_weights()

    def compute_outputs():
        maps = network.compute_feature_maps(pixels, False, "float32")
        features = network.pool_features(maps)
        return keras.ops.sum(features * upstream), (maps, features)

    if backend == "jax":
        import jax

        def compute_stateless(differentiated, constant):
            with keras.StatelessScope([(variables[key], value) for key, value in (constant | differentiated).items()]):
                return compute_outputs()

        values = {key: variable.value for key, variable in variables.items()}
        gradients, outputs = jax.jit(jax.grad(compute_stateless, has_aux=True))(
            {key: values[key] for key in keys}, values
        )
        return *outputs, gradients
    import tensorflow as tf

    with tf.GradientTape() as tape:
        total, outputs = compute_outputs()
    return *outputs, tape.gradient(total, {key: variables[key].value for key in keys}) if keys else {}


errors = {}
for path in sorted(directory.glob("*.npz")):
    reference, random_file = np.load(path), path.with_suffix(".safetensors")
    config = load_config("published", {"model": path.stem} | ({"weights": random_file} if random_file.exists() else {}))
    network = create_model(config, strategy)
    pretrained = read_pretrained(fetch_weights(config.weights, config.model), network)
    network.load_weights(network.sample_initial_weights(np.random.default_rng(0)) | pretrained)
    keys = [key.partition("/")[2] for key in reference if key.startswith("gradient/")]
    maps, features, gradients = run_network(network, reference["pixels"], reference["upstream"], keys)
    maps_error = np.abs(np.reshape(maps, reference["maps"].shape) - reference["maps"]).max()
    error = errors[path.stem] = {
        "features": float(np.abs(features - reference["features"]).max()),
        "feature_std": float(reference["features"].std(0).mean()),
        "maps": float(maps_error / np.abs(reference["maps"]).max()),
    }
    for key, gradient in gradients.items():
        expected = convert_pytorch_layout(key, reference[f"gradient/{key}"], gradient.ndim)
        relative_error = float(np.abs(gradient - expected).max() / np.abs(expected).max())
        error["gradients"] = max(error.get("gradients", 0), relative_error)
print(json.dumps(errors))
