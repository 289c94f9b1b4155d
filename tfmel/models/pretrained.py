"""Reading pretrained checkpoints into a network's weight layout."""

from fnmatch import fnmatchcase
from pathlib import Path

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file

from tfmel.models.hub import read_timm_name
from tfmel.models.keras_checkpoints import KERAS_SUFFIXES, read_keras_file
from tfmel.models.network import Network, Weights, build_pixel_normalization
from tfmel.models.registry import IMAGENET_MEAN, IMAGENET_STD
from tfmel.utils.errors import UserError

CLIP_NORMALIZATION = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)
# The pixel mean and standard deviation of the timm checkpoints that differ from their architecture's default.
NORMALIZATIONS = {
    "convnext_base.clip_*": CLIP_NORMALIZATION,
    "vit_*.bamboo": CLIP_NORMALIZATION,
    "vit_*.dino": (IMAGENET_MEAN, IMAGENET_STD),
    "vit_*.mae": (IMAGENET_MEAN, IMAGENET_STD),
    "resnet34.ra4_*": (0.5, 0.5),
}


def convert_pytorch_layout(key: str, value: np.ndarray, rank: int) -> np.ndarray:
    """Transpose the PyTorch weight `value` named `key` to the Keras layout of `rank` dimensions."""
    if rank == 2:  # a dense layer, or a squeeze-and-excite 1x1 convolution
        return value.reshape(value.shape[:2]).T
    if rank == 4:
        value = value[..., None, None] if value.ndim == 2 else value  # a dense layer as a 1x1 convolution
        return value.transpose((2, 3, 0, 1) if "conv_dw" in key else (2, 3, 1, 0))
    return value


def read_pytorch_file(path: Path, network: Network) -> Weights:
    """Return the weights in a `.safetensors` file with timm's names."""
    try:
        stored = load_file(path)
    except (SafetensorError, TypeError) as error:
        raise UserError(
            f"{path} is not a readable .safetensors file ({error}). Fetch it with `tfmel weights`"
        ) from error
    ranks = {key: len(weight.shape) for key, weight in network.get_named_weights().items()}
    weights = {
        key: convert_pytorch_layout(key, value, ranks.get(key, 0)) if value.ndim > 1 else value
        for key, value in stored.items()
        if not key.endswith("num_batches_tracked")
    }
    timm_name = read_timm_name(path) or ""
    for pattern, (mean, std) in NORMALIZATIONS.items():
        if fnmatchcase(timm_name, pattern):
            weights |= build_pixel_normalization(mean, std)
    return weights


def read_pretrained(path: Path, network: Network, with_head: bool = False) -> Weights:
    """Return every backbone weight of `network` from `path`, and `with_head` its classification layer too.

    Raises `UserError` for a file that lacks a weight or holds another architecture.
    """
    mismatch, hint = f"{path} is not a file for {network.model}", "Set the model that it was made for"
    try:
        stored = (read_keras_file if path.suffix in KERAS_SUFFIXES else read_pytorch_file)(path, network)
    except ValueError as error:
        raise UserError(f"{mismatch}: a weight has another shape. {hint}") from error
    expected = network.get_named_weights()
    for key in sorted(stored.keys() - expected.keys()):
        raise UserError(f"{mismatch}: it also holds {key}. {hint}")
    keys = [*network.list_backbone_keys(), *(network.head.keys if with_head else ())]
    for key in keys:
        if key not in stored or stored[key].shape != tuple(expected[key].shape):
            raise UserError(f"{mismatch}: {key} is missing or has another shape. {hint}")
    return {key: stored[key].astype("float32") for key in (*keys, *network.scaling.keys) if key in stored}
