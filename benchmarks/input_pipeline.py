"""input_pipeline.py [SIZE]: CPU ms per image from JPEG to augmented `uint8`, beside Pillow and albumentations."""

import io
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from common import PEERS_DIRECTORY, TORCH_PYTHON, get_environment_path, measure_command
from PIL import Image

from tfmel.augmentation.policies import AugmentationPolicy
from tfmel.pipeline.mixing import find_nearest_images, sample_mixup, sample_smote
from tfmel.pipeline.plans import plan_training
from tfmel.pipeline.tf_data import TfDataPipeline
from tfmel.records.staging import stage_images
from tfmel.utils.system import configure_allocator

ALBUMENTATIONS = """
import sys, time, cv2, albumentations as A
cv2.setNumThreads(1)
size, paths = int(sys.argv[1]), sys.argv[2:]
affines = [{"shear": {"x": (-17, 17), "y": 0}}, {"shear": {"x": 0, "y": (-17, 17)}}, {"rotate": (-30, 30)}]
affines += [{"translate_percent": {"x": (-0.45, 0.45), "y": 0}}, {"translate_percent": {"x": 0, "y": (-0.45, 0.45)}}]
ops = [A.Affine(**affine, fill=128) for affine in affines]
ops += [A.AutoContrast(), A.InvertImg(), A.Equalize(), A.Solarize(), A.Posterize((4, 7)), A.Sharpen()]
ops += [A.RandomBrightnessContrast(0.9, 0), A.RandomBrightnessContrast(0, 0.9), A.ColorJitter(0, 0, 0.9, 0)]
ops += [A.CoarseDropout()]
crop = A.RandomResizedCrop((size, size), scale=(0.7, 1))
transform = A.Compose([A.SomeOf(ops, 2), crop, A.HorizontalFlip(), A.VerticalFlip()])
start_time = time.process_time()
for path in paths * 200:
    transform(image=cv2.imread(path, cv2.IMREAD_COLOR_RGB))
print(1000 * (time.process_time() - start_time) / (200 * len(paths)))
"""
EXAMPLE_COUNT = 1600
size = int(sys.argv[1]) if sys.argv[1:] else 384
sys.path.append(str(PEERS_DIRECTORY))
configure_allocator()


def measure_cpu_ms(function) -> float:
    function()
    start_time = time.process_time()
    function()
    return 1000 * (time.process_time() - start_time) / EXAMPLE_COUNT


with tempfile.TemporaryDirectory() as work_directory:
    from pillow_augment import train_transform

    originals = sorted((get_environment_path("TFMEL_TEST_DATA") / "fullsize").glob("*.jpg"))
    images = stage_images(originals.__getitem__, len(originals), size, Path(work_directory, "spool")).locations
    jpegs, rows = [images.read(row) for row in range(len(images))], np.arange(EXAMPLE_COUNT) % len(images)
    paths = [Path(work_directory, f"{number}.jpg") for number in range(len(jpegs))]
    for path, jpeg in zip(paths, jpegs, strict=True):
        path.write_bytes(jpeg)
    seeds = np.random.default_rng(0).integers(2**62, size=(EXAMPLE_COUNT, 2))

    pillow_ms = measure_cpu_ms(
        lambda: sum(np.asarray(train_transform(Image.open(io.BytesIO(jpegs[row])), size)).size for row in rows)
    )
    measurement = measure_command(TORCH_PYTHON, "-c", ALBUMENTATIONS, size, *paths, NO_ALBUMENTATIONS_UPDATE="1")
    albumentations = float(measurement.output)
    print(f"Pillow {pillow_ms:.2f} ms, albumentations {albumentations:.2f} ms")
    melanomas, rng = np.arange(len(images)), np.random.default_rng(0)
    blends = {
        "smote": sample_smote(rows, melanomas, find_nearest_images(images, melanomas), 1.0, rng),
        "mixup": sample_mixup(EXAMPLE_COUNT, 32, 0.4, rng),
    }

    def print_cpu_time(name: str, augment: str = "none", on_device: bool = False, **probabilities: float) -> None:
        policy, blend = AugmentationPolicy(augment, **probabilities), {name: blends[name]} if name in blends else {}
        plan = plan_training(rows, np.zeros((EXAMPLE_COUNT, 2), "float32"), seeds, 32, policy, **blend)
        batches = TfDataPipeline(images, size, on_device).build_batches(plan)
        tfmel_ms = measure_cpu_ms(lambda: sum(1 for _ in batches))
        ratios = f"{tfmel_ms / pillow_ms:.2f} of Pillow, {tfmel_ms / albumentations:.2f} of albumentations"
        print(f"{name}: {tfmel_ms:.2f} ms ({ratios}); four cores would supply {4000 / tfmel_ms:.0f} images/s")

    for augment in ("none", "crop", "affine", "mild", "uniform", "winner"):
        print_cpu_time(f"augment={augment}", augment)
    print_cpu_time("augment=uniform augment_on=device, the host's part", "uniform", on_device=True)
    print_cpu_time("hair", hair=1.0)
    print_cpu_time("frame", frame=1.0)
    for name in blends:
        print_cpu_time(name)
