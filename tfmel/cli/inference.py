"""The flags of using a trained model."""

from typing import Any

import click

from tfmel.cli.common import call_command, cli, device_options, format_example, scoring_arguments
from tfmel.cli.plugins import plugin_option


@cli.command(
    epilog=format_example(
        "predict runs/fast new-images --out scores.csv",
        "predict runs/fast new-images --out scores.csv --details --calibrate --sensitivity 0.95",
    )
)
@scoring_arguments
@click.option("--out", required=True, metavar="CSV", help="The file to write.")
@click.option("--calibrate", is_flag=True, help="Apply the calibration fitted on the run's out-of-fold scores.")
@click.option("--sensitivity", type=float, metavar="0.95", help="Flag images at the threshold for this sensitivity.")
@click.option("--threshold", type=float, metavar="T", help="Flag images whose score is at least this.")
@click.option("--details", is_flag=True, help="Add the columns fold_std, ood_score and is_ood.")
@device_options
@plugin_option
def predict(**options: Any) -> None:
    """Score images, DICOMs, directories, records or tables with a run or an export."""
    call_command("predict", options)


@cli.command(epilog=format_example("embed runs/fast new-images --out embeddings.npz"))
@scoring_arguments
@click.option("--out", required=True, metavar="FILE.npz", help="The file to write.")
@click.option("--fold", type=int, help="The fold whose network is used.  [default: the first]")
@device_options
@plugin_option
def embed(**options: Any) -> None:
    """Write each image's embedding in one fold's network."""
    call_command("embed", options)


@cli.command(epilog=format_example("explain runs/fast lesion.jpg --out explanations"))
@scoring_arguments
@click.option("--out", metavar="DIR", help="The output directory.  [default: explanations]")
@device_options
@plugin_option
def explain(**options: Any) -> None:
    """Draw Grad-CAM overlays."""
    call_command("explain", options)


@cli.command(epilog=format_example("export runs/fast --format onnx --out model"))
@click.argument("run")
@click.option("--out", metavar="DIR", help="The output directory.  [default: RUN/export]")
@click.option("--format", multiple=True, metavar="keras|savedmodel|onnx|litert", help="[default: all four]")
@click.option("--fold", type=int, multiple=True, help="A fold to include.  [default: all]")
@plugin_option
def export(**options: Any) -> None:
    """Write a run as a directory that scores images without tfmel."""
    call_command("export", options)


@cli.command(epilog=format_example("serve runs/fast --port 8080"))
@click.argument("run")
@click.option("--port", type=int, help="The port on 127.0.0.1, or 0 for a free one.  [default: 8000]")
@device_options
@plugin_option
def serve(**options: Any) -> None:
    """Score images from a web page or over HTTP, on this computer only."""
    call_command("serve", options)
