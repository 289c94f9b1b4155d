"""Writing in the background, as on an accelerator."""

import errno
import os
import threading

import pytest
from helpers import SMALL_CONFIG, assert_same_scores

import tfmel
from tfmel.artifacts.run import RunDirectory
from tfmel.utils.background import BackgroundWriter


def test_submit_returns_before_the_task_and_keeps_the_order():
    may_finish, finished = threading.Event(), []
    with BackgroundWriter(enabled=True) as writer:
        writer.submit(lambda: (may_finish.wait(10), finished.append(0)))
        writer.submit(lambda: finished.append(1))
        assert finished == []
        may_finish.set()
    assert finished == [0, 1]


def test_submit_checkpoint_waits_for_the_previous_checkpoint():
    finished = []
    with BackgroundWriter(enabled=True) as writer:
        writer.submit_checkpoint(lambda: (threading.Event().wait(0.05), finished.append(0)))
        writer.submit_checkpoint(lambda: None)
        assert finished == [0]


def test_a_failed_task_skips_the_later_ones_and_is_raised():
    may_fail, finished = threading.Event(), []
    with pytest.raises(ZeroDivisionError), BackgroundWriter(enabled=True) as writer:
        writer.submit(lambda: may_fail.wait(10) / 0)
        writer.submit(lambda: finished.append(1))
        may_fail.set()
    assert finished == []


def test_train_with_background_writes_survives_a_full_disk(records, reference, tmp_path, reuse_models, monkeypatch):
    monkeypatch.setattr("tfmel.training.cross_validator.BackgroundWriter", lambda enabled: BackgroundWriter(True))
    fsync, threads = os.fsync, []

    def fail_after_eleven_writes(descriptor):
        threads.append(threading.current_thread().name)
        if len(threads) > 11:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        fsync(descriptor)

    with monkeypatch.context() as patch, pytest.raises(tfmel.UserError, match="No space left"):
        patch.setattr(os, "fsync", fail_after_eleven_writes)
        tfmel.train(records, tmp_path, config="demo", fold=[0, 1], set=SMALL_CONFIG)
    assert threads[-1].startswith("tfmel-writer") and RunDirectory(tmp_path).get_fold(0).read_progress().epoch == 2
    tfmel.train(records, tmp_path, config="demo", fold=[0, 1], set=SMALL_CONFIG)
    assert_same_scores(tmp_path, reference, 1e-6)
