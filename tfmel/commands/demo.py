"""`tfmel demo`: the full workflow on synthetic images, offline."""

from typing import Any

from tfmel.commands.pack import pack
from tfmel.commands.train import train
from tfmel.datasets.synthetic import generate_dataset
from tfmel.utils.files import PathLike, to_paths
from tfmel.utils.logs import logger
from tfmel.utils.outputs import check_outputs

TRAIN_IMAGE_COUNT, TEST_IMAGE_COUNT, IMAGE_SIZE = 800, 100, 48


def demo(out: PathLike = "tfmel-demo", *, device: str = "auto", backend: str = "auto") -> dict[str, Any]:
    """Generate images, pack them, train five folds of a tiny network and write a submission.

    Args:
        out: The directory for the images, records and run.
        device: `auto`, `tpu`, `gpu` or `cpu`.
        backend: `auto`, `tensorflow` or `jax`.

    Returns:
        The run's summary.

    Example:
        >>> tfmel.demo("tfmel-demo")["auc"]
    """
    (out,) = to_paths(out)
    images, records = out / "demo-images", out / "demo-records"
    # The images have generated names, so only the tables can collide with a user's files.
    tables = [images / "train.csv", images / "test.csv"]
    check_outputs(tables, is_own=lambda path: f"\nmade0_{path.stem}_".encode() in path.read_bytes())
    logger.info(f"Generating {TRAIN_IMAGE_COUNT + TEST_IMAGE_COUNT} synthetic lesions in {images}")
    generate_dataset(images, TRAIN_IMAGE_COUNT, TEST_IMAGE_COUNT)
    pack(images, records, size=IMAGE_SIZE)
    return train(records, out / "run", config="demo", device=device, backend=backend)
