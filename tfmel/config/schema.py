"""Every setting of a run, typed. docs/settings.md describes each."""

from typing import Annotated, Literal, get_args

import yaml
from pydantic import AfterValidator, BaseModel, ConfigDict, Field

from tfmel.config.registries import BACKBONES
from tfmel.utils.errors import InfeasibleConfigError

# The keys of `metrics.selection.METRICS`.
MetricName = Literal["auto", "auc", "macro_auc", "pauc", "average_precision", "balanced_accuracy", "brier", "log_loss"]
Precision = Literal["auto", "float32", "float16", "bfloat16"]
# These depend on more than the image and its own metadata: on the other rows, and on the file format.
MetadataExtra = Literal["file_size", "patient_images"]
METADATA_EXTRAS: tuple[MetadataExtra, ...] = get_args(MetadataExtra)
PositiveFloat = Annotated[float, Field(gt=0)]
NonNegativeFloat = Annotated[float, Field(ge=0)]
OpenFraction = Annotated[float, Field(gt=0, lt=1)]
Probability = Annotated[float, Field(ge=0, le=1)]
FractionBelowOne = Annotated[float, Field(ge=0, lt=1)]
NonNegativeInt = Annotated[int, Field(ge=0)]
PositiveInt = Annotated[int, Field(ge=1)]
Seed = Annotated[int, Field(ge=0, lt=2**32)]
MIN_IMAGE_SIZE, MAX_IMAGE_SIZE = 16, 2048
BASE_BATCH_SIZE = 32  # under `batch_size=scaled`, the batch size that the learning rates are given for


class BaseConfig(BaseModel):
    """An immutable config that rejects unknown keys."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    def to_yaml(self) -> str:
        return yaml.safe_dump(self.model_dump(mode="json"), sort_keys=False)


class TrainConfig(BaseConfig):
    """The config of an image model. docs/settings.md describes each field."""

    model: str = "efficientnet-b2"
    weights: str = "auto"
    size: Annotated[int, Field(ge=MIN_IMAGE_SIZE, le=MAX_IMAGE_SIZE)] | None = None
    least_size: Annotated[int, Field(ge=0, le=MAX_IMAGE_SIZE)] = 0
    members: Annotated[int, Field(ge=1, le=8)] = 1
    target: Literal["binary", "diagnosis"] = "binary"
    metadata: bool = False
    metadata_extras: Annotated[tuple[MetadataExtra, ...], AfterValidator(lambda names: tuple(sorted(set(names))))] = ()
    metadata_columns: tuple[str, ...] = ()
    dropout: FractionBelowOne = 0.0
    dropout_samples: Annotated[int, Field(ge=1, le=64)] = 1
    drop_path: FractionBelowOne = 0.0
    pooling: Literal["average", "gem"] = "average"

    epochs: PositiveInt = 20
    epoch_length: Annotated[float, Field(gt=0, le=100)] = 1.0
    batch_size: Annotated[int, Field(ge=2)] | Literal["auto", "scaled"] = 16
    accumulate: PositiveInt = 1
    freeze_epochs: NonNegativeInt = 3
    freeze_lr: PositiveFloat = 1e-3
    fixed_stages: NonNegativeInt = 0
    freeze_batch_norm: bool = False
    lr: PositiveFloat = 1e-4
    schedule: Literal["plateau", "cosine", "one-cycle", "cyclic"] = "plateau"
    warmup_epochs: NonNegativeInt = 0
    cycle_epochs: PositiveInt = 2
    plateau_factor: OpenFraction = 0.2
    plateau_patience: NonNegativeInt = 2
    early_stop: NonNegativeInt = 5
    average_from: NonNegativeInt = 0
    always_validate: bool = False
    metric: MetricName = "auto"

    optimizer: Literal["adam", "adamw", "sgd"] = "adam"
    weight_decay: NonNegativeFloat = 0.0
    layer_decay: Annotated[float, Field(gt=0, le=1)] = 1.0
    clip_norm: PositiveFloat | None = None
    ema_decay: FractionBelowOne = 0.0

    augment: str = "uniform"
    augment_on: Literal["auto", "host", "device"] = "auto"
    resident: bool | Literal["auto"] = "auto"
    hair: Probability = 0.0
    frame: Probability = 0.0
    mixup: NonNegativeFloat = 0.0

    positive_share: OpenFraction | None = 0.5
    max_oversampling: Annotated[float, Field(ge=1)] | None = None
    positive_weight: PositiveFloat | Literal["balanced"] = 1.0
    loss: str = "cross-entropy"
    focal_gamma: Annotated[float, Field(ge=0, le=10)] = 0.0
    label_smoothing: FractionBelowOne = 0.0
    smote: Probability = 0.0

    external_images: Literal["all", "malignant"] = "all"
    validate_external: bool = False
    all_data: bool = False
    hold_out: NonNegativeInt | None = None
    pseudo_labels: str | None = None
    pseudo_share: Annotated[float, Field(gt=0, le=1)] = 0.5

    tta: Annotated[int, Field(ge=0, le=1000)] = 10
    tta_views: Literal["random", "dihedral"] = "random"
    seed: Seed = 42
    precision: Precision = "auto"
    predict_precision: Precision = "auto"

    @property
    def views(self) -> int:
        return max(1, min(self.tta, 8) if self.tta_views == "dihedral" else self.tta)

    @property
    def uses_metadata(self) -> bool:
        return self.metadata or bool(self.metadata_columns)

    @property
    def uses_dropout(self) -> bool:
        """Whether training takes a seed for each example."""
        is_requested = self.dropout > 0 or self.drop_path > 0 or self.uses_metadata
        return is_requested or BACKBONES[self.model].build_spec().is_stochastic

    @property
    def schedule_depends_on_epochs(self) -> bool:
        """Whether the earlier epochs would have gone another way in a shorter run."""
        return self.schedule in ("cosine", "one-cycle")

    def count_epoch_images(self, image_count: int) -> int:
        """Return the examples per member in an epoch over `image_count` training images."""
        return int(self.epoch_length * image_count)

    def resolve_batch_size(self, batch_size: int) -> dict[str, float]:
        """Return the settings that change when `auto` or `scaled` resolves to `batch_size`."""
        if isinstance(self.batch_size, int):
            return {}
        # Adam's learning rates grow with the square root of the batch size.
        factor = (batch_size / BASE_BATCH_SIZE) ** 0.5 if self.batch_size == "scaled" else 1
        return {"batch_size": batch_size, "lr": factor * self.lr, "freeze_lr": factor * self.freeze_lr}

    def check(self) -> None:
        """Refuse settings that cannot work together."""
        backbone = BACKBONES[self.model]
        conflicts = {
            f"{self.model} needs a size of at least {backbone.min_size}, not {self.size}": (
                (self.size or backbone.min_size) < backbone.min_size
            ),
            f"drop_path needs residual blocks of tfmel's own, which {self.model} lacks. Set drop_path=0": (
                self.drop_path > 0 and not any(block.residual for block in backbone.build_spec().blocks)
            ),
            "ema_decay and average_from both average the weights. Set one of them to 0": (
                self.ema_decay > 0 and self.average_from > 0
            ),
            "resident=true augments on the device. Set augment_on=auto, or resident=auto": (
                self.resident is True and self.augment_on == "host"
            ),
            "metadata_extras needs metadata=true": bool(self.metadata_extras) and not self.metadata,
            "dropout_samples needs dropout above 0, such as dropout=0.5": self.dropout_samples > 1 and not self.dropout,
            f"average_from must be an unfrozen epoch, from {self.freeze_epochs + 1} to {self.epochs}, or 0": (
                self.average_from > 0 and not self.freeze_epochs < self.average_from <= self.epochs
            ),
            "all_data leaves nothing to validate on, which schedule=plateau needs. Use cosine, one-cycle or cyclic": (
                self.all_data and self.schedule == "plateau"
            ),
            "all_data has no validation, so turn off always_validate and hold_out": (
                self.all_data and (self.always_validate or self.hold_out is not None)
            ),
        }
        for message, applies in conflicts.items():
            if applies:
                raise InfeasibleConfigError(message)
