"""torchvision's AlexNet."""

from tfmel.models.registry import register_imagenet_backbone
from tfmel.models.specs import BackboneSpec, BlockSpec, ConvSpec

ALEXNET_WEIGHTS = "torchvision/alexnet.imagenet1k_v1"
MIN_SIZE = 63  # below this its last pooling has nothing left to pool


def build_alexnet() -> BackboneSpec:
    """Return AlexNet, whose dense layers are 1x1 convolutions on one pixel."""
    blocks = [
        BlockSpec((ConvSpec("features.0", None, 3, 64, 11, 4, "relu", padding=2),), max_pool=0),
        BlockSpec((ConvSpec("features.3", None, 64, 192, 5, 1, "relu"),), max_pool=0, stage=1),
        BlockSpec((ConvSpec("features.6", None, 192, 384, 3, 1, "relu"),), stage=2),
        BlockSpec((ConvSpec("features.8", None, 384, 256, 3, 1, "relu"),), stage=3),
        BlockSpec((ConvSpec("features.10", None, 256, 256, 3, 1, "relu"),), max_pool=0, stage=4),
        BlockSpec((ConvSpec("classifier.1", None, 256 * 6 * 6, 4096, 1, 1, "relu"),), stage=5, flatten=6, dropout=0.5),
        BlockSpec((ConvSpec("classifier.4", None, 4096, 4096, 1, 1, "relu"),), stage=6, dropout=0.5),
    ]
    return BackboneSpec(blocks, "classifier.6")


def register_variants() -> None:
    register_imagenet_backbone("alexnet", build_spec=build_alexnet, weights=ALEXNET_WEIGHTS, min_size=MIN_SIZE)
