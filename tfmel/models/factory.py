"""Building a config's network with the kernels that suit the devices."""

from tfmel.config.schema import TrainConfig
from tfmel.datasets.schema import DEFAULT_SCHEMA, DataSchema
from tfmel.distribute.devices import DeviceStrategy
from tfmel.models.ensemble import Ensemble
from tfmel.models.kernels import Kernels
from tfmel.models.network import Classifier, Network


def select_kernels(strategy: DeviceStrategy) -> Kernels:
    """Return the fastest kernels for the backend and devices."""
    if strategy.backend == "jax":
        from tfmel.models.jax_kernels import JaxKernels

        return JaxKernels()
    if strategy.is_single_cpu:
        from tfmel.models.cpu_kernels import CpuKernels

        return CpuKernels()
    return Kernels(strategy.replicas if strategy.tf_strategy else 1)


def create_model(config: TrainConfig, strategy: DeviceStrategy, schema: DataSchema = DEFAULT_SCHEMA) -> Classifier:
    """Return the network of `config`, or its ensemble if `members` is above 1. Its weights are yet to be loaded."""
    metadata_width = schema.count_metadata_inputs(config)
    options = config.fixed_stages, metadata_width, config.dropout, config.dropout_samples, config.freeze_batch_norm
    with strategy.scope():
        kernels = select_kernels(strategy)
        members = [
            Network(
                config.model,
                schema.count_logits(config),
                kernels,
                *options,
                drop_path=config.drop_path,
                pooling=config.pooling,
                size=config.size,
                seed=f"{config.seed}/{index}",
            )
            for index in range(config.members)
        ]
        return Ensemble(members) if config.members > 1 else members[0]
