"""Finding a pretrained weights file: at a path, in an attached directory, or on the Hugging Face hub."""

import os
import re
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from tfmel.config.loading import get_default_weights
from tfmel.config.registries import BACKBONES
from tfmel.models.alexnet import ALEXNET_WEIGHTS
from tfmel.utils import default_paths
from tfmel.utils.errors import UserError
from tfmel.utils.files import compute_checksum, read_json

HUB_FILE = "model.safetensors"
HUB_CACHE_PREFIX = "models--timm--"
HUB_NAME_PATTERN = re.compile(r"(timm/|torchvision/)?(?!.*\.(safetensors|bin|pth|pt|h5|hdf5|keras)$)(?P<name>\w+\.\w+)")
PYTORCH_SUFFIXES = (".pth", ".pt", ".bin")
# Run in a process of its own: PyTorch and TensorFlow in one process can crash each other.
CONVERSION_SCRIPT = """
import os, sys, torch
from safetensors.torch import save_file
if sys.argv[2:]:
    weights = torch.load(sys.argv[2], map_location="cpu", weights_only=True)
else:
    from torchvision.models import AlexNet_Weights
    weights = AlexNet_Weights.IMAGENET1K_V1.get_state_dict()
partial = f"{sys.argv[1]}.{os.getpid()}"
save_file({key: value.contiguous() for key, value in weights.items()}, partial)
os.replace(partial, sys.argv[1])
"""


def get_weights_file_name(weights: str) -> str:
    """Return the file name under which `tfmel weights` stores the hub model `weights`."""
    return f"{weights.rpartition('/')[2]}.safetensors"


def check_architecture(name: str, model: str) -> None:
    """Reject a timm model `name` that has the shapes of `model` but another padding or input normalisation."""
    backbone, (architecture, _, tag) = BACKBONES[model], name.partition(".")
    if architecture != backbone.architecture or tag.startswith("ap_"):
        accepted = f"{backbone.architecture} files other than AdvProp" if backbone.architecture else "no timm files"
        example = f", such as {backbone.weights}" if backbone.weights else ""
        raise UserError(f"The weights {name} do not suit {model}, which takes {accepted}{example}")


def read_timm_name(path: Path) -> str | None:
    """Return `architecture.tag` of the checkpoint at `path`, if its name or its hub directory gives it."""
    if path.name != HUB_FILE:
        is_timm_name = "efficientnet" in path.stem or BACKBONES.resolve_name(path.stem)
        return (
            path.stem
            if path.suffix == ".safetensors" and is_timm_name and HUB_NAME_PATTERN.fullmatch(path.stem)
            else None
        )
    if (config := path.with_name("config.json")).exists():
        hub_config = read_json(config)
        return f"{hub_config.get('architecture')}.{hub_config.get('pretrained_cfg', {}).get('tag', '')}"
    return next((part.removeprefix(HUB_CACHE_PREFIX) for part in path.parts if part.startswith(HUB_CACHE_PREFIX)), None)


def find_local_weights(weights: str, model: str) -> Path | None:
    """Return the file for `weights` if it is available without the network."""
    path = Path(weights).expanduser()
    if path.is_dir():
        name = get_weights_file_name(get_default_weights(model))
        path = path / name if (path / name).exists() else path / HUB_FILE
    if path.is_file():
        if timm_name := read_timm_name(path):
            check_architecture(timm_name, model)
        return path

    match = HUB_NAME_PATTERN.fullmatch(weights)
    if not match:
        raise UserError(f"No weights file at {path}. Set weights to a file, a run, a timm name, auto or none")
    check_architecture(match["name"], model)
    user_paths = [
        Path(directory) / get_weights_file_name(weights) for directory in [os.environ.get("TFMEL_WEIGHTS")] if directory
    ]
    for candidate in [
        *user_paths,
        *default_paths.find_attached_files(get_weights_file_name(weights)),
        get_converted_directory() / get_weights_file_name(weights),
    ]:
        if candidate.is_file():
            return candidate

    from huggingface_hub import try_to_load_from_cache

    cached = try_to_load_from_cache(f"timm/{match['name']}", HUB_FILE)
    return Path(cached) if isinstance(cached, str) else None


def get_converted_directory() -> Path:
    """Return the cache directory of checkpoints converted from PyTorch's format."""
    return Path.home() / ".cache" / "tfmel-weights"


def convert_with_pytorch(file: Path | None) -> Path:
    """Convert a PyTorch state dict, or for None torchvision's AlexNet, to a cached `.safetensors` file."""
    converted = get_converted_directory() / get_weights_file_name(compute_checksum(file) if file else ALEXNET_WEIGHTS)
    if not converted.exists():
        with suppress(OSError):
            converted.parent.mkdir(parents=True, exist_ok=True)
        if not os.access(converted.parent, os.W_OK):  # a read-only home directory only costs the caching
            converted = Path(tempfile.mkdtemp(prefix="tfmel-weights-"), converted.name)
        python = os.environ.get("TFMEL_TORCH_PYTHON", sys.executable)
        result = subprocess.run(
            [python, "-c", CONVERSION_SCRIPT, converted, *filter(None, [file])], capture_output=True, text=True
        )
        if result.returncode:
            cause = result.stderr.strip().rpartition("\n")[2]
            requirement = (
                "a state dict, and PyTorch" if file else "torchvision and the internet, or `tfmel weights alexnet`"
            )
            raise UserError(
                f"Cannot get the weights {file or ALEXNET_WEIGHTS} ({cause}). They need {requirement}. "
                "To start from random weights, add --set weights=none"
            )
    return converted


def fetch_weights(weights: str, model: str) -> Path:
    """Return a local file for the `weights` of `model`, downloading or converting it if necessary."""
    if local_path := find_local_weights(weights, model):
        return convert_with_pytorch(local_path) if local_path.suffix in PYTORCH_SUFFIXES else local_path
    if model == "alexnet":
        return convert_with_pytorch(None)

    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(f"timm/{weights.removeprefix('timm/')}", HUB_FILE))
    except Exception as error:  # each release of the hub's client has its own family of network errors
        raise UserError(
            f"Cannot download {weights} ({type(error).__name__}). Where there is internet, run "
            f"`tfmel weights {model} --out DIR`; then attach that directory, or add --set weights=DIR. "
            "To start from random weights, add --set weights=none"
        ) from error
