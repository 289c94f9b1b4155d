"""The dense layers over an image's metadata, as in the winning solution (arXiv 2010.05351)."""

from tfmel.models.specs import BlockSpec, ConvSpec

HIDDEN_CHANNELS, METADATA_FEATURE_COUNT, DROPOUT_RATE = 512, 128, 0.3


def build_metadata_blocks(column_count: int) -> list[BlockSpec]:
    """Return two dense layers, as 1x1 convolutions, from `column_count` inputs to `METADATA_FEATURE_COUNT`."""
    first = ConvSpec("metadata.fc1", "metadata.bn1", column_count, HIDDEN_CHANNELS, 1, 1, "swish", epsilon=1e-5)
    second = ConvSpec(
        "metadata.fc2", "metadata.bn2", HIDDEN_CHANNELS, METADATA_FEATURE_COUNT, 1, 1, "swish", epsilon=1e-5
    )
    return [BlockSpec((first,)), BlockSpec((second,), dropout=DROPOUT_RATE)]
