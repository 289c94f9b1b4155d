"""The settings of the tabular model. docs/blending.md describes each."""

from typing import Annotated, Literal

from pydantic import Field

from tfmel.config.schema import BaseConfig, NonNegativeFloat, PositiveFloat, Seed

Feature = Literal["sex", "age", "site", "width", "height", "file_size", "patient_images"]


class TabularConfig(BaseConfig):
    """The config of `tfmel tabular`."""

    model: Literal["xgboost"] = "xgboost"
    features: tuple[Feature, ...] = ("sex", "age", "site")
    metadata_columns: tuple[str, ...] = ()
    trees: Annotated[int, Field(ge=1, le=100_000)] = 192
    depth: Annotated[int, Field(ge=1, le=32)] = 1
    eta: Annotated[float, Field(gt=0, le=1)] = 0.2395
    gamma: NonNegativeFloat = 2.411
    positive_ratio: PositiveFloat = 0.41
    seed: Seed = 42
