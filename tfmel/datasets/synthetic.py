"""Synthetic lesions in Kaggle's layout, for the demo and the tests. They have no clinical validity."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image

from tfmel.config.categories import SEXES, SITES
from tfmel.utils.files import handle_write_errors, write_csv

IMAGES_PER_PATIENT = 4
CLINICS = ("North", "South", "West")
TINT_STRENGTH = 70  # in grey levels


def generate_noise_field(rng: np.random.Generator, grid_size: int, size: int) -> np.ndarray:
    """Return smooth noise of shape (`size`, `size`, 1), interpolated from a `grid_size` square of normal samples."""
    coarse = Image.fromarray(rng.standard_normal((grid_size, grid_size), "float32"))
    return np.asarray(coarse.resize((size, size), Image.Resampling.BICUBIC))[..., None]


def generate_lesion(rng: np.random.Generator, melanoma: bool, size: int, hue: float | None = None) -> Image.Image:
    """Return a `size`-pixel image. With `melanoma`, the lesion tends to be larger, darker and more irregular.

    A `hue` from 0 to 1 tints the lesion.
    """
    severity = np.clip(rng.normal(0.75 if melanoma else 0.25, 0.14), 0, 1)
    y, x = np.indices((size, size)) / size - rng.uniform(0.4, 0.6, (2, 1, 1))
    radius = 0.14 + 0.16 * severity + (0.005 + 0.04 * severity) * generate_noise_field(rng, 7, size)
    lesion_mask = np.clip((radius - np.hypot(x, y)[..., None]) * 30, 0, 1)
    skin = np.array([222, 176, 156]) + rng.normal(0, 8, 3) + 5 * generate_noise_field(rng, 14, size)
    pigment = (
        np.array([165, 112, 80])
        - severity * np.array([105, 70, 25])
        + (4 + 26 * severity) * generate_noise_field(rng, 12, size)
    )
    if hue is not None:
        pigment = pigment + TINT_STRENGTH * np.cos(2 * np.pi * (hue - np.arange(3) / 3))
    return Image.fromarray(np.clip(skin + lesion_mask * (pigment - skin), 0, 255).astype("uint8"))


def generate_clinical_columns(rng: np.random.Generator, patients: np.ndarray, is_melanoma: np.ndarray) -> pd.DataFrame:
    """Return a clinic's own columns for images of `patients`.

    `diameter_mm` is informative, `breslow_mm` reveals `is_melanoma`, and `notes` stands for identifying text.
    """
    count = len(patients)
    return pd.DataFrame(
        {
            "clinic": np.array(CLINICS)[patients % len(CLINICS)],
            "diameter_mm": rng.lognormal(1.5 + 0.5 * is_melanoma, 0.35).round(1),
            "skin_type": rng.choice(["I", "II", "III", "IV"], count)[patients],
            "breslow_mm": np.where(is_melanoma, rng.lognormal(0, 0.6, count).round(1), np.nan),
            "notes": [f"CANARY-{number:06d}" for number in rng.integers(10**6, size=count)],
        }
    )


def generate_dataset(
    directory: Path,
    train: int,
    test: int,
    size: int = 64,
    seed: int = 0,
    melanoma_share: float = 0.2,
    classes: Sequence[str] = (),
    clinical_columns: bool = False,
) -> Path:
    """Write images, `train.csv` and `test.csv` to `directory`, and return it.

    Args:
        directory: The output directory.
        train: The number of training images.
        test: The number of test images.
        size: The side of each image in pixels.
        seed: The random seed, which is also part of every name.
        melanoma_share: The fraction of images with target 1.
        classes: Diagnoses to generate instead, each with its own hue and rarer than the one before. There is then
            no `target` column.
        clinical_columns: Whether to add those of `generate_clinical_columns`.
    """
    rng = np.random.default_rng(seed)
    for split, count in (("train", train), ("test", test)):
        patients = np.arange(count) // IMAGES_PER_PATIENT
        targets = (rng.permutation(count) < melanoma_share * count).astype(int)
        diagnoses, hues = np.where(targets, "melanoma", "nevus"), [None] * count
        if classes:
            bounds = np.cumsum(1 / np.arange(2, len(classes) + 2))
            indices = np.searchsorted(bounds / bounds[-1] * count, rng.permutation(count), side="right")
            diagnoses, hues = np.array(classes)[indices], (indices / len(classes)).tolist()
            targets = (diagnoses == "melanoma").astype(int)
        table = pd.DataFrame(
            {
                "image_name": [f"made{seed}_{split}_{number:05d}" for number in rng.permutation(count)],
                "patient_id": [f"made{seed}_{split}_patient{patient}" for patient in patients],
                "sex": rng.choice(SEXES, count)[patients],
                "age_approx": rng.integers(4, 18, count)[patients] * 5,
                "anatom_site_general_challenge": rng.choice(SITES, count),
            }
        )
        with handle_write_errors(directory):
            (directory / "jpeg" / split).mkdir(parents=True, exist_ok=True)
            for name, target, hue in zip(table.image_name, targets, hues, strict=True):
                generate_lesion(rng, target, size, hue).save(directory / "jpeg" / split / f"{name}.jpg", quality=92)
        if clinical_columns:  # from their own generator, so that the images are the same without them
            table = table.join(generate_clinical_columns(np.random.default_rng([seed, count]), patients, targets == 1))
        if split == "train":
            table = table.assign(diagnosis=diagnoses) if classes else table.assign(diagnosis=diagnoses, target=targets)
        if count:
            write_csv(directory / f"{split}.csv", table)
    return directory
