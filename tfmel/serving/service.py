"""Scoring an upload, independently of HTTP."""

import base64
from typing import Any

import numpy as np

from tfmel.artifacts.top_losses import create_thumbnail
from tfmel.config.task import POSITIVE
from tfmel.imaging.preprocessing import preprocess_image
from tfmel.inference.image_batch import ImageBatch
from tfmel.inference.loaded_predictor import LoadedPredictor
from tfmel.inference.model import build_image_names
from tfmel.inference.result_columns import OutputOptions, build_result_columns
from tfmel.metrics.decisions import DEFAULT_SENSITIVITY
from tfmel.reporting.overlays import encode_jpeg, render_overlay
from tfmel.serving.schemas import MetadataField, ModelDescription, OperatingPoint, PredictionRow, TaskDescription
from tfmel.serving.uploads import MAX_UPLOAD_BYTES, Upload
from tfmel.utils.errors import UserError, format_list

SENSITIVITIES = [percent / 100 for percent in range(50, 101)]
OVERLAY_SIZE = 256
MULTICLASS_NOTICE = (
    "The call treats all classes as equally common. The probabilities are at the training data's prevalence, so a "
    "common class may have the highest."
)


def convert_to_json(value: Any) -> Any:
    """Return a cell of a result column as a JSON value."""
    value = value.item() if isinstance(value, np.generic) else value
    return None if isinstance(value, float) and np.isnan(value) else value


class PredictionService:
    """Turns uploads into rows with `predictor`. Threads may share it."""

    def __init__(self, predictor: LoadedPredictor) -> None:
        self.model, self.task, run = predictor.model, predictor.task, predictor.run_predictor
        self.explainer = run.create_explainer(predictor.options) if run.manifests_by_network else None
        categories = self.model.scorer.metadata_fields
        self.fields = [MetadataField(name=name, categories=list(values)) for name, values in categories.items()]
        rules = self.model.rules
        self.has_thresholds = rules is not None and not self.task.is_multiclass
        notices = [
            self.task.is_multiclass and rules is not None and MULTICLASS_NOTICE,
            run.describe_missing_statistics(),
            rules is None and "This model has no validation scores, so it has no calibration and no thresholds.",
            not run.manifests_by_network and "Grad-CAM needs a run with a network, not an export or a tabular run.",
        ]
        self.description = ModelDescription(
            name=run.path.resolve().name,
            task=TaskDescription(name=self.task.name, classes=list(self.task.classes)),
            is_calibrated=rules is not None,
            has_gradcam=self.explainer is not None,
            default_sensitivity=DEFAULT_SENSITIVITY,
            operating_points=self.list_operating_points(),
            metadata=self.fields,
            notices=[notice for notice in notices if isinstance(notice, str)],
            max_upload_bytes=MAX_UPLOAD_BYTES,
        )

    def list_operating_points(self) -> list[OperatingPoint]:
        if (rules := self.model.rules) is None or self.task.is_multiclass:
            return []
        thresholds = np.array(list(map(rules.find_threshold, SENSITIVITIES)))
        points = zip(SENSITIVITIES, thresholds, rules.calibrate(thresholds), strict=True)
        return [OperatingPoint(sensitivity=point[0], threshold=point[1], probability=point[2]) for point in points]

    def build_batch(self, upload: Upload) -> ImageBatch:
        """Preprocess the files of `upload`, with its fields as their metadata. An absent field is a missing value."""
        names = [field.name for field in self.fields]
        if unknown := [name for name in upload.fields if name not in names]:
            choices = f"the fields {format_list(names, 30)}" if names else "no metadata"
            raise UserError(f"Unknown field {format_list(map(repr, unknown))}. This model takes {choices}")
        metadata = {name: upload.fields.get(name, [""]) for name in names}
        metadata = {
            name: values * len(upload.contents) if len(values) == 1 else values for name, values in metadata.items()
        }
        if any(len(values) != len(upload.contents) for values in metadata.values()):
            raise UserError("Give each metadata field once, or once for each file")
        batch = self.model.preprocess(upload.contents, upload.file_names)
        # Without paths, rows are matched by position.
        return self.model.add_metadata(ImageBatch([None] * len(batch.paths), batch.table, batch.images), metadata, True)

    def render_overlays(self, upload: Upload, batch: ImageBatch, classes: np.ndarray, is_ood: Any) -> list[str]:
        """Return each image as a data URL, beside its Grad-CAM for `classes` unless it is out of distribution."""
        heatmaps, urls = None if self.explainer is None else self.explainer.explain(batch, classes), []
        for row, content in enumerate(upload.contents):
            pixels = create_thumbnail(preprocess_image(content, OVERLAY_SIZE).jpeg, OVERLAY_SIZE)
            pixels = pixels if heatmaps is None or is_ood[row] else render_overlay(pixels, heatmaps[row])
            urls.append(f"data:image/jpeg;base64,{base64.b64encode(encode_jpeg(pixels)).decode()}")
        return urls

    def predict(
        self, upload: Upload, sensitivity: float | None = None, threshold: float | None = None, overlay: bool = False
    ) -> list[PredictionRow]:
        """Return a row for each file of `upload`. The other arguments are the query parameters of `POST /predict`."""
        if sensitivity is None and threshold is None and self.has_thresholds:
            sensitivity = DEFAULT_SENSITIVITY
        options, task, rules = OutputOptions(False, sensitivity, threshold), self.task, self.model.rules
        options.check(task, rules)
        result = self.model.score(batch := self.build_batch(upload))
        columns = build_result_columns(build_image_names(upload.file_names), result, task, options, rules)
        calibrated = result.scores if rules is None else rules.calibrate(result.scores)
        if task.is_multiclass:
            classes, columns["call"] = result.scores.argmax(axis=1), columns["target"]
        else:
            classes, calibrated = np.full(len(calibrated), POSITIVE), np.stack([1 - calibrated, calibrated], axis=1)
            flags = columns.get("flagged", [None] * len(classes))
            columns["call"] = [None if flag is None else task.classes[flag] for flag in flags]
        columns["probability"] = calibrated[np.arange(len(classes)), classes]
        columns["probabilities"] = [dict(zip(task.classes, row, strict=True)) for row in calibrated.tolist()]
        if overlay:
            columns["overlay"] = self.render_overlays(upload, batch, classes, columns["is_ood"])
        return [
            PredictionRow(**dict(zip(columns, map(convert_to_json, row), strict=True)))
            for row in zip(*columns.values(), strict=True)
        ]
