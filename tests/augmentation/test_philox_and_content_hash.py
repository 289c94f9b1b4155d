"""The random streams and the content hash against TensorFlow's."""

import numpy as np
import pytest
from augmentation_helpers import compile_function, for_each_library, import_tensorflow, make_seeds

from tfmel.augmentation.content_hash import compute_content_hashes
from tfmel.augmentation.philox import derive_states, generate_blocks, sample_uniform

SEEDS = np.concatenate([make_seeds(4), [[0, 0], [3, 7], [2**31, 2**32], [-1, 2**63 - 1]]])


def sample_with_tensorflow(shape, **options):
    tf = import_tensorflow()
    # Only the compiled op gives these streams.
    sample = tf.function(
        lambda seed: tf.random.stateless_uniform(shape, seed, alg="philox", **options),
        jit_compile=True,
        autograph=False,
    )
    return np.stack([sample(seed) for seed in SEEDS])


@pytest.mark.parametrize("count", [3, 42])
def test_sample_uniform_matches_tensorflow(count):
    # Enough rows for several chunks.
    actual = sample_uniform(np.tile(SEEDS, (3000, 1)), count)
    np.testing.assert_array_equal(actual, np.tile(sample_with_tensorflow([count]), (3000, 1)), strict=True)


@for_each_library
def test_generate_blocks_on_a_device_matches_tensorflow(library):
    def generate(xp, states):
        words = [states[:, index, None] for index in range(4)]
        return xp.stack(generate_blocks(words, xp.arange(50, "uint32"), xp.multiply_wide), 2)

    expected = sample_with_tensorflow([50, 4], minval=None, maxval=None, dtype="int32").view("uint32")
    np.testing.assert_array_equal(compile_function(library, generate)(derive_states(SEEDS)), expected)


def test_compute_content_hashes_matches_tensorflow():
    rng = np.random.default_rng(0)
    inputs = [rng.bytes(length) for length in rng.permutation([*range(65, 260), 4096, 20_001, 20_001])]
    expected = import_tensorflow().strings.to_hash_bucket_fast(inputs, 2**62).numpy()
    np.testing.assert_array_equal(compute_content_hashes(inputs), expected, strict=True)
    assert compute_content_hashes(inputs[:1]).tolist() == [expected[0]]
    assert compute_content_hashes([]).shape == (0,)


def test_compute_content_hashes_rejects_short_inputs():
    with pytest.raises(ValueError, match="longer than 64 bytes, got 64"):
        compute_content_hashes([bytes(100), bytes(64)])


def test_tensorflow_has_the_private_optimization_barrier():
    tf = import_tensorflow()
    from tensorflow.compiler.tf2xla.python.xla import optimization_barrier

    function = tf.function(optimization_barrier, jit_compile=True, autograph=False)
    assert "opt-barrier" in function.experimental_get_compiler_ir(tf.ones(3))("hlo")
