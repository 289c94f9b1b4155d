"""The JAX route on four devices, with no TensorFlow."""

import json
from pathlib import Path

import numpy as np
import pytest
from helpers import SMALL_CONFIG, assert_same_scores, read_scores, start_python, wait_for_output

from tfmel.artifacts.run import RunDirectory

SETTINGS = SMALL_CONFIG | {"epochs": 2, "freeze_epochs": 0, "schedule": "cosine", "tta": 2}


@pytest.fixture(scope="module")
def directory(source, tmp_path_factory):
    pytest.importorskip("jax")
    directory, program = tmp_path_factory.mktemp("jax-only"), Path(__file__).with_name("jax_only_job.py")
    output = wait_for_output(start_python(program, source, directory, json.dumps(SETTINGS), TFMEL_CPU_DEVICES=4))
    assert "4 x CPU, backend jax" in output
    return directory


def test_predict_reproduces_the_submission(directory):
    expected = read_scores(directory / "run/submission.csv")
    np.testing.assert_allclose(read_scores(directory / "predicted.csv")[expected.index], expected, atol=1e-6)
    assert "data:image/jpeg" in (directory / "run/report.html").read_text()


def test_a_run_stopped_mid_epoch_resumes_exactly_on_the_streaming_pipeline(directory):
    progress = RunDirectory(directory / "stopped").get_fold(0).read_progress()
    assert (progress.epoch, progress.step) == (1, 4)
    assert_same_scores(directory / "resumed", directory / "run/fold0", 0)


def test_two_folds_compile_each_step_once_and_decode_each_image_once(directory):
    counts = json.loads((directory / "counts.json").read_text())
    assert [counts["compilations"][f"jit({name})"] for name in ("train_chunk", "score_chunk")] == [1, 1]
    assert counts["compilations"]["jit(build_chunk)"] == 3  # for training, for views and for plain images
    assert counts["calls"]["decode_image"] == 144 + 21


def test_an_epoch_takes_few_dispatches_and_two_transfers_to_the_host(directory):
    counts = json.loads((directory / "counts.json").read_text())
    assert counts["dispatches"]["train_chunk"] == 2 * 2 * 2  # an epoch's 6 steps are 2 chunks
    # For each fold: the losses and the state after each epoch, then the scores in two parts, and Grad-CAM.
    assert counts["calls"]["device_get"] == 2 * (2 * 2 + 3)
