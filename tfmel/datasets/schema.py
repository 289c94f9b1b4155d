"""The inputs and outputs that a network takes from its data rather than from its config."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tfmel.config.categories import DIAGNOSES
from tfmel.config.schema import TrainConfig
from tfmel.config.task import MELANOMA_TASK, Task
from tfmel.datasets.metadata_encoder import MetadataEncoder


@dataclass(frozen=True)
class DataSchema:
    """The task and the metadata encoding of a run."""

    task: Task = MELANOMA_TASK
    metadata_encoder: MetadataEncoder = MetadataEncoder()  # noqa: RUF009 - immutable

    @classmethod
    def from_stored(cls, data: Mapping[str, Any]) -> "DataSchema":
        """Return the schema in the `data` entry of a fold's manifest or of a summary."""
        return cls(Task.from_stored(data), MetadataEncoder.from_stored(data))

    def to_stored(self) -> dict[str, Any]:
        """Return the entries that `from_stored` reads."""
        return self.task.to_stored() | self.metadata_encoder.to_stored()

    def uses_diagnoses(self, config: TrainConfig) -> bool:
        """Return whether the network splits the negative class of a two-class task into diagnoses."""
        return config.target == "diagnosis" and not self.task.is_multiclass

    def count_logits(self, config: TrainConfig) -> int:
        """Return the width of the classification layer."""
        return len(DIAGNOSES if self.uses_diagnoses(config) else self.task.classes)

    def count_metadata_inputs(self, config: TrainConfig) -> int:
        """Return the width of the metadata input, or 0 if the network has none."""
        return len(self.metadata_encoder.feature_names) if config.uses_metadata else 0


DEFAULT_SCHEMA = DataSchema()
