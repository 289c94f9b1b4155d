"""Registering a backbone, built in or from a plugin. Imports no framework."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from tfmel.config.loading import parse_config
from tfmel.config.registries import BACKBONES, Backbone
from tfmel.config.schema import MIN_IMAGE_SIZE
from tfmel.models.specs import BackboneSpec, BlockSpec, KerasModelSpec
from tfmel.utils.errors import UserError

IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
# Of the networks with batch norm. A config keeps its own values when `model` changes from one of these to another.
CONVNET_DEFAULTS = {
    "optimizer": "adam",
    "lr": 1e-3,
    "weight_decay": 0.0,
    "layer_decay": 1.0,
    "drop_path": 0.0,
    "clip_norm": None,
}


def register_backbone(
    name: str,
    build: Any = None,
    *,
    mean: float | Sequence[float] = 0.0,
    std: float | Sequence[float] = 1 / 255,
    defaults: Mapping[str, Any] | None = None,
    min_size: int = MIN_IMAGE_SIZE,
    build_spec: Callable[[], BackboneSpec] | None = None,
    weights: str | None = None,
    architecture: str | None = None,
    max_inherited_stages: int | None = None,
) -> Any:
    """Make `model=name` available. Without `build` or `build_spec`, return a decorator for `build`.

    Args:
        name: The value of the `model` setting.
        build: A Keras model from images to feature maps, tokens or vectors; or a function that returns one, and takes
            the image size or no argument. The model's weights are the initial ones.
        mean: Subtracted from pixels on the scale of 0 to 1, for all channels or for each.
        std: Divides the result. With the defaults, the model receives pixels from 0 to 255.
        defaults: The settings that changing `model` to this backbone brings.
        min_size: The smallest image size.
        build_spec: In place of `build`, returns the description from which tfmel builds its own layers.
        weights: With `build_spec`, the hub name that `weights=auto` selects.
        architecture: With `build_spec`, timm's name without a tag. Defaults to that of `weights`.
        max_inherited_stages: Limits the `fixed_stages` of a config that was written for another family.

    Example:
        >>> tfmel.register_backbone("mobilenet", lambda: keras.applications.MobileNetV3Small(include_top=False))
    """
    if build_spec is None:
        if build is None:
            return partial(register_backbone, name, mean=mean, std=std, defaults=defaults, min_size=min_size)
        if not callable(build) or weights:
            raise UserError(
                f"The backbone {name} needs a Keras model, or a function that returns one with its weights loaded"
            )
        build_spec = partial(BackboneSpec, [BlockSpec((KerasModelSpec(name, build),))], "classifier")
        max_inherited_stages = 0  # the whole model is one stage
    if defaults and BACKBONES.has_builtins:  # validation needs the built-in names
        parse_config(dict(defaults))
    architecture = architecture or (weights and weights.rpartition("/")[2].partition(".")[0])
    defaults = CONVNET_DEFAULTS | dict(defaults or {})
    BACKBONES.register(
        name, Backbone(build_spec, weights, architecture, defaults, max_inherited_stages, min_size, mean, std)
    )
    return build


register_imagenet_backbone = partial(register_backbone, mean=IMAGENET_MEAN, std=IMAGENET_STD)
