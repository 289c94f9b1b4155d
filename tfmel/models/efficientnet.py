"""EfficientNet (arXiv 1905.11946) and EfficientNetV2 (arXiv 2104.00298), with timm's weight names."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from tfmel.models.registry import register_backbone, register_imagenet_backbone
from tfmel.models.specs import BackboneSpec, BlockSpec, ConvSpec


class Stage(NamedTuple):
    expansion: int
    kernel_size: int
    stride: int
    channels: int
    block_count: int


B0_STAGES = (
    Stage(1, 3, 1, 16, 1),
    Stage(6, 3, 2, 24, 2),
    Stage(6, 5, 2, 40, 2),
    Stage(6, 3, 2, 80, 3),
    Stage(6, 5, 1, 112, 3),
    Stage(6, 5, 2, 192, 4),
    Stage(6, 3, 1, 320, 1),
)
TINY_STAGES = (Stage(1, 3, 2, 16, 1), Stage(2, 3, 2, 16, 1))
# The width and depth multipliers of B0 to B7.
MULTIPLIERS = ((1.0, 1.0), (1.0, 1.1), (1.1, 1.2), (1.2, 1.4), (1.4, 1.8), (1.6, 2.2), (1.8, 2.6), (2.0, 3.1))
# The channels and the block counts of each stage.
V2_VARIANTS = {
    "s": ((24, 48, 64, 128, 160, 256), (2, 4, 4, 6, 9, 15)),
    "m": ((24, 48, 80, 160, 176, 304, 512), (3, 5, 5, 7, 14, 18, 5)),
    "l": ((32, 64, 96, 192, 224, 384, 640), (4, 7, 7, 10, 19, 25, 7)),
}
V2_EXPANSIONS, V2_STRIDES, V2_FUSED_STAGE_COUNT = (1, 4, 4, 4, 6, 6, 6), (1, 2, 2, 2, 1, 2, 1), 3


def scale_channels(channels: int, multiplier: float) -> int:
    """Return the multiple of 8 nearest to `channels * multiplier` that is at least 90% of it."""
    rounded = max(8, int(channels * multiplier + 4) // 8 * 8)
    return rounded + 8 if rounded < 0.9 * channels * multiplier else rounded


def build_inverted_residual(
    name: str, in_channels: int, out_channels: int, expansion: int, kernel_size: int, stride: int
) -> BlockSpec:
    """Return an MBConv block: expansion, depthwise convolution with squeeze-and-excite, and projection."""
    mid_channels, convs = in_channels * expansion, []
    if expansion > 1:
        convs.append(ConvSpec(f"{name}.conv_pw", f"{name}.bn1", in_channels, mid_channels, activation="swish"))
    depthwise = partial(
        ConvSpec, activation="swish", depthwise=True, se_name=f"{name}.se", se_channels=in_channels // 4
    )
    convs.append(
        depthwise(f"{name}.conv_dw", f"{name}.bn{len(convs) + 1}", mid_channels, mid_channels, kernel_size, stride)
    )
    projection = "conv_pwl" if expansion > 1 else "conv_pw"
    convs.append(ConvSpec(f"{name}.{projection}", f"{name}.bn{len(convs) + 1}", mid_channels, out_channels))
    return BlockSpec(tuple(convs), residual=stride == 1 and in_channels == out_channels)


def build_fused_residual(
    name: str, in_channels: int, out_channels: int, expansion: int, kernel_size: int, stride: int
) -> BlockSpec:
    """Return a Fused-MBConv block, whose expansion is a full convolution."""
    first_name, mid_channels = ("conv_exp", in_channels * expansion) if expansion > 1 else ("conv", out_channels)
    convs = [ConvSpec(f"{name}.{first_name}", f"{name}.bn1", in_channels, mid_channels, kernel_size, stride, "swish")]
    if expansion > 1:
        convs.append(ConvSpec(f"{name}.conv_pwl", f"{name}.bn2", mid_channels, out_channels))
    return BlockSpec(tuple(convs), residual=stride == 1 and in_channels == out_channels)


def build_efficientnet(
    width_multiplier: float = 1,
    depth_multiplier: float = 1,
    stages: Sequence[Stage] = B0_STAGES,
    stem_channels: int = 32,
    head_channels: int = 1280,
    fused_stage_count: int = 0,
) -> BackboneSpec:
    """Return the backbone of `stages` scaled by the multipliers. The first `fused_stage_count` use Fused-MBConv."""
    in_channels = scale_channels(stem_channels, width_multiplier)
    blocks = [BlockSpec((ConvSpec("conv_stem", "bn1", 3, in_channels, 3, 2, "swish"),))]
    for stage_index, stage in enumerate(stages):
        out_channels = scale_channels(stage.channels, width_multiplier)
        build_block = build_fused_residual if stage_index < fused_stage_count else build_inverted_residual
        for block_index in range(math.ceil(stage.block_count * depth_multiplier)):
            name, stride = f"blocks.{stage_index}.{block_index}", 1 if block_index else stage.stride
            block = build_block(name, in_channels, out_channels, stage.expansion, stage.kernel_size, stride)
            blocks.append(replace(block, stage=stage_index))
            in_channels = out_channels
    head = ConvSpec(
        "conv_head", "bn2", in_channels, scale_channels(head_channels, width_multiplier), activation="swish"
    )
    return BackboneSpec([*blocks, BlockSpec((head,), stage=len(stages))], "classifier")


def build_efficientnet_v2(variant: str) -> BackboneSpec:
    """Return EfficientNetV2 for a `variant` in `V2_VARIANTS`."""
    channels, block_counts = V2_VARIANTS[variant]
    stages = list(map(Stage, V2_EXPANSIONS, [3] * len(channels), V2_STRIDES, channels, block_counts))
    return build_efficientnet(stages=stages, stem_channels=channels[0], fused_stage_count=V2_FUSED_STAGE_COUNT)


def register_variants() -> None:
    for index, multipliers in enumerate(MULTIPLIERS):
        register_imagenet_backbone(
            f"efficientnet-b{index}",
            build_spec=partial(build_efficientnet, *multipliers),
            weights=f"timm/tf_efficientnet_b{index}.ns_jft_in1k",
        )
    for variant in V2_VARIANTS:
        register_backbone(
            f"efficientnetv2-{variant}",
            build_spec=partial(build_efficientnet_v2, variant),
            weights=f"timm/tf_efficientnetv2_{variant}.in21k_ft_in1k",
            mean=0.5,
            std=0.5,
        )
    register_imagenet_backbone(
        "tiny", build_spec=partial(build_efficientnet, stages=TINY_STAGES, stem_channels=16, head_channels=32)
    )
