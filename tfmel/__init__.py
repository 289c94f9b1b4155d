"""Train a cross-validated skin-lesion classifier. Each command is a function of the same name here."""

import importlib
import sys
from typing import TYPE_CHECKING, Any

# pip enforces `requires-python`, but uv ignores its upper bound and the scripts run from a clone, uninstalled.
if not (3, 12) <= sys.version_info[:2] <= (3, 14):
    print(
        f"Error: tfmel supports Python 3.12, 3.13 and 3.14, not {sys.version_info[0]}.{sys.version_info[1]}. "
        "Create its environment with `python3.14 -m venv .venv`",
        file=sys.stderr,
    )
    sys.exit(2)

from tfmel.utils.errors import UserError
from tfmel.utils.version import __version__ as __version__

if TYPE_CHECKING:
    from tfmel.augmentation.policies import register_augmentation
    from tfmel.commands.blend import blend
    from tfmel.commands.demo import demo
    from tfmel.commands.doctor import doctor
    from tfmel.commands.embed import embed
    from tfmel.commands.evaluate import evaluate
    from tfmel.commands.explain import explain
    from tfmel.commands.export import export
    from tfmel.commands.load import load
    from tfmel.commands.pack import pack
    from tfmel.commands.predict import predict
    from tfmel.commands.preview import preview
    from tfmel.commands.report import report
    from tfmel.commands.runs import runs
    from tfmel.commands.serve import serve
    from tfmel.commands.tabular import tabular
    from tfmel.commands.train import train
    from tfmel.commands.tune import tune
    from tfmel.commands.weights import weights
    from tfmel.models.plugins import load_plugins
    from tfmel.models.registry import register_backbone
    from tfmel.training.losses import register_loss

__all__ = [
    "UserError",
    "blend",
    "demo",
    "doctor",
    "embed",
    "evaluate",
    "explain",
    "export",
    "load",
    "load_plugins",
    "pack",
    "predict",
    "preview",
    "register_augmentation",
    "register_backbone",
    "register_loss",
    "report",
    "runs",
    "serve",
    "tabular",
    "train",
    "tune",
    "weights",
]
# Every other name is a command, in the module of that name.
EXTENSION_MODULES = {
    "load_plugins": "models.plugins",
    "register_augmentation": "augmentation.policies",
    "register_backbone": "models.registry",
    "register_loss": "training.losses",
}


def __getattr__(name: str) -> Any:
    # Commands load on first use, so that `--help` does not wait for pandas or TensorFlow.
    if name in __all__:
        return getattr(importlib.import_module("tfmel." + EXTENSION_MODULES.get(name, f"commands.{name}")), name)
    raise AttributeError(f"module 'tfmel' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
