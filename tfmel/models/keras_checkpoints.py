"""EfficientNet `.h5` files of `keras.applications` and of the `efficientnet` package, under timm's names."""

import re
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from tfmel.models.network import Network, Weights, build_pixel_normalization
from tfmel.models.registry import IMAGENET_STD
from tfmel.models.specs import BlockSpec, ConvSpec
from tfmel.utils.errors import UserError

KERAS_SUFFIXES = (".h5", ".hdf5")
# Keras 2 names each variable, and Keras 3 numbers them in this order.
KERAS_VARIABLE_ORDER = ("kernel", "depthwise_kernel", "gamma", "bias", "beta", "moving_mean", "moving_variance")
NORMALIZATION_VARIABLES = ("mean", "variance", "count")
BATCH_NORM_WEIGHTS = ("weight", "bias", "running_mean", "running_var")


def read_layers(path: Path) -> dict[str, list[np.ndarray]]:
    """Return each layer's variables in Keras's order, at any nesting depth."""
    layers: dict[str, dict[int, np.ndarray]] = {}

    def collect_variable(name: str, item: Any) -> None:
        if not isinstance(item, h5py.Dataset) or "optimizer" in name:
            return
        layer, variable = ["", *name.removesuffix(":0").split("/")][-2:]
        if layer == "vars":
            layer, index = item.parent.attrs.get("name", ""), int(variable)
        elif variable in (order := (*KERAS_VARIABLE_ORDER, *NORMALIZATION_VARIABLES)):
            index = order.index(variable)
        else:
            return
        layers.setdefault(re.sub(r"_\d+$", "", layer), {})[index] = item[()]

    try:
        with h5py.File(path, "r") as file:
            file.visititems(collect_variable)
    except OSError as error:
        raise UserError(f"{path} is not a readable .h5 file. Download it again") from error
    return {layer: [value for _, value in sorted(variables.items())] for layer, variables in layers.items()}


def map_keras_names(block: BlockSpec, conv_spec: ConvSpec, is_v2: bool) -> tuple[str, str, str]:
    """Return Keras's names for a convolution, its batch norm and its block."""
    if not conv_spec.conv_name.startswith("blocks."):
        part = "stem" if conv_spec.conv_name == "conv_stem" else "top"
        return f"{part}_conv", f"{part}_bn", part
    stage, block_index = map(int, conv_spec.conv_name.split(".")[1:3])
    name = f"block{stage + 1}{chr(ord('a') + block_index)}"
    if conv_spec.depthwise:
        return f"{name}_dwconv{'2' if is_v2 else ''}", f"{name}_bn", name
    role = "project" if conv_spec == block.convs[-1] else "expand"
    return f"{name}_{role}_conv", f"{name}_{role}_bn", name


def read_input_normalization(layers: dict[str, list[np.ndarray]], is_v2: bool) -> Weights:
    """Return the pixel normalisation that the checkpoint's own graph applies."""
    if is_v2:
        return build_pixel_normalization(128 / 255, 128 / 255)
    if "normalization" not in layers:  # the `efficientnet` package leaves ImageNet's usual scaling to its caller
        return {}
    mean, variance = layers["normalization"][:2]
    # Keras's ImageNet files store the standard deviation as the variance, and its graph compensates.
    return build_pixel_normalization(
        mean, variance if np.allclose(variance, IMAGENET_STD, atol=1e-4) else np.sqrt(variance)
    )


def read_keras_file(path: Path, network: Network) -> Weights:
    """Return the weights in the `.h5` file at `path`, under the names of `network`."""
    if "efficientnet" not in network.model:
        raise UserError(f"{path} cannot initialise {network.model}: .h5 files are read for EfficientNets only")
    layers, is_v2 = read_layers(path), "v2" in network.model
    weights = read_input_normalization(layers, is_v2)
    for block in network.blocks:
        for conv_spec in block.spec.convs:
            conv, norm, name = map_keras_names(block.spec, conv_spec, is_v2)
            weights |= zip([f"{conv_spec.conv_name}.weight"], layers.pop(conv, []), strict=False)
            weights |= zip(
                [f"{conv_spec.norm_name}.{part}" for part in BATCH_NORM_WEIGHTS], layers.pop(norm, []), strict=False
            )
            for direction in ("reduce", "expand"):
                if conv_spec.se_name and f"{name}_se_{direction}" in layers:
                    kernel, bias = layers.pop(f"{name}_se_{direction}")
                    weights |= {
                        f"{conv_spec.se_name}.conv_{direction}.weight": kernel[0, 0],
                        f"{conv_spec.se_name}.conv_{direction}.bias": bias,
                    }
    weights |= zip(network.head.keys, layers.get("probs") or layers.get("predictions", []), strict=False)
    # Unused blocks indicate a deeper network, which the caller rejects.
    return weights | {layer: values[0] for layer, values in layers.items() if layer.startswith("block")}
