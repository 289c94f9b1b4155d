"""The bodies of the HTTP API, from which its OpenAPI description is generated."""

from typing import Any

from pydantic import BaseModel, ConfigDict, Field

from tfmel.serving.uploads import FILES_FIELD, MAX_FILE_COUNT


class PredictionRow(BaseModel):
    """One image's result. A multiclass row also has each `pred_CLASS` of `tfmel predict`."""

    model_config = ConfigDict(extra="allow")

    image_name: str
    target: float | str | None = Field(description="As in `tfmel predict --details`")
    probability: float = Field(description="Of the positive or the likeliest class, calibrated if the model is")
    probabilities: dict[str, float] = Field(description="The same, by class")
    flagged: int | None = Field(None, description="1 or 0 at the threshold. Null without one, or if `is_ood`")
    call: str | None = Field(description="The predicted class. Null if `is_ood`, or if there is no threshold")
    fold_std: float
    ood_score: float | None
    is_ood: bool | None = Field(description="Whether the image is out of distribution. Null if the model cannot tell")
    overlay: str | None = Field(None, description="A JPEG data URL of the image, beside its Grad-CAM if it has one")


class OperatingPoint(BaseModel):
    sensitivity: float
    threshold: float = Field(description="An image is positive if its `target` is at least this")
    probability: float = Field(description="The threshold as a calibrated probability")


class MetadataField(BaseModel):
    name: str
    categories: list[str] = Field(description="Empty for a number")


class TaskDescription(BaseModel):
    name: str
    classes: list[str] = Field(description="A two-class task lists its negative class first")


class ModelDescription(BaseModel):
    """What the served model takes and gives."""

    name: str
    task: TaskDescription
    is_calibrated: bool
    has_gradcam: bool
    default_sensitivity: float
    operating_points: list[OperatingPoint]
    metadata: list[MetadataField]
    notices: list[str]
    max_upload_bytes: int


class ErrorBody(BaseModel):
    detail: str = Field(description="The cause, and how to fix it")


def describe_request_body(fields: list[MetadataField]) -> dict[str, Any]:
    """Return the OpenAPI entry of the multipart body, which `read_upload` parses instead of FastAPI."""
    files = {
        "type": "array",
        "items": {"type": "string", "format": "binary"},
        "minItems": 1,
        "maxItems": MAX_FILE_COUNT,
    }
    metadata = {"type": "array", "items": {"type": "string"}, "description": "One value, or one for each file"}
    properties = {FILES_FIELD: files} | {field.name: metadata for field in fields}
    schema = {"type": "object", "required": [FILES_FIELD], "properties": properties, "additionalProperties": False}
    return {"requestBody": {"required": True, "content": {"multipart/form-data": {"schema": schema}}}}
