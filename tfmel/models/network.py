"""A backbone with its input normalisation and heads: pixels from 0 to 255 in, logits out."""

from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from tfmel.config.registries import BACKBONES
from tfmel.models.kernels import Kernels, Tensor
from tfmel.models.layers import Block, Head, InputNormalization, apply_dropout
from tfmel.models.metadata_head import METADATA_FEATURE_COUNT, build_metadata_blocks
from tfmel.models.named_weights import NamedWeightsLayer
from tfmel.models.specs import GEM_EPSILON, GEM_EXPONENT

Weights = dict[str, np.ndarray]
# Added to an example's seed, with a block's index, so that no two blocks share a mask.
DENSE_SEED_OFFSET, METADATA_SEED_OFFSET, BACKBONE_SEED_OFFSET = 1, 10, 100


def build_pixel_normalization(mean: Any, std: Any) -> Weights:
    """Return the weights that standardise pixels, from a `mean` and `std` on the scale of 0 to 1."""
    mean, std = np.asarray(mean), np.asarray(std)
    return {"pixels.mean": np.full(3, 255 * mean, "float32"), "pixels.scale": np.full(3, 1 / (255 * std), "float32")}


def apply_blocks(blocks: Sequence[Block], x: Tensor, training: bool, seeds: Tensor | None, seed_offset: int) -> Tensor:
    """Apply `blocks` in order, each with its own dropout seeds."""
    for index, block in enumerate(blocks, seed_offset):
        x = block(x, training=training, seeds=None if seeds is None else seeds + index)
    return x


class Classifier(keras.layers.Layer):
    """A network or an ensemble, whose weights are read and loaded by their names in `get_named_weights`."""

    def read_weights(self) -> Weights:
        return {key: np.array(ops.convert_to_numpy(weight)) for key, weight in self.get_named_weights().items()}

    def load_weights(self, weights: Mapping[str, np.ndarray]) -> None:
        for key, weight in self.get_named_weights().items():
            weight.assign(weights[key])


class Network(Classifier):
    """One backbone, with input normalisation, an optional metadata head and the classification layer."""

    def __init__(
        self,
        model: str,
        num_classes: int,
        kernels: Kernels | None = None,
        fixed_stages: int = 0,
        metadata_width: int = 0,
        dropout: float = 0.0,
        dropout_samples: int = 1,
        freeze_batch_norm: bool = False,
        *,
        drop_path: float = 0.0,
        pooling: str = "average",
        size: int | None = None,
        seed: str = "",
    ) -> None:
        """Build the layers, with all weights zero but those of a plugin's model.

        Args:
            model: A key of `BACKBONES`.
            num_classes: The number of logits.
            kernels: The implementation of the arithmetic; portable by default.
            fixed_stages: The number of leading stages that are never trained, and so run as in inference.
            metadata_width: The number of metadata columns, or 0 for no metadata head.
            dropout: The rate before the classification layer.
            dropout_samples: The number of dropout masks to average.
            freeze_batch_norm: Whether the trained stages also keep their statistics, folded into the convolutions.
            drop_path: The last residual block's rate of stochastic depth, which rises linearly from 0 in the first.
            pooling: "average" or "gem".
            size: The image size that a plugin's model is built for.
            seed: Of the random weights of a plugin's model.
        """
        super().__init__(name="network", dtype="float32", autocast=False)
        self.backbone = BACKBONES[model]
        self.spec = spec = self.backbone.build_spec()
        kernels = kernels or Kernels()
        portable_kernels = Kernels(kernels.replicas)
        self.model, self.fixed_stages, self.freeze_batch_norm = model, fixed_stages, freeze_batch_norm
        self.dropout, self.dropout_samples, self.pooling = dropout, dropout_samples, pooling
        self.scaling = InputNormalization("pixels", 3, kernels)
        rates = iter(np.linspace(0, drop_path, sum(block.residual for block in spec.blocks)).tolist())
        self.blocks = [Block(block, kernels, next(rates) if block.residual else 0, size, seed) for block in spec.blocks]
        self.pooled_blocks = [Block(block, portable_kernels) for block in spec.pooled_blocks]
        # The blocks before this one are spatial, so Grad-CAM uses their output.
        self.first_dense = spec.first_dense
        self.metadata_scaling = (
            InputNormalization("metadata", metadata_width, portable_kernels) if metadata_width else None
        )
        self.metadata_blocks = [
            Block(block, portable_kernels) for block in build_metadata_blocks(metadata_width) if metadata_width
        ]
        if spec.is_keras_model:
            self.feature_count = self.blocks[0].layers[0].channels
        else:
            self.feature_count = [conv for block in spec.blocks for conv in block.convs][-1].out_channels
        self.head = Head(
            spec.head_name, self.feature_count + (METADATA_FEATURE_COUNT if metadata_width else 0), num_classes
        )
        self.freeze(False)
        self.built = True

    @property
    def networks(self) -> list["Network"]:
        return [self]

    def call(
        self,
        pixels: Tensor,
        metadata: Tensor | None = None,
        seeds: Tensor | None = None,
        training: bool = False,
        precision: str = "float32",
    ) -> Tensor:
        """Return logits. Dropout is applied if `seeds`, one integer per example, are given."""
        maps = self.compute_feature_maps(pixels, training, precision, seeds)
        return self.compute_logits(maps, metadata, seeds, training)

    def compute_feature_maps(
        self, pixels: Tensor, training: bool, precision: str, seeds: Tensor | None = None
    ) -> Tensor:
        """Return the last spatial feature maps, computed in `precision`."""
        x, training = ops.cast(self.scaling(pixels), precision), training and not self.freeze_batch_norm
        for index, block in enumerate(self.blocks[: self.first_dense], BACKBONE_SEED_OFFSET):
            is_trained = block.spec.stage >= self.fixed_stages
            x = block(
                x, training=training and is_trained, seeds=seeds + index if is_trained and seeds is not None else None
            )
        return x

    def pool_features(self, maps: Tensor, seeds: Tensor | None = None, training: bool = False) -> Tensor:
        """Return the float32 image features, of shape (batch, features), before the metadata and dropout."""
        x = ops.cast(apply_blocks(self.blocks[self.first_dense :], maps, training, seeds, DENSE_SEED_OFFSET), "float32")
        if self.pooling == "gem":
            powers = ops.power(ops.maximum(x, GEM_EPSILON), GEM_EXPONENT)
            x = ops.power(ops.mean(powers, (1, 2), keepdims=True), 1 / GEM_EXPONENT)
        else:
            x = ops.mean(x, (1, 2), keepdims=True)
        return apply_blocks(self.pooled_blocks, x, training, None, 0)[:, 0, 0]

    def compute_logits(
        self, x: Tensor, metadata: Tensor | None, seeds: Tensor | None = None, training: bool = False
    ) -> Tensor:
        """Return float32 logits from the feature maps `x`."""

        x = self.pool_features(x, seeds, training)
        if self.metadata_scaling is not None:
            # A missing value is negative, and is replaced by the training mean.
            standardized = ops.where(ops.less(metadata, 0.0), 0.0, self.metadata_scaling(metadata))
            y = apply_blocks(
                self.metadata_blocks, ops.expand_dims(standardized, (1, 2)), training, seeds, METADATA_SEED_OFFSET
            )
            x = ops.concatenate([x, y[:, 0, 0]], -1)
        return self.head(apply_dropout(x, self.dropout, seeds, self.dropout_samples))

    def freeze(self, frozen: bool) -> None:
        """With `frozen`, only the classification layer and the metadata head are trainable."""
        for block in (*self.blocks, *self.pooled_blocks):
            block.trainable = not frozen and block.spec.stage >= self.fixed_stages

    def list_layers(self) -> list[NamedWeightsLayer]:
        inner = [
            layer
            for block in (*self.blocks, *self.pooled_blocks, *self.metadata_blocks)
            for layer in block.list_layers()
        ]
        return [layer for layer in (self.scaling, self.metadata_scaling, *inner, self.head) if layer is not None]

    def get_named_weights(self) -> dict[str, Any]:
        return {key: weight for layer in self.list_layers() for key, weight in layer.get_named_weights().items()}

    def get_layer_depths(self) -> dict[str, int]:
        """Return each backbone weight's distance from the head in layers, which is the exponent of `layer_decay`."""
        depths, depth = dict[str, int](), 1
        for block in reversed([*self.blocks, *self.pooled_blocks]):
            depths |= {key: depth for layer in reversed(block.list_layers()) for key in layer.keys}
            depth += block.spec.starts_layer
        return depths

    def list_backbone_keys(self) -> list[str]:
        """Return the names of the weights that a pretrained checkpoint supplies."""
        return [
            key for block in (*self.blocks, *self.pooled_blocks) for layer in block.list_layers() for key in layer.keys
        ]

    def sample_initial_weights(self, rng: np.random.Generator) -> Weights:
        """Return random weights, which are the same on either backend, and the backbone's pixel normalisation."""
        weights = {
            key: value for layer in self.list_layers() for key, value in layer.sample_initial_weights(rng).items()
        }
        return weights | build_pixel_normalization(self.backbone.mean, self.backbone.std)

    def count_activations(self, size: int) -> int:
        return self.spec.count_activations(size)
