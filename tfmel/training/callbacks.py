"""Users' Keras callbacks, driven by tfmel's own training loop."""

from collections.abc import Iterable, Sequence
from typing import Any

import keras
import numpy as np

from tfmel.artifacts.checkpoint import Checkpoint
from tfmel.models.network import Classifier, Weights
from tfmel.utils.errors import UserError


class CallbackModel(keras.Model):
    """What a callback sees as `self.model`: the network, and an optimiser that only carries the learning rate."""

    def __init__(self, classifier: Classifier) -> None:
        super().__init__(dtype="float32", autocast=False)
        self.classifier, self.stop_training, self.built = classifier, False, True
        self.optimizer = keras.optimizers.SGD()

    def call(self, inputs: Any) -> Any:
        return self.classifier(*inputs) if isinstance(inputs, tuple | list) else self.classifier(inputs)


class FoldCallbacks:
    """Calls `callbacks` for one fold, and keeps their changes to the learning rate in `checkpoint`."""

    def __init__(self, callbacks: Sequence[Any], classifier: Classifier, checkpoint: Checkpoint, **params: int) -> None:
        if invalid := [callback for callback in callbacks if not isinstance(callback, keras.callbacks.Callback)]:
            raise UserError(f"callbacks takes instances of keras.callbacks.Callback, not {invalid[0]!r}")
        self.classifier, self.checkpoint, self.model = classifier, checkpoint, CallbackModel(classifier)
        self.callbacks = keras.callbacks.CallbackList(list(callbacks), model=self.model, verbose=0, **params)

    def call_hook(self, hook: str, learning_rate: float, weights: Weights, *arguments: Any) -> Weights:
        """Call `hook` on a model that has `weights` and `learning_rate`, and return its weights after that."""
        self.classifier.load_weights(weights)
        self.model.optimizer.learning_rate = learning_rate
        getattr(self.callbacks, hook)(*arguments)
        if (new_rate := float(self.model.optimizer.learning_rate)) != float(np.float32(learning_rate)):
            if not new_rate > 0:
                raise UserError(f"A callback set the learning rate to {new_rate}. It must be above 0")
            self.checkpoint.progress.learning_rate_scale *= new_rate / learning_rate
        return self.classifier.read_weights()

    def record_steps(self, steps: Iterable[int]) -> None:
        """Call the batch hooks of `steps`. They have no loss, since reading it would stall the devices."""
        for step in steps:
            self.callbacks.on_train_batch_begin(step, {})
            self.callbacks.on_train_batch_end(step, {})
