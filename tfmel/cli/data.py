"""The flags of data sets and of the models of their tables."""

from typing import Any

import click

from tfmel.cli.common import (
    COLUMN_ROLES,
    build_config_options,
    call_command,
    cli,
    combine_decorators,
    device_options,
    format_example,
    label_options,
)

task_options = combine_decorators(
    click.option("--task", metavar="melanoma|malignancy|binary|multiclass", help="What to learn.  [default: melanoma]"),
    click.option("--positive", multiple=True, metavar="VALUE", help="A positive value, for --task binary."),
)


@cli.command(epilog=format_example("demo --out tfmel-demo"))
@click.option("--out", metavar="DIR", help="The output directory.  [default: tfmel-demo]")
@device_options
def demo(**options: Any) -> None:
    """Run the full workflow on synthetic images, offline."""
    call_command("demo", options)


@cli.command(
    epilog=format_example(
        "pack HAM10000 --out records --size 256 --task multiclass --test-fraction 0.2",
        "pack photos --out records --task binary --target-column grade --positive high --test-where clinic=B",
    )
)
@click.argument("source", required=False)
@click.option("--out", metavar="RECORDS", help="The output directory.  [default: tfrecords/data]")
@click.option("--size", type=int, help="The size of the stored images, in pixels.  [default: 384]")
@click.option("--folds", type=int, help="The number of folds.  [default: those of a fold column, else 5]")
@task_options
@click.option("--min-class-size", type=int, metavar="N", help="For multiclass, leave out classes with fewer images.")
@click.option("--test-fraction", type=float, metavar="F", help="Lock this fraction of the images as a test set.")
@click.option("--test-where", multiple=True, metavar="COLUMN=VALUE", help="Lock the matching images as a test set.")
@click.option("--seed", type=int, help="The seed of the folds and of the test set.  [default: 42]")
@click.option("--remove-hair", metavar="blackhat|rpca", help="Inpaint dark hair. `predict` then does the same.")
@label_options
def pack(**options: Any) -> None:
    """Turn images and labels into TFRecords, split into folds."""
    call_command("pack", options)


@cli.command(
    epilog=format_example(
        "tabular train.csv --test test.csv --out runs/tabular",
        "tabular records --stack runs/b0 --set metadata_columns=diameter_mm,skin_type --out runs/stack",
    )
)
@click.argument("source", metavar="TABLE_OR_RECORDS")
@click.option("--out", metavar="RUN", help="The run's directory.  [default: runs/CONFIG]")
@build_config_options("tabular")
@click.option("--test", metavar="TABLE", help="The rows to write a submission for.  [default: the records' test set]")
@click.option("--stack", multiple=True, metavar="RUN_OR_OOF_CSV", help="A model whose scores the trees correct.")
@task_options
@combine_decorators(
    *(click.option(f"--{role}-column", metavar="HEADER", help=f"A table's {role} column.") for role in COLUMN_ROLES)
)
def tabular(**options: Any) -> None:
    """Train XGBoost on the metadata, alone or on top of other runs' scores."""
    call_command("tabular", options)


@cli.command(epilog=format_example("blend runs/b0 runs/tabular --method fitted --metric pauc --out runs/blend"))
@click.argument("inputs", metavar="RUN_OR_OOF_CSV...", nargs=-1, required=True)
@click.option("--out", metavar="RUN", help="The new run's directory.  [default: runs/blend]")
@click.option("--method", metavar="logits|ranks|grid|fitted", help="The blending method.  [default: logits]")
@click.option("--metric", metavar="NAME", help="What grid and fitted optimise, such as pauc.  [default: auto]")
@click.option("--submission", multiple=True, metavar="CSV", help="One for each input.  [default: those beside them]")
@click.option("--common", is_flag=True, help="Where the inputs hold different images, use those that all share.")
def blend(**options: Any) -> None:
    """Blend runs or out-of-fold CSVs into a new run."""
    call_command("blend", options)
