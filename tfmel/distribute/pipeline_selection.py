"""Choosing the input pipeline from the backend, the config and the device memory."""

from functools import partial
from importlib.util import find_spec

from tfmel.config.schema import TrainConfig
from tfmel.distribute.devices import DeviceStrategy
from tfmel.pipeline.input_pipeline import InputPipeline
from tfmel.records.locations import ImageLocations
from tfmel.utils.errors import UserError
from tfmel.utils.system import get_memory_bytes

# A stop request waits for two dispatches, so each is limited to a few seconds of a slow device of its kind.
MAX_CHUNK_STEPS = {"cpu": 4, "gpu": 32, "tpu": 32}
MAX_CHUNK_ACTIVATIONS = {"cpu": 2**26, "gpu": 2**33, "tpu": 2**33}  # per device
MAX_CHUNK_BYTES = 2**28  # per device
# An upper estimate of a train step's memory in half precision, which float32 doubles.
BYTES_PER_ACTIVATION = 8
# About twelve float32 copies: the Keras variables, the train state with Adam's slots, gradients and the predictor's.
BYTES_PER_TRAINED_WEIGHT = 48
USABLE_DEVICE_MEMORY, USABLE_HOST_MEMORY = 0.85, 0.25
# These policies gather single pixels, which a TPU does slowly.
WARPING_POLICIES = ("uniform", "winner", "affine", "strong")


def create_pipeline(
    images: ImageLocations,
    config: TrainConfig,
    strategy: DeviceStrategy,
    size: int,
    batch_size: int,
    activation_count: int,
    weight_count: int = 0,
) -> InputPipeline:
    """Return the fastest pipeline that fits.

    Args:
        images: The encoded images.
        config: Its `augment_on` and `resident` override the choice.
        strategy: The backend and devices.
        size: The side of the decoded images.
        batch_size: The largest training batch, over all devices, that must fit beside a resident data set.
        activation_count: The network's activations per example.
        weight_count: The number of weights being trained, over all ensemble members.
    """
    if strategy.backend == "tensorflow":
        if config.resident is True:
            raise UserError("resident=true needs --backend jax. Use that, or set resident=auto")
        from tfmel.pipeline.tf_data import TfDataPipeline

        return TfDataPipeline(images, size, defer_augmentation=config.augment_on == "device")

    from tfmel.pipeline.device_mesh import DeviceMesh
    from tfmel.pipeline.jax_pipelines import HostAugmentedPipeline, JaxPipeline, ResidentPipeline

    mesh, image_bytes = DeviceMesh(strategy.hardware), size * size * 3
    arguments = images, size, mesh, partial(compute_chunk_steps, strategy, image_bytes, activation_count)
    if augments_on_host(config, strategy):
        return HostAugmentedPipeline(*arguments)
    if config.resident != "auto":
        return (ResidentPipeline if config.resident else JaxPipeline)(*arguments)
    if (device_limit := mesh.get_memory_limit()) is None:
        fits = len(images) * image_bytes <= USABLE_HOST_MEMORY * get_memory_bytes()
    else:
        step_bytes = estimate_step_bytes(config, strategy, batch_size * activation_count)
        step_bytes += BYTES_PER_TRAINED_WEIGHT * weight_count
        required_bytes = len(images) * image_bytes / strategy.replicas + step_bytes + 3 * MAX_CHUNK_BYTES
        fits = required_bytes <= USABLE_DEVICE_MEMORY * device_limit
    # The hosts must run the same programs.
    return (JaxPipeline if strategy.hosts.reduce_any(not fits) else ResidentPipeline)(*arguments)


def estimate_step_bytes(config: TrainConfig, strategy: DeviceStrategy, activation_count: int) -> float:
    """Return an upper estimate of a train step's memory on each device, from the activations of its whole batch."""
    is_float32 = strategy.resolve_precision(config.precision) == "float32"
    return activation_count * BYTES_PER_ACTIVATION * (1 + is_float32) / strategy.replicas


def augments_on_host(config: TrainConfig, strategy: DeviceStrategy) -> bool:
    """Return whether tf.data augments for the JAX backend."""
    has_tensorflow = find_spec("tensorflow") is not None
    if config.augment_on == "host" and not has_tensorflow:
        raise UserError("augment_on=host needs TensorFlow: pip install tensorflow-cpu, or set augment_on=auto")
    if config.augment_on != "auto":
        return config.augment_on == "host"
    is_slow_on_device = strategy.hardware == "tpu" and config.augment in WARPING_POLICIES
    return has_tensorflow and is_slow_on_device and config.resident is not True


def compute_chunk_steps(strategy: DeviceStrategy, image_bytes: int, activation_count: int, batch_size: int) -> int:
    """Return the number of batches of `batch_size` that one dispatch runs."""
    examples = min(MAX_CHUNK_ACTIVATIONS[strategy.hardware] // activation_count, MAX_CHUNK_BYTES // image_bytes)
    return max(1, min(MAX_CHUNK_STEPS[strategy.hardware], examples * strategy.replicas // batch_size))
