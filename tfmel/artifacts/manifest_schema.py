"""The keys and types that a `fold.json` must have."""

from typing import Annotated, NotRequired, TypedDict

from pydantic import Field, TypeAdapter

from tfmel.config.schema import PositiveFloat
from tfmel.config.task import TaskName


class StoredTask(TypedDict):
    """The keys of `Task.to_stored`."""

    name: TaskName
    classes: Annotated[list[str], Field(min_length=2)]


class StoredData(TypedDict):
    """The required keys of `FoldManifest.data`."""

    fingerprint: str
    images: int
    task: NotRequired[StoredTask]  # absent in format 1
    test: int
    size: int
    remove_hair: str | None
    folds: list[int]
    external: list[str]
    pseudo_labels: str | None


class StoredResult(TypedDict):
    """The keys of `FoldManifest.result` that opening a run depends on."""

    epochs: int
    stopped_early: bool
    seconds: dict[str, float]
    checksums: NotRequired[dict[str, str]]  # absent before tfmel 0.3


class StoredConfig(TypedDict):
    """The keys of `FoldManifest.config_values` that training resolves."""

    model: str
    weights: str
    size: int
    batch_size: int


class StoredManifest(TypedDict):
    """The required keys of `fold.json`."""

    fold: int
    recipe: StoredConfig
    data: StoredData
    odds_ratio: PositiveFloat | list[PositiveFloat]
    images: dict[str, int]
    left_out: dict[str, int]
    result: StoredResult | None
    format: int


MANIFEST_VALIDATOR = TypeAdapter(StoredManifest)
