"""Scoring on the TensorFlow backend, through `keras.Model.predict`."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any

import keras
import numpy as np

from tfmel.config.schema import TrainConfig
from tfmel.datasets.schema import DataSchema
from tfmel.distribute.devices import DeviceStrategy
from tfmel.distribute.monitor import Monitor
from tfmel.inference.predictor import Outputs, Predictor
from tfmel.models.kernels import Tensor
from tfmel.models.network import Classifier
from tfmel.pipeline.input_pipeline import Batches

# A dataset of unknown length ends its pass by running out, which is not an error.
warnings.filterwarnings("ignore", "Your input ran out of data")


class StepModel(keras.Model):
    """A Keras model that owns the variables of `classifier`, and whose forward pass is `forward`."""

    def __init__(self, classifier: Classifier, forward: Callable[[dict[str, Tensor]], Any]) -> None:
        super().__init__(dtype="float32", autocast=False)
        self.classifier, self.forward = classifier, forward
        self.built = True

    def call(self, inputs: dict[str, Tensor]) -> Any:
        return self.forward(inputs)


class TensorFlowPredictor(Predictor):
    """Takes a dataset of (inputs,) batches."""

    max_views_per_pass = 8192  # Keras collects every output, the embeddings too

    def __init__(self, config: TrainConfig, strategy: DeviceStrategy, schema: DataSchema) -> None:
        super().__init__(config, strategy, schema)
        with strategy.scope():
            self.step_model = StepModel(self.model, lambda inputs: tuple(self.compute_outputs(inputs)))
            self.step_model.jit_compile = strategy.uses_xla

    def load_weights(self, weights: Mapping[str, np.ndarray]) -> None:
        self.model.load_weights(weights)

    def run_batches(self, batches: Batches, monitor: Monitor, field: str) -> tuple[np.ndarray, np.ndarray]:
        def begin_batch(batch: int, logs: Any = None) -> None:
            self.step_model.stop_predicting = monitor.poll_stop()
            monitor.record_steps(1)

        callback = keras.callbacks.LambdaCallback(on_predict_batch_begin=begin_batch)
        outputs = Outputs(*self.step_model.predict(batches, verbose=0, callbacks=[callback]))
        return getattr(outputs, field), outputs.slots
