import numpy as np
import pytest
from helpers import generate_image

from tfmel.augmentation.policies import AugmentationPolicy
from tfmel.inference.views import ViewSampler, compute_view_seeds
from tfmel.pipeline.plans import prefix_parameters


# Compiling `winner` takes five seconds.
@pytest.mark.parametrize(
    ("name", "count"), [("uniform", 120), ("affine", 10), pytest.param("winner", 60, marks=pytest.mark.oracle)]
)
def test_random_views_equal_the_pipelines(name, count):
    from tfmel.pipeline.tf_data import compile_augmentation

    pixels, hashes, policy = np.asarray(generate_image(0, 32)), np.array([2**61 + 5]), AugmentationPolicy(name)
    columns = prefix_parameters(policy.sample_parameters(compute_view_seeds(7, 2, hashes, count)))
    augment = compile_augmentation(policy)
    expected = np.array(
        [augment(pixels, {key: values[row] for key, values in columns.items()}) for row in range(count)]
    )
    errors = np.abs(ViewSampler(count, name, 7).build_random_views(pixels[None], hashes, 2).astype(int) - expected)
    assert (errors > 0).mean() < 2e-3 and errors.mean(axis=(1, 2, 3)).max() < 0.1


def test_dihedral_views_are_the_eight_symmetries_in_order():
    pixels = np.random.default_rng(0).integers(0, 256, (2, 5, 5, 3), "uint8")
    flips = [pixels, pixels[:, ::-1, ::-1], pixels[:, :, ::-1], pixels[:, ::-1]]
    expected = np.stack([*flips, *(view.swapaxes(1, 2) for view in flips)], axis=1).reshape(16, 5, 5, 3)
    np.testing.assert_array_equal(ViewSampler(8, None, 0).build_dihedral_views(pixels), expected)
