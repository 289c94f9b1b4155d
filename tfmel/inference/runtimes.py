"""Running the networks of an export in each format's own runtime, which is imported on first use."""

import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from tfmel.config.task import Task
from tfmel.inference.host_engine import NetworkFunction
from tfmel.utils.errors import import_optional
from tfmel.utils.system import count_cores

FOLD_OUTPUTS = ("logits", "embedding")
# In order of preference.
MODEL_FILES = {"onnx": "model.onnx", "litert": "model.tflite", "keras": "model.keras", "savedmodel": "saved_model"}
RUNTIME_MODULES = {"onnx": "onnxruntime", "litert": "ai_edge_litert", "keras": "keras", "savedmodel": "tensorflow"}
FoldLoader = Callable[[int], NetworkFunction]


def get_fold_name(fold: int) -> str:
    """Return the name of the signature, the Keras submodel or the file of `fold`."""
    return f"fold{fold}"


def get_mean_output_name(task: Task) -> str:
    """Return the name of the output of the model that averages the folds."""
    return "melanoma" if task.name == "melanoma" else "probability"


def import_onnxruntime() -> Any:
    """Import ONNX Runtime without its telemetry, which its official builds otherwise send to Microsoft."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # read once, when it initializes
    onnxruntime = import_optional("onnxruntime", "Running an ONNX model")
    onnxruntime.disable_telemetry_events()  # in case the program imported it first
    return onnxruntime


def create_onnx_session(model: bytes | Path) -> Any:
    """Return an ONNX Runtime session of `model` on the CPU."""
    onnxruntime = import_onnxruntime()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = count_cores(), 3
    # Each fold's session has its own threads, which would otherwise spin while the next fold runs.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def load_onnx_fold(model: bytes | Path) -> NetworkFunction:
    """Return the function of one fold's ONNX `model`."""
    session = create_onnx_session(model)
    return lambda inputs: tuple(session.run(FOLD_OUTPUTS, inputs))


def get_fold_path(directory: Path, runtime: str, fold: int) -> Path:
    """Return the file of `fold` in ONNX or LiteRT format, which have a file for each entry point."""
    return (directory / MODEL_FILES[runtime]).with_stem(get_fold_name(fold))


def open_onnx(directory: Path) -> FoldLoader:
    # Given bytes, the runtime cannot follow a model's reference to another file.
    return lambda fold: load_onnx_fold(get_fold_path(directory, "onnx", fold).read_bytes())


def open_litert(directory: Path) -> FoldLoader:
    module = import_optional("ai_edge_litert.interpreter", "Running a LiteRT model", "ai-edge-litert")

    def load_fold(fold: int) -> NetworkFunction:
        interpreter = module.Interpreter(str(get_fold_path(directory, "litert", fold)), num_threads=count_cores())
        runner, lock = interpreter.get_signature_runner(), threading.Lock()  # it has one set of buffers

        def run_fold(inputs: dict[str, np.ndarray]) -> Any:
            with lock:
                outputs = runner(**inputs)
            return tuple(outputs[name] for name in FOLD_OUTPUTS)

        return run_fold

    return load_fold


def open_keras(directory: Path) -> FoldLoader:
    keras = import_optional("keras", "Running a Keras model")
    model = keras.saving.load_model(directory / MODEL_FILES["keras"], compile=False, safe_mode=True)
    lock = threading.Lock()  # a layer stores state while it is called

    def run_fold(fold: int, inputs: dict[str, np.ndarray]) -> Any:
        with lock:
            return tuple(map(keras.ops.convert_to_numpy, model.get_layer(get_fold_name(fold))(list(inputs.values()))))

    return lambda fold: lambda inputs: run_fold(fold, inputs)


def open_savedmodel(directory: Path) -> FoldLoader:
    tf = import_optional("tensorflow", "Running a SavedModel", "tensorflow-cpu")
    model = tf.saved_model.load(str(directory / MODEL_FILES["savedmodel"]))

    def run_fold(fold: int, inputs: dict[str, np.ndarray]) -> Any:
        outputs = model.signatures[get_fold_name(fold)](**inputs)
        return tuple(outputs[name].numpy() for name in FOLD_OUTPUTS)

    return lambda fold: lambda inputs: run_fold(fold, inputs)


RUNTIMES = {"onnx": open_onnx, "litert": open_litert, "keras": open_keras, "savedmodel": open_savedmodel}
