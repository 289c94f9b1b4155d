"""Several networks that train independently in one step, and predict by the mean of their logits."""

from typing import Any

from keras import ops

from tfmel.models.kernels import Tensor
from tfmel.models.member_weights import merge_member_weights
from tfmel.models.network import Classifier, Network


class Ensemble(Classifier):
    """The `members`, with the interface of one network."""

    def __init__(self, members: list[Network]) -> None:
        super().__init__(name="ensemble", dtype="float32", autocast=False)
        self.members = members
        self.built = True

    @property
    def networks(self) -> list[Network]:
        return list(self.members)

    def call(
        self,
        pixels: Tensor,
        metadata: Tensor | None = None,
        seeds: Tensor | None = None,
        training: bool = False,
        precision: str = "float32",
    ) -> Tensor:
        """Return training logits. Example i goes to member i modulo the member count, and to no other."""
        inputs, members = (pixels, metadata, seeds), len(self.members)
        # A reshape, since a strided slice would move examples between the devices that share the batch.
        member_inputs = [None if x is None else ops.reshape(x, (-1, members, *x.shape[1:])) for x in inputs]
        logits = [
            member(*(None if x is None else x[:, index] for x in member_inputs), training=training, precision=precision)
            for index, member in enumerate(self.members)
        ]
        return ops.reshape(ops.stack(logits, 1), (-1, logits[0].shape[-1]))

    def compute_feature_maps(self, pixels: Tensor, training: bool, precision: str) -> Tensor:
        return ops.concatenate(
            [member.compute_feature_maps(pixels, training, precision) for member in self.members], -1
        )

    def pool_features(self, maps: Tensor) -> Tensor:
        """Return the members' image features, concatenated."""
        pairs = zip(self.members, ops.split(maps, len(self.members), -1), strict=True)
        return ops.concatenate([member.pool_features(member_maps) for member, member_maps in pairs], -1)

    def compute_logits(self, x: Tensor, metadata: Tensor | None) -> Tensor:
        pairs = zip(self.members, ops.split(x, len(self.members), -1), strict=True)
        return sum(member.compute_logits(maps, metadata) for member, maps in pairs) / len(self.members)

    def freeze(self, frozen: bool) -> None:
        for member in self.members:
            member.freeze(frozen)

    def get_layer_depths(self) -> dict[str, int]:
        return merge_member_weights([member.get_layer_depths() for member in self.members])

    def get_named_weights(self) -> dict[str, Any]:
        return merge_member_weights([member.get_named_weights() for member in self.members])
