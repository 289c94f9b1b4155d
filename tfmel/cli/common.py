"""The command group, and the options that several commands share."""

from collections.abc import Callable
from typing import Any

import click

import tfmel
from tfmel.cli.choices import Group

Decorator = Callable[[Callable[..., None]], Callable[..., None]]
COLUMN_ROLES = ("name", "target", "diagnosis", "patient", "lesion", "fold", "sex", "age", "site")


def combine_decorators(*decorators: Decorator) -> Decorator:
    """Return one decorator that applies `decorators` as if stacked in order."""

    def decorate(function: Callable[..., None]) -> Callable[..., None]:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return decorate


def parse_key_values(_: click.Context, option: click.Parameter, pairs: tuple[str, ...]) -> dict[str, str]:
    """Parse the `KEY=VALUE` `pairs` of `option`. This is a click callback."""
    for pair in pairs:
        if "=" not in pair:
            raise tfmel.UserError(f"--{option.name} takes {option.metavar}, not {pair!r}")
    return {key.strip(): value.strip() for key, _, value in (pair.partition("=") for pair in pairs)}


def call_command(command: str, options: dict[str, Any]) -> None:
    """Call `tfmel.COMMAND` with `options`. Those that are None keep the function's defaults."""
    getattr(tfmel, command)(**{name: value for name, value in options.items() if value is not None})


def format_example(*commands: str) -> str:
    """Return an epilog that shows the arguments `commands` of `tfmel`. The escape keeps click from wrapping it."""
    return "\b\nExample:\n" + "\n".join(f"  tfmel {command}" for command in commands)


def build_config_options(default: str = "published") -> Decorator:
    """Return the `--config` and `--set` options, showing `default` in the help."""
    return combine_decorators(
        click.option(
            "--config", metavar="NAME_OR_FILE", help=f"A built-in config or a YAML file.  [default: {default}]"
        ),
        click.option(
            "--set", multiple=True, metavar="KEY=VALUE", callback=parse_key_values, help="Override a config value."
        ),
    )


label_options = combine_decorators(
    click.option("--labels", multiple=True, metavar="TABLE", help="A table to use instead of those found in SOURCE."),
    click.option("--skip-bad", is_flag=True, help="Skip invalid rows and unreadable images."),
    *(click.option(f"--{role}-column", metavar="HEADER", help=f"The {role} column.") for role in COLUMN_ROLES),
)
records_options = combine_decorators(
    click.option("--records", metavar="RECORDS", help="[default: tfrecords/data, else the attached dataset]"),
    click.option("--external", multiple=True, metavar="RECORDS", help="More records to train on."),
    click.option("--time-limit", metavar="8h30m", help="Save and stop before this much time has passed."),
)
scoring_arguments = combine_decorators(
    click.argument("run"),
    click.argument("inputs", nargs=-1, required=True),
    click.option("--skip-bad", is_flag=True, help="Skip unreadable images."),
)
device_options = combine_decorators(
    click.option("--device", metavar="auto|tpu|gpu|cpu", help="The hardware to use.  [default: auto]"),
    click.option("--backend", metavar="auto|tensorflow|jax", help="Keras's backend.  [default: auto]"),
)


@click.group(
    cls=Group,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
    invoke_without_command=True,
)
@click.version_option(tfmel.__version__, prog_name="tfmel")
@click.pass_context
def cli(context: click.Context) -> None:
    """Train a cross-validated skin-lesion classifier. Start with `tfmel demo`."""
    if context.invoked_subcommand is None:
        click.echo(context.get_help())
