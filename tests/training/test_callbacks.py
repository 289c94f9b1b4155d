import numpy as np
import pandas as pd
import pytest
from helpers import SMALL_CONFIG, assert_same_scores

import tfmel
from tfmel.artifacts.run import RunDirectory

pytestmark = pytest.mark.usefixtures("reuse_models")


def train_fold(records, out, callbacks, fold=0):
    return tfmel.train(records, out, config="demo", fold=fold, set=SMALL_CONFIG, callbacks=callbacks)


def test_observing_callbacks_see_each_fold_and_change_nothing(records, reference, tmp_path):
    import keras

    events = []
    recorder = keras.callbacks.LambdaCallback(
        on_train_begin=lambda logs: events.append(recorder.params["fold"]),
        on_train_batch_end=lambda batch, logs: events.append("batch"),
    )
    csv_logger = keras.callbacks.CSVLogger(tmp_path / "log.csv")
    train_fold(records, tmp_path / "run", [recorder, csv_logger], fold=[0, 1])
    assert_same_scores(tmp_path / "run", reference)
    history, logged = pd.read_csv(tmp_path / "run/fold1/history.csv"), pd.read_csv(tmp_path / "log.csv")
    np.testing.assert_allclose(logged[["loss", "val_auc"]], history[["loss", "val_auc"]])
    assert [event for event in events if event != "batch"] == [0, 1]
    assert events[events.index(1) :].count("batch") == len(history) * recorder.params["steps"]


def test_callbacks_set_the_learning_rate_stop_training_and_restore_weights(records, tmp_path):
    import keras

    biases = []

    def record_bias(epoch, logs):
        biases.append(np.array(recorder.model.get_weights()[-1]))

    recorder = keras.callbacks.LambdaCallback(on_epoch_end=record_bias)
    # No epoch improves by `min_delta`, so the first stays the best.
    stopping = keras.callbacks.EarlyStopping("loss", min_delta=100, patience=2, restore_best_weights=True)
    scheduler = keras.callbacks.LearningRateScheduler(lambda epoch: 1e-3 / (epoch + 1))
    summary = train_fold(records, tmp_path, [scheduler, recorder, stopping])
    assert summary["folds"]["0"]["stopped_early"]
    np.testing.assert_allclose(pd.read_csv(tmp_path / "fold0/history.csv").lr, [1e-3, 1e-3 / 2, 1e-3 / 3], rtol=1e-5)
    weights = RunDirectory(tmp_path).get_fold(0).read_best_weights().values()
    assert [any(np.array_equal(bias, value) for value in weights) for bias in biases] == [True, False, False]


def test_train_refuses_a_callback_that_is_a_function(records, tmp_path):
    with pytest.raises(tfmel.UserError, match=r"instances of keras\.callbacks\.Callback"):
        train_fold(records, tmp_path, [print])
