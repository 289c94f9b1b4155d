"""Philox4x32-10 (Salmon et al., 2011), seeded as XLA-compiled `tf.random.stateless_uniform(alg="philox")` is.

Stored runs depend on these exact streams: they determine each seed's augmentation.
"""

from collections.abc import Callable, Sequence

import numpy as np

from tfmel.augmentation.array_ops import Array

ROUND_COUNT = 10
MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
KEY_INCREMENTS = (0x9E3779B9, 0xBB67AE85)
SEED_SCRAMBLING_KEY = np.array([[0x3EC8F720], [0x02461E29]], "uint32")
MANTISSA_BITS = 23
BLOCKS_PER_CHUNK = 2**14  # keeps the rounds' temporaries in the CPU's cache

MultiplyWide = Callable[[Array, int], tuple[Array, Array]]


def _multiply_wide(values: np.ndarray, constant: int) -> tuple[np.ndarray, np.ndarray]:
    product = values.astype("uint64")
    product *= constant
    low = product.astype("uint32")
    product >>= 32
    return product.astype("uint32"), low


def _run_rounds(counter: Sequence[Array], key: Sequence[Array], multiply_wide: MultiplyWide) -> Sequence[Array]:
    for _ in range(ROUND_COUNT):
        first_high, first_low = multiply_wide(counter[0], MULTIPLIERS[0])
        second_high, second_low = multiply_wide(counter[2], MULTIPLIERS[1])
        counter = (second_high ^ counter[1] ^ key[0], second_low, first_high ^ counter[3] ^ key[1], first_low)
        key = [word + np.uint32(increment) for word, increment in zip(key, KEY_INCREMENTS, strict=True)]
    return counter


def derive_states(seeds: np.ndarray) -> np.ndarray:
    """Scramble int64 seeds of shape (n, 2) into uint32 of shape (n, 4): the key, then the counter's high half."""
    words = np.ascontiguousarray(seeds, "<i8").view("<u4")
    return np.stack(_run_rounds(list(words.T), list(SEED_SCRAMBLING_KEY), _multiply_wide), axis=1)


def generate_blocks(states: Array, block_indices: Array, multiply_wide: MultiplyWide) -> Sequence[Array]:
    """Return the four uint32 words of each block, on the host or on a device.

    `block_indices` is uint32 and broadcasts against each of the four words in `states`.
    """
    return _run_rounds((block_indices, np.uint32(0), states[2], states[3]), states[:2], multiply_wide)


def sample_uniform(seeds: np.ndarray, count: int) -> np.ndarray:
    """Return float32 in [0, 1) of shape (n, count), from int64 seeds of shape (n, 2)."""
    block_indices = np.arange(-(-count // 4), dtype="uint32")[:, None]
    uniform = np.empty((len(block_indices), 4, len(seeds)), "float32")
    chunk_size = BLOCKS_PER_CHUNK // len(block_indices)
    states = np.ascontiguousarray(derive_states(seeds).T)
    for start in range(0, len(seeds), chunk_size):
        chunk = slice(start, start + chunk_size)
        for index, words in enumerate(generate_blocks(states[:, chunk], block_indices, _multiply_wide)):
            uniform[:, index, chunk] = words >> (32 - MANTISSA_BITS)
    uniform *= 2.0**-MANTISSA_BITS
    return uniform.reshape(4 * len(block_indices), len(seeds))[:count].T
