"""The batch size that `batch_size=scaled` resolves to."""

from tfmel.config.schema import BASE_BATCH_SIZE, TrainConfig
from tfmel.distribute.devices import DeviceStrategy
from tfmel.distribute.pipeline_selection import USABLE_DEVICE_MEMORY, estimate_step_bytes

MAX_SCALED_BATCH_SIZE = 128
# A run of fewer optimiser steps than this loses AUC.
MIN_SCALED_STEPS = 350


def compute_scaled_batch_size(
    config: TrainConfig, strategy: DeviceStrategy, image_count: int, activation_count: int
) -> int:
    """Double `BASE_BATCH_SIZE` while the run keeps enough steps, and a step takes under half the device memory.

    The initial size is rounded up to a multiple of the device count.

    Args:
        config: Gives the length of the run.
        strategy: Only accelerators under JAX, whose memory is known before the first step, scale.
        image_count: The labelled images of all folds, so that folds trained separately agree.
        activation_count: Per example, over all ensemble members.
    """
    batch_size = -(-BASE_BATCH_SIZE // strategy.replicas) * strategy.replicas
    if strategy.backend != "jax" or strategy.hardware == "cpu":
        return batch_size
    from tfmel.pipeline.device_mesh import DeviceMesh

    available_bytes = USABLE_DEVICE_MEMORY * (DeviceMesh(strategy.hardware).get_memory_limit() or 0) / 2
    example_count = config.epochs * config.count_epoch_images(image_count)
    while (
        (doubled := 2 * batch_size) <= MAX_SCALED_BATCH_SIZE
        and example_count / doubled >= MIN_SCALED_STEPS
        and estimate_step_bytes(config, strategy, doubled * activation_count) <= available_bytes
    ):
        batch_size = doubled
    return batch_size
