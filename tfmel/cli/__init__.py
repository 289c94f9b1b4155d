"""The command line. It only parses: each command calls the function of its name in `tfmel`."""

import sys
from collections.abc import Sequence

import click

import tfmel
from tfmel.cli import data, inference, results, training  # noqa: F401 - each registers its commands
from tfmel.cli.common import cli


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command line on `arguments`. Returns on success, so that `%run` in a notebook prints no `SystemExit`."""
    try:
        cli.main(arguments, "tfmel", standalone_mode=False)
    except (tfmel.UserError, click.UsageError, PermissionError) as error:
        message = error.format_message() if isinstance(error, click.UsageError) else error
        print(f"Error: {message}", file=sys.stderr)
        sys.exit(2)
    except click.Abort:
        sys.exit(130)
