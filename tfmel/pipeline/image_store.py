"""Decoded images in device memory: one flat uint8 row per image, with the rows sharded over the devices."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

from tfmel.augmentation.array_ops import Array
from tfmel.pipeline.decoding import decode_images
from tfmel.pipeline.device_mesh import BATCH_AXIS, DeviceMesh
from tfmel.records.locations import ImageLocations
from tfmel.utils.progress import track_progress

# A shard is uploaded in blocks, so the host never holds the decoded data set.
BLOCK_BYTES = 2**27


def describe_store(mesh: DeviceMesh, image_count: int, size: int) -> jax.ShapeDtypeStruct:
    """Return the shape and sharding of a store for up to `image_count` images."""
    row_count = -(-image_count // mesh.device_count) * mesh.device_count
    return jax.ShapeDtypeStruct((row_count, size * size * 3), "uint8", sharding=mesh.by_row)


def load_window(store: jax.ShapeDtypeStruct, images: ImageLocations, rows: np.ndarray, size: int) -> Array:
    """Decode `rows` into a small store. Each host decodes the shards of its own devices."""
    shard_rows = store.sharding.shard_shape(store.shape)[0]
    return jax.make_array_from_callback(
        store.shape, store.sharding, lambda index: decode_images(images, rows[index[0]], size, shard_rows)
    )


def load_store(store: jax.ShapeDtypeStruct, images: ImageLocations, size: int) -> Array:
    """Decode all of `images` into a store. Each host decodes the shards of its own devices."""
    shard_shape = store.sharding.shard_shape(store.shape)
    block_rows = min(shard_shape[0], max(1, BLOCK_BYTES // shard_shape[1]))
    indices = store.sharding.addressable_devices_indices_map(store.shape)
    shards = []
    with track_progress("Decoding", len(indices) * shard_shape[0]) as advance:
        for device, index in indices.items():
            with jax.default_device(device):  # else JAX allocates each shard on the first device too, and copies it
                shard = jnp.zeros(shard_shape, "uint8", device=device)
            rows = np.arange(len(images))[index[0]]
            for start in range(0, len(rows), block_rows):
                start = min(start, shard_shape[0] - block_rows)  # the last block overlaps, so that all have one shape
                block = decode_images(images, rows[start : start + block_rows], size, block_rows)
                shard = write_block(shard, block, np.int32(start))
                advance(block_rows)
            shards.append(shard)
    return jax.make_array_from_single_device_arrays(store.shape, store.sharding, shards)


write_block = jax.jit(
    lambda shard, block, start: jax.lax.dynamic_update_slice_in_dim(shard, block, start, 0), donate_argnums=0
)


def gather_images(mesh: DeviceMesh, store: Array, rows: Array, size: int) -> Array:
    """Return the images at replicated `rows`, sharded by example. Call it inside a jitted function."""

    def gather_from_shard(shard: Array, rows: Array) -> Array:
        # Left to itself, XLA would all-gather the store. Here the devices exchange only the batch.
        local_rows = rows - jax.lax.axis_index(BATCH_AXIS) * len(shard)
        is_local = (local_rows >= 0) & (local_rows < len(shard))
        pixels = jnp.where(is_local[:, None], jnp.take(shard, local_rows, axis=0, mode="clip"), 0)
        return jax.lax.psum_scatter(pixels, BATCH_AXIS, tiled=True)

    if mesh.device_count == 1:
        pixels = jnp.take(store, rows, axis=0, mode="clip")
    else:
        specs = {"in_specs": (mesh.by_row.spec, PartitionSpec()), "out_specs": mesh.by_row.spec}
        pixels = jax.shard_map(gather_from_shard, mesh=mesh.mesh, **specs)(store, rows)
    return pixels.reshape(len(rows), size, size, 3)
