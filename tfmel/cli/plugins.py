"""The `--plugin` option."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import click


def plugin_option(command: Callable[..., None]) -> Callable[..., None]:
    """Add `--plugin`, whose files are loaded before `command` runs, and are not among its arguments."""

    @click.option(
        "--plugin",
        multiple=True,
        metavar="FILE.py",
        help="A Python file that registers backbones, losses or augmentations.",
    )
    @wraps(command)
    def run_command(plugin: tuple[str, ...], **options: Any) -> None:
        if plugin:
            from tfmel.models.plugins import load_plugins

            load_plugins(plugin, options.get("device") or "auto", options.get("backend") or "auto")
        command(**options)

    return run_command
