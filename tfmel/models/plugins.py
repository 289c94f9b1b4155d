"""Running the plugin files that the user names. Nothing stored in a run ever reaches this module."""

import importlib.util
import sys
import traceback
from collections.abc import Sequence
from importlib.machinery import SourceFileLoader
from pathlib import Path

from tfmel.utils.errors import UserError
from tfmel.utils.files import PathLike, to_paths

_loaded_files: list[Path] = []


def load_plugins(files: PathLike | Sequence[PathLike], device: str = "auto", backend: str = "auto") -> None:
    """Execute `files`, which call `register_backbone`, `register_loss` or `register_augmentation`.

    Args:
        files: Python files.
        device: As in `train`. With `backend`, it selects Keras's backend, which a plugin's `import keras` would fix.
        backend: As in `train`.

    Example:
        >>> tfmel.load_plugins("my_backbone.py")
    """
    from tfmel.distribute.devices import load_keras, select_devices

    paths = [path.resolve() for path in to_paths(files)]
    for path in paths:
        if not path.is_file():
            raise UserError(f"No plugin file at {path}. Give --plugin a Python file")
    if paths:
        load_keras(select_devices(device, backend).backend)
    for path in paths:
        execute_plugin(path)


def execute_plugin(path: Path) -> None:
    """Execute `path` as a module. Raises `UserError`, with the line number, if it fails."""
    name = f"tfmel_plugin_{len(_loaded_files)}"
    loader = SourceFileLoader(name, str(path))
    # In `sys.modules`, since dataclasses and Keras's serialisation look a class's module up there.
    module = sys.modules[name] = importlib.util.module_from_spec(importlib.machinery.ModuleSpec(name, loader))
    module.__file__ = str(path)
    try:
        exec(loader.source_to_code(path.read_bytes(), path), vars(module))
    except Exception as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        location = f" at line {frames[-1].lineno}" if frames else ""
        cause = " ".join(str(error).split())
        raise UserError(f"The plugin {path} failed{location}: {type(error).__name__}: {cause}") from error
    _loaded_files.append(path)


def list_plugin_files() -> list[str]:
    """Return the files that this process has loaded, for a subprocess to load too."""
    return list(map(str, dict.fromkeys(_loaded_files)))
