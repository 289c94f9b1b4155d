"""The flags of training."""

from typing import Any

import click

from tfmel.cli.common import (
    build_config_options,
    call_command,
    cli,
    device_options,
    format_example,
    parse_key_values,
    records_options,
)
from tfmel.cli.plugins import plugin_option


@cli.command(epilog=format_example("train --records records --out runs/a --config fast --set model=convnext-tiny"))
@records_options
@click.option("--out", metavar="RUN", help="The run's directory.  [default: runs/CONFIG]")
@build_config_options()
@click.option("--fold", type=int, multiple=True, help="A fold to train, counted from 0.  [default: all]")
@device_options
@click.option("--resume-from", multiple=True, metavar="RUN", help="Import folds from a copy of this run.")
@click.option("--coordinator", metavar="HOST:PORT", help="On several hosts: the address of process 0.")
@click.option("--num-processes", type=int, help="On several hosts: their number.")
@click.option("--process-id", type=int, help="On several hosts: the index of this one, from 0.")
@plugin_option
def train(**options: Any) -> None:
    """Train a run, or resume an interrupted one."""
    call_command("train", options)


@cli.command(epilog=format_example("tune --records records --search lr=1e-4:5e-3:log --set metric=pauc"))
@records_options
@click.option("--out", metavar="DIR", help="The search's directory.  [default: tuning]")
@build_config_options("fast")
@click.option(
    "--search", multiple=True, metavar="KEY=RANGE", callback=parse_key_values, help="LOW:HIGH[:log] or A,B,C."
)
@click.option("--trials", type=int, help="The number of trials.  [default: 20]")
@click.option("--fold", type=int, multiple=True, help="A fold to search on.  [default: the first not held out]")
@click.option("--hold-out", type=int, help="The fold that the search never sees.  [default: the first]")
@device_options
@plugin_option
def tune(**options: Any) -> None:
    """Run or resume a hyperparameter search."""
    call_command("tune", options)


@cli.command(epilog=format_example("preview records --set augment=strong"))
@click.argument("source", metavar="[RECORDS]", required=False)
@click.option("--records", metavar="RECORDS", help="The same as the argument, spelt as in `train`.")
@click.option("--out", metavar="PNG", help="The image file to write.  [default: preview.png]")
@build_config_options()
@click.option("--rows", type=int, help="The number of images.  [default: 6]")
@click.option("--columns", type=int, help="The versions of each image.  [default: 8]")
@plugin_option
def preview(source: str | None, **options: Any) -> None:
    """Draw a grid of augmented images."""
    call_command("preview", options | {"records": source or options["records"]})


@cli.command(epilog=format_example("weights --list", "weights convnext-tiny dinov2-small --out weights"))
@click.argument("models", nargs=-1)
@click.option("--list", is_flag=True, help="Show the backbones and their default weights, and fetch nothing.")
@click.option("--out", metavar="DIR", help="The output directory.  [default: weights]")
@plugin_option
def weights(**options: Any) -> None:
    """Fetch pretrained weights, for use without internet."""
    call_command("weights", options)


@cli.command(epilog=format_example("doctor"))
def doctor() -> None:
    """Show the hardware, versions and weights, and any problems."""
    call_command("doctor", {})
