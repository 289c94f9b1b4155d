"""A very small variant of each backbone family, and a plugin's Keras model."""

from functools import partial

from tfmel.models import convnext, resnet, vit
from tfmel.models.registry import register_backbone, register_imagenet_backbone

SPEC_BUILDERS = {
    "test-convnext": partial(convnext.build_convnext, 8, (1, 1)),
    "test-convnextv2": partial(convnext.build_convnext, 8, (1, 1), is_v2=True),
    "test-vit": partial(vit.build_vit, 16, 1, 2, 8, 4),
    "test-dinov2-reg": partial(vit.build_vit, 16, 1, 2, 7, 6, has_layer_scale=True, register_count=2),
    "test-resnet": partial(resnet.build_resnet, (1, 1), True, stem_channels=4),
}


def build_keras_model():
    from keras import Sequential, layers

    return Sequential([layers.Conv2D(8, 4, 4), layers.BatchNormalization(), layers.ReLU(), layers.Dropout(0.2)])


def register_tiny_backbones():
    """Register the variants, and return their names. The last is the plugin."""
    for name, build_spec in SPEC_BUILDERS.items():
        register_imagenet_backbone(name, build_spec=build_spec)
    register_backbone("test-keras", build_keras_model, mean=0.5, std=0.5)
    return [*SPEC_BUILDERS, "test-keras"]
