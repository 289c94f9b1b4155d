"""Hashes of encoded images, which seed test-time views so that a score depends on neither name nor position.

The hash is FarmHash's Fingerprint64. It is sequential within an input, so NumPy vectorises it across the inputs.
"""

from collections.abc import Sequence

import numpy as np

BLOCK_SIZE = 64
BUCKET_COUNT = 2**62
K0, K1, K2 = np.array([0xC3A5C85C97CB3127, 0xB492B66FBE98F273, 0x9AE16A3B2F90404F], "uint64")
SEED = 81


def _rotate_right(words: np.ndarray, bit_count: int) -> np.ndarray:
    return (words >> bit_count) | (words << (64 - bit_count))


def _shift_mix(words: np.ndarray) -> np.ndarray:
    return words ^ (words >> 47)


def _hash_pair(first: np.ndarray, second: np.ndarray, multiplier: np.ndarray) -> np.ndarray:
    return _shift_mix((second ^ _shift_mix((first ^ second) * multiplier)) * multiplier) * multiplier


def _hash_half_block(words: np.ndarray, first: np.ndarray, second: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    first = first + words[0]
    total = first + words[1] + words[2]
    return total + words[3], _rotate_right(second + first + words[3], 21) + _rotate_right(total, 44) + first


def _absorb_block(state: np.ndarray, words: np.ndarray, multiplier: np.ndarray, weight: int) -> None:
    """Update `state` (7, n) in place with one block's `words` (8, n)."""
    x, y, z, v0, v1, w0, w1 = state
    x = (_rotate_right(x + y + v0 + words[1], 37) * multiplier) ^ (w1 * weight)
    y = _rotate_right(y + v1 + words[6], 42) * multiplier + v0 * weight + words[5]
    z = _rotate_right(z + w0, 33) * multiplier
    v0, v1 = _hash_half_block(words[:4], v1 * multiplier, x + w0)
    w0, w1 = _hash_half_block(words[4:], z + w1, y + words[2])
    state[:] = z, y, x, v0, v1, w0, w1


def compute_content_hashes(encoded_images: Sequence[bytes]) -> np.ndarray:
    """Return `tf.strings.to_hash_bucket_fast(encoded_images, 2**62)` as int64, for inputs longer than 64 bytes.

    The time is least for a thousand or more inputs a call.
    """
    lengths = np.array([len(encoded) for encoded in encoded_images], "int64")
    if not len(lengths):
        return lengths
    if lengths.min() <= BLOCK_SIZE:
        raise ValueError(f"each encoded image must be longer than {BLOCK_SIZE} bytes, got {lengths.min()}")
    # Longest first, so that the inputs that still have a block are a prefix.
    order = np.argsort(-lengths)
    block_counts, remainders = np.divmod(lengths[order] - 1, BLOCK_SIZE)
    views = [memoryview(encoded_images[index]) for index in order]
    bodies = b"".join(view[: count * BLOCK_SIZE] for view, count in zip(views, block_counts.tolist(), strict=True))
    blocks = np.frombuffer(bodies, "<u8").reshape(-1, 8)
    last_blocks = np.frombuffer(b"".join(view[-BLOCK_SIZE:] for view in views), "<u8").reshape(-1, 8)
    starts = np.cumsum(block_counts) - block_counts

    state = np.zeros((7, len(order)), "uint64")
    seeds = np.full(len(order), SEED, "uint64")
    state[0], state[1] = seeds * K2 + blocks[starts, 0], seeds * K1 + 113
    state[2] = _shift_mix(state[1] * K2 + 113) * K2
    for index, active_count in enumerate(np.searchsorted(-block_counts, -np.arange(block_counts[0]))):
        _absorb_block(state[:, :active_count], blocks.take(starts[:active_count] + index, axis=0).T, K1, 1)

    x, y, z, v0, v1, w0, w1 = state  # views, which follow the updates below
    multiplier = K1 + ((z & 0xFF) << 1)
    w0 += remainders.astype("uint64")
    v0 += w0
    w0 += v0
    _absorb_block(state, last_blocks.T, multiplier, 9)
    first, second = _hash_pair(v0, w0, multiplier) + _shift_mix(y) * K0 + z, _hash_pair(v1, w1, multiplier) + x
    hashes = np.empty_like(lengths)
    hashes[order] = _hash_pair(first, second, multiplier) % BUCKET_COUNT
    return hashes
