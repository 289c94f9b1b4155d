"""The flags of reports and evaluations."""

from typing import Any

import click

from tfmel.cli.common import (
    call_command,
    cli,
    combine_decorators,
    device_options,
    format_example,
    label_options,
)
from tfmel.cli.plugins import plugin_option

CSV_ROLES = ("target", "score", "name", "patient", "lesion", "fold")


@cli.command(
    epilog=format_example(
        "report runs/b0 --by clinic --unit lesion",
        "report scores.csv --out paper --threshold 0.1",
        "report runs/b2 runs/b0",
    )
)
@click.argument("run", metavar="RUN_OR_CSV")
@click.argument("against", metavar="[OTHER]", required=False)
@click.option(
    "--out", metavar="DIR", help="A directory, or an .html file for the page alone.  [default: RUN, or report]"
)
@click.option("--by", multiple=True, metavar="COLUMN", help="Repeat the metrics for each value of this column.")
@click.option("--unit", metavar="image|lesion|patient", help="What to count and score.  [default: image]")
@click.option("--threshold", type=float, metavar="T", help="Flag scores from T up.  [default: for 90% sensitivity]")
@click.option("--records", metavar="RECORDS", help="The run's records if they have moved, or a table, for --by.")
@click.option("--positive", multiple=True, metavar="VALUE", help="A label of a CSV's positive class.")
@combine_decorators(
    *(click.option(f"--{role}-column", metavar="HEADER", help=f"A CSV's {role} column.") for role in CSV_ROLES)
)
def report(**options: Any) -> None:
    """Write the page, tables and figures of a run or a CSV of scores."""
    call_command("report", options)


@cli.command(epilog=format_example("evaluate runs/b0 records --out test", "evaluate runs/b0 clinic-images --out away"))
@click.argument("run")
@click.argument("source")
@click.option("--out", metavar="DIR", help="The output directory.  [default: evaluation]")
@click.option("--positive", multiple=True, metavar="VALUE", help="A positive label, if not that of a binary run.")
@label_options
@device_options
@plugin_option
def evaluate(**options: Any) -> None:
    """Score a run on its locked test set or another labelled set."""
    call_command("evaluate", options)


@cli.command(epilog=format_example("runs runs --metric pauc"))
@click.argument("folder", metavar="[DIR]", required=False)
@click.option("--out", "--csv", metavar="CSV", help="Also write the table here.")
@click.option("--metric", metavar="NAME", help="auc, pauc, brier and so on.  [default: the runs' own, else auc]")
def runs(**options: Any) -> None:
    """List the runs under a directory, best first."""
    call_command("runs", options)
