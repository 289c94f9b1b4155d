"""ConvNeXt (arXiv 2201.03545) and ConvNeXt V2 (arXiv 2301.00808), with timm's weight names."""

from collections.abc import Sequence
from functools import partial

from tfmel.models.registry import register_imagenet_backbone
from tfmel.models.specs import BackboneSpec, BlockSpec, ConvSpec, LayerNormSpec, LayerSpec, ResponseNormSpec, ScaleSpec

# The first stage's channels, which each stage doubles; the block counts; and the default tags of V1 and V2.
VARIANTS = {
    "atto": (40, (2, 2, 6, 2), "d2_in1k", "fcmae_ft_in1k"),
    "femto": (48, (2, 2, 6, 2), "d1_in1k", "fcmae_ft_in1k"),
    "pico": (64, (2, 2, 6, 2), "d1_in1k", "fcmae_ft_in1k"),
    "nano": (80, (2, 2, 8, 2), "in12k_ft_in1k", "fcmae_ft_in22k_in1k"),
    "tiny": (96, (3, 3, 9, 3), "fb_in22k_ft_in1k", "fcmae_ft_in22k_in1k"),
    "small": (96, (3, 3, 27, 3), "fb_in22k_ft_in1k", None),
    "base": (128, (3, 3, 27, 3), "fb_in22k_ft_in1k", "fcmae_ft_in22k_in1k"),
}
DEFAULTS = {
    "optimizer": "adamw",
    "lr": 2e-4,
    "weight_decay": 0.05,
    "layer_decay": 0.9,
    "drop_path": 0.1,
    "clip_norm": 1.0,
}


def build_block(name: str, channels: int, stage: int, is_v2: bool) -> BlockSpec:
    """Return a depthwise convolution and an MLP. V2 has a response norm in place of V1's layer scale."""
    layers: list[LayerSpec] = [
        ConvSpec(f"{name}.conv_dw", None, channels, channels, 7, depthwise=True),
        LayerNormSpec(f"{name}.norm", channels),
        ConvSpec(f"{name}.mlp.fc1", None, channels, 4 * channels, activation="gelu"),
        ConvSpec(f"{name}.mlp.fc2", None, 4 * channels, channels),
    ]
    if is_v2:
        layers.insert(-1, ResponseNormSpec(f"{name}.mlp.grn", 4 * channels))
    else:
        layers.append(ScaleSpec(f"{name}.gamma", channels, initial_value=1e-6))
    return BlockSpec(tuple(layers), residual=True, stage=stage)


def build_convnext(channels: int, block_counts: Sequence[int], is_v2: bool = False) -> BackboneSpec:
    """Return a ConvNeXt whose first stage has `channels`."""
    blocks = [BlockSpec((ConvSpec("stem.0", None, 3, channels, 4, 4, padding=0), LayerNormSpec("stem.1", channels)))]
    for stage, block_count in enumerate(block_counts):
        name = f"stages.{stage}"
        if stage:
            norm = LayerNormSpec(f"{name}.downsample.0", channels)
            conv = ConvSpec(f"{name}.downsample.1", None, channels, 2 * channels, 2, 2, padding=0)
            blocks.append(BlockSpec((norm, conv), stage=stage, starts_layer=False))
            channels *= 2
        blocks += [build_block(f"{name}.blocks.{index}", channels, stage, is_v2) for index in range(block_count)]
    head_norm = BlockSpec((LayerNormSpec("head.norm", channels),), stage=len(block_counts), starts_layer=False)
    return BackboneSpec(blocks, "head.fc", (head_norm,))


def register_variants() -> None:
    for version, family in enumerate(("convnext", "convnextv2")):
        for variant, (channels, block_counts, *tags) in VARIANTS.items():
            register_imagenet_backbone(
                f"{family}-{variant}",
                build_spec=partial(build_convnext, channels, block_counts, is_v2=bool(version)),
                weights=tags[version] and f"timm/{family}_{variant}.{tags[version]}",
                architecture=f"{family}_{variant}",
                defaults=DEFAULTS,
                min_size=32,
                max_inherited_stages=2,  # the third stage has most of the blocks
            )
