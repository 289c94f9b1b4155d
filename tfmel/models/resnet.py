"""ResNet (arXiv 1512.03385), with timm's weight names."""

from collections.abc import Sequence
from functools import partial

from tfmel.models.registry import register_imagenet_backbone
from tfmel.models.specs import BackboneSpec, BlockSpec, ConvSpec

# The block counts, and whether the blocks are bottlenecks.
VARIANTS = {18: ((2, 2, 2, 2), False), 34: ((3, 4, 6, 3), False), 50: ((3, 4, 6, 3), True)}
BOTTLENECK_EXPANSION = 4


def build_conv(
    conv_name: str, norm_name: str, channels: Sequence[int], kernel_size: int, stride: int, activation: str | None
) -> ConvSpec:
    """Return a convolution between the two `channels`, with PyTorch's padding and batch norm."""
    in_channels, out_channels = channels
    return ConvSpec(
        conv_name,
        norm_name,
        in_channels,
        out_channels,
        kernel_size,
        stride,
        activation,
        epsilon=1e-5,
        padding=kernel_size // 2,
    )


def build_block(name: str, in_channels: int, width: int, stride: int, is_bottleneck: bool, stage: int) -> BlockSpec:
    """Return a residual block, whose first 3x3 convolution has the `stride`."""
    windows = [(1, 1), (3, stride), (1, 1)] if is_bottleneck else [(3, stride), (3, 1)]
    channels = [in_channels, width, width, BOTTLENECK_EXPANSION * width][: len(windows) + 1]
    convs = tuple(
        build_conv(
            f"{name}.conv{number}",
            f"{name}.bn{number}",
            channels[number - 1 : number + 1],
            *window,
            "relu" if number < len(windows) else None,
        )
        for number, window in enumerate(windows, 1)
    )
    shortcut = None
    if in_channels != channels[-1]:
        shortcut = build_conv(
            f"{name}.downsample.0", f"{name}.downsample.1", (in_channels, channels[-1]), 1, stride, None
        )
    return BlockSpec(convs, True, shortcut, "relu", stage=stage)


def build_resnet(block_counts: Sequence[int], is_bottleneck: bool, stem_channels: int = 64) -> BackboneSpec:
    """Return a ResNet with `block_counts` blocks in its stages."""
    blocks = [BlockSpec((build_conv("conv1", "bn1", (3, stem_channels), 7, 2, "relu"),), max_pool=1)]
    for stage, block_count in enumerate(block_counts):
        for index in range(block_count):
            name, stride = f"layer{stage + 1}.{index}", 2 if stage and not index else 1
            in_channels = blocks[-1].convs[-1].out_channels
            blocks.append(build_block(name, in_channels, stem_channels * 2**stage, stride, is_bottleneck, stage))
    return BackboneSpec(blocks, "fc")


def register_variants() -> None:
    for depth, arguments in VARIANTS.items():
        register_imagenet_backbone(
            f"resnet{depth}", build_spec=partial(build_resnet, *arguments), weights=f"timm/resnet{depth}.a1_in1k"
        )
