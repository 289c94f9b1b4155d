"""Writing a network in each export format, and running the model that averages its folds."""

import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import keras
import numpy as np

from tfmel.artifacts.fold import FoldManifest
from tfmel.distribute.devices import DeviceStrategy
from tfmel.exporters.keras_models import build_keras_model
from tfmel.inference.engines import read_fold_weights
from tfmel.inference.graphs.network import has_keras_backbone
from tfmel.inference.runtimes import (
    FOLD_OUTPUTS,
    MODEL_FILES,
    create_onnx_session,
    get_fold_name,
    get_fold_path,
    get_mean_output_name,
)
from tfmel.inference.scorers import NetworkScorer

Inputs = dict[str, np.ndarray]  # `pixels`, then `metadata` if the model takes it
MEAN_ENDPOINT, MEAN_SIGNATURE = "serve", "serving_default"


@dataclass(frozen=True)
class NetworkWriter:
    """Writes the model files of `network`, whose folds have the config of `manifest`, to `directory`."""

    network: NetworkScorer
    manifest: FoldManifest
    strategy: DeviceStrategy
    directory: Path

    @cached_property
    def keras_model(self) -> Any:
        return build_keras_model(self.network, self.manifest, self.strategy)

    @cached_property
    def functions(self) -> dict[int | None, Any]:
        """The `tf.function` of the mean, under None, and that of each fold. Inputs and outputs have names."""
        from tfmel.utils.tensorflow_loader import tf

        signature = [
            tf.TensorSpec((None, *shape), tf.float32, name) for name, shape in self.network.input_shapes.items()
        ]

        model = self.keras_model  # built here, since a trace cannot set weights

        def create_function(fold: int | None) -> Any:
            def serve(*inputs: Any) -> dict[str, Any]:
                if fold is not None:
                    outputs = model.get_layer(get_fold_name(fold))(list(inputs))
                    return dict(zip(FOLD_OUTPUTS, outputs, strict=True))
                mean = model(list(inputs) if len(inputs) > 1 else inputs[0])
                return {get_mean_output_name(self.network.task): mean}

            return tf.function(serve, input_signature=signature, autograph=False)

        return {fold: create_function(fold) for fold in (None, *self.network.folds)}

    def get_path(self, format_name: str, fold: int | None = None) -> Path:
        """Return the file of `fold`, or of the mean if that is None."""
        if fold is None:
            return self.directory / MODEL_FILES[format_name]
        return get_fold_path(self.directory, format_name, fold)

    def write_keras(self) -> None:
        keras.saving.save_model(self.keras_model, self.get_path("keras"))

    def write_savedmodel(self, path: Path | None = None) -> None:
        archive = keras.export.ExportArchive()
        archive.track(self.keras_model)
        for fold, function in self.functions.items():  # the first endpoint becomes the default signature
            name = MEAN_ENDPOINT if fold is None else get_fold_name(fold)
            archive.add_endpoint(name, function, function.input_signature)
        archive.write_out(str(path or self.get_path("savedmodel")), verbose=False)

    def write_onnx(self) -> None:
        from tfmel.inference.graphs import onnx_models
        from tfmel.inference.graphs.onnx_builder import OPSET

        network, config = self.network, self.manifest.config
        for fold in (None, *network.folds):
            if has_keras_backbone(config):
                import tf2onnx

                function = self.functions[fold]
                model, _ = tf2onnx.convert.from_function(function, function.input_signature, opset=OPSET)
            elif fold is None:
                model = onnx_models.build_mean_model(network, config, lambda fold: read_fold_weights(network, fold))
            else:
                model = onnx_models.build_fold_model(network, config, read_fold_weights(network, fold))
            self.get_path("onnx", fold).write_bytes(model.SerializeToString())

    def write_litert(self) -> None:
        from tfmel.utils.tensorflow_loader import tf

        with tempfile.TemporaryDirectory(dir=self.directory) as temporary_directory:
            if not (source := self.get_path("savedmodel")).exists():
                self.write_savedmodel(source := Path(temporary_directory))
            for fold in self.functions:
                signature = MEAN_SIGNATURE if fold is None else get_fold_name(fold)
                converter = tf.lite.TFLiteConverter.from_saved_model(str(source), signature_keys=[signature])
                self.get_path("litert", fold).write_bytes(converter.convert())


def run_keras(path: Path, inputs: Inputs) -> np.ndarray:
    arrays = list(inputs.values())
    return np.asarray(keras.saving.load_model(path)(arrays if len(arrays) > 1 else arrays[0]))


def run_savedmodel(path: Path, inputs: Inputs) -> np.ndarray:
    from tfmel.utils.tensorflow_loader import tf

    loaded = tf.saved_model.load(str(path))
    (output,) = loaded.signatures[MEAN_SIGNATURE](**inputs).values()
    return output.numpy()


def run_onnx(path: Path, inputs: Inputs) -> np.ndarray:
    return create_onnx_session(path).run(None, inputs)[0]


def run_litert(path: Path, inputs: Inputs) -> np.ndarray:
    from ai_edge_litert.interpreter import Interpreter

    (output,) = Interpreter(str(path)).get_signature_runner()(**inputs).values()
    return output


class ExportFormat(NamedTuple):
    """A format's writer, and the function that runs its mean model."""

    write: Callable[[NetworkWriter], None]
    run_mean: Callable[[Path, Inputs], np.ndarray]


# LiteRT follows the SavedModel, which it converts.
FORMATS = {
    "keras": ExportFormat(NetworkWriter.write_keras, run_keras),
    "savedmodel": ExportFormat(NetworkWriter.write_savedmodel, run_savedmodel),
    "onnx": ExportFormat(NetworkWriter.write_onnx, run_onnx),
    "litert": ExportFormat(NetworkWriter.write_litert, run_litert),
}
