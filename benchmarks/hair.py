"""hair.py [SHEET.png]: both hair removals on real images with hair hair_mask on, against the originals."""

import io
import sys
import time

import numpy as np
from common import get_environment_path
from PIL import Image
from threadpoolctl import threadpool_limits

from tfmel.augmentation.array_ops import get_array_ops
from tfmel.augmentation.policies import AugmentationPolicy
from tfmel.imaging.hair_removal import HAIR_REMOVAL_METHODS, remove_image_hair
from tfmel.imaging.preprocessing import preprocess_image

threadpool_limits(1)
data, sheet = get_environment_path("TFMEL_TEST_DATA"), []
sets = {
    384: sorted([*data.glob("isic_archive/*.jpg"), *data.glob("fullsize/*.jpg")]),
    128: sorted(data.glob("ham128/images/*.jpg"))[::40],
}


def compute_psnr(images: np.ndarray, truth: np.ndarray, where: np.ndarray | slice = slice(None)) -> float:
    return 10 * np.log10(255**2 / np.mean((images[where].astype(float) - truth[where]) ** 2))


for size, paths in sets.items():
    clean = np.stack([Image.open(io.BytesIO(preprocess_image(path, size).jpeg)) for path in paths])
    policy, seeds = AugmentationPolicy("none", hair=1.0), np.arange(len(clean))[:, None] * [1, 0]
    hairy = np.asarray(policy.apply(get_array_ops("jax"), clean, policy.sample_parameters(seeds)))
    hair_mask, versions = (hairy != clean).any(-1), [clean, hairy]
    print(
        f"{len(paths)} images at {size} px, {compute_psnr(hairy, clean):.1f} dB, "
        f"{compute_psnr(hairy, clean, hair_mask):.1f} under hair"
    )
    for method in HAIR_REMOVAL_METHODS:
        start_time = time.process_time()
        versions.append(np.stack([remove_image_hair(image, method) for image in hairy]))
        cpu_ms = 1000 * (time.process_time() - start_time) / len(paths)
        changed = np.mean([(remove_image_hair(image, method) != image).any(-1).mean() for image in clean])
        print(
            f"  {method}: {compute_psnr(versions[-1], clean):.1f} dB, "
            f"{compute_psnr(versions[-1], clean, hair_mask):.1f} dB under the hair; "
            f"changes {changed:.1%} of an original's pixels; {cpu_ms:.0f} CPU ms an image"
        )
    sheet = sheet or [np.hstack([version[k] for version in versions]) for k in range(0, 40, 10)]
for path in sys.argv[1:]:
    Image.fromarray(np.vstack(sheet)).save(path)
