"""ViT (arXiv 2010.11929), DINOv2 (arXiv 2304.07193) and its registers (arXiv 2309.16588), with timm's weight names."""

from functools import partial

from tfmel.models.registry import register_backbone, register_imagenet_backbone
from tfmel.models.specs import (
    AttentionSpec,
    BackboneSpec,
    BlockSpec,
    ConvSpec,
    GridSpec,
    LayerNormSpec,
    LayerSpec,
    ScaleSpec,
    TokenSpec,
)

# The channels, the block count and the head count.
VARIANTS = {"tiny": (192, 12, 3), "small": (384, 12, 6), "base": (768, 12, 12), "large": (1024, 24, 16)}
DINOV2_PATCH_SIZE, DINOV2_GRID_SIZE, DINOV2_REGISTER_COUNT = 14, 37, 4
DEFAULTS = {
    "optimizer": "adamw",
    "lr": 1e-4,
    "weight_decay": 0.05,
    "layer_decay": 0.8,
    "drop_path": 0.1,
    "clip_norm": 1.0,
}


def build_encoder_block(index: int, channels: int, head_count: int, has_layer_scale: bool) -> list[BlockSpec]:
    """Return the attention and the MLP of block `index`, which is also its stage."""
    name = f"blocks.{index}"
    attention: list[LayerSpec] = [
        LayerNormSpec(f"{name}.norm1", channels),
        ConvSpec(f"{name}.attn.qkv", None, channels, 3 * channels),
        AttentionSpec(head_count),
        ConvSpec(f"{name}.attn.proj", None, channels, channels),
    ]
    mlp: list[LayerSpec] = [
        LayerNormSpec(f"{name}.norm2", channels),
        ConvSpec(f"{name}.mlp.fc1", None, channels, 4 * channels, activation="gelu"),
        ConvSpec(f"{name}.mlp.fc2", None, 4 * channels, channels),
    ]
    if has_layer_scale:
        attention.append(ScaleSpec(f"{name}.ls1.gamma", channels, initial_value=1e-5))
        mlp.append(ScaleSpec(f"{name}.ls2.gamma", channels, initial_value=1e-5))
    return [
        BlockSpec(tuple(attention), residual=True, stage=index),
        BlockSpec(tuple(mlp), residual=True, stage=index, starts_layer=False),
    ]


def build_vit(
    channels: int,
    block_count: int,
    head_count: int,
    patch_size: int,
    grid_size: int,
    has_layer_scale: bool = False,
    register_count: int = 0,
) -> BackboneSpec:
    """Return a ViT whose feature maps are its patch tokens. `grid_size` is the side of its position embedding."""
    patches = ConvSpec("patch_embed.proj", None, 3, channels, patch_size, patch_size, padding=0)
    tokens = TokenSpec(channels, grid_size, register_count)
    blocks = [BlockSpec((patches, tokens))]
    for index in range(block_count):
        blocks += build_encoder_block(index, channels, head_count, has_layer_scale)
    last_layers = GridSpec(tokens.prefix_count), LayerNormSpec("norm", channels)
    return BackboneSpec([*blocks, BlockSpec(last_layers, stage=block_count, starts_layer=False)], "head")


def register_variants() -> None:
    for suffix, size in (("", 224), ("-384", 384)):
        for variant, dimensions in VARIANTS.items():
            register_backbone(
                f"vit-{variant}{suffix}",
                build_spec=partial(build_vit, *dimensions, 16, size // 16),
                weights=f"timm/vit_{variant}_patch16_{size}.augreg_in21k_ft_in1k",
                defaults=DEFAULTS,
                mean=0.5,
                std=0.5,
            )
    for suffix, infix, register_count in (("", "", 0), ("-reg", "_reg4", DINOV2_REGISTER_COUNT)):
        for variant in ("small", "base", "large"):
            arguments = *VARIANTS[variant], DINOV2_PATCH_SIZE, DINOV2_GRID_SIZE, True, register_count
            register_imagenet_backbone(
                f"dinov2-{variant}{suffix}",
                build_spec=partial(build_vit, *arguments),
                weights=f"timm/vit_{variant}_patch14{infix}_dinov2.lvd142m",
                defaults=DEFAULTS,
            )
