"""Score images with the model in this directory, as `tfmel predict --details` does.

    python predict.py IMAGE_OR_DIRECTORY... [--out scores.csv] [--calibrate] [--sensitivity 0.95]

In a program, `load().predict(images, metadata)` takes paths, bytes, PIL images or arrays, and returns the columns.
"""

import argparse
import csv
import sys
from contextlib import nullcontext, redirect_stdout
from pathlib import Path

from tfmel.imaging.decoding import IMAGE_SUFFIXES
from tfmel.inference.export_format import read_export
from tfmel.inference.model import Model
from tfmel.records.columns import format_cell
from tfmel.utils.errors import UserError
from tfmel.utils.spreadsheets import escape_name


def load(runtime: str | None = None) -> Model:
    """Return the model, in `runtime` or else in the first exported format whose runtime is installed."""
    return read_export(Path(__file__).resolve().parent, runtime)


def list_images(path: Path) -> list[Path]:
    """Return `path`, or the images at any depth below it."""
    if not path.is_dir():
        return [path]
    if not (images := sorted(file for file in path.rglob("[!.]*") if file.suffix.lower() in IMAGE_SUFFIXES)):
        raise UserError(f"No images in {path}")
    return images


def score_files(inputs: list[Path], out: Path | None, metadata: Path | None, runtime: str, **options: float) -> None:
    if out is not None and out.exists():
        raise UserError(f"{out} exists. Move it, or choose another --out")
    with redirect_stdout(sys.stderr):  # keeps messages out of the table
        images = [image for path in inputs for image in list_images(path)]
        columns = load(runtime).predict(images, metadata, **options)
    with nullcontext(sys.stdout) if out is None else out.open("x", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(columns)
        writer.writerows(
            [format_cell(escape_name(cell)) for cell in row] for row in zip(*columns.values(), strict=True)
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("inputs", nargs="+", type=Path, help="images, or directories of them")
    parser.add_argument("--out", type=Path, help="a new CSV file (default: standard output)")
    parser.add_argument("--metadata", type=Path, help="a table with image_name and the model's metadata columns")
    parser.add_argument("--calibrate", action="store_true", help="apply the calibration")
    parser.add_argument("--sensitivity", type=float, help="add `flagged`, at the threshold for this sensitivity")
    parser.add_argument("--threshold", type=float, help="add `flagged`: whether `target` is at least this")
    parser.add_argument("--runtime", help="onnx, litert, keras or savedmodel")
    try:
        score_files(**vars(parser.parse_args()))
    except (UserError, OSError) as error:
        parser.exit(2, f"Error: {error}\n")
