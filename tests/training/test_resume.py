"""Whatever cuts a run off, the same command finishes it with the result it would have had."""

import errno
import json
import os
import shutil
import signal
import sys
from functools import partial
from itertools import count

import pandas as pd
import pytest
from helpers import (
    KILL_SCRIPT,
    SMALL_CONFIG,
    assert_same_scores,
    build_train_flags,
    run_command,
    snapshot_files,
    start_python,
    wait_for_output,
)

import tfmel
from tfmel.artifacts.run import RunDirectory
from tfmel.utils.files import lock_directory
from tfmel.utils.interruption import StopController, parse_duration


@pytest.fixture
def train(records, reuse_models):
    return lambda out, fold=(0, 1), **more: tfmel.train(
        records, out, config="demo", fold=fold, set=SMALL_CONFIG, **more
    )


def history(run, fold=0):
    return pd.read_csv(run / f"fold{fold}/history.csv")[["epoch", "lr", "loss", "val_auc"]]


@pytest.mark.skipif(sys.platform != "linux", reason="finds the file being saved through /proc")
def test_sigkill_loses_at_most_an_epoch_and_resumes_exactly(records, reference, tmp_path):
    flags, fold = ["train", *build_train_flags(records, tmp_path, 0, 1)], RunDirectory(tmp_path).get_fold(0)
    for injection_point, saved_epochs in {
        "unfreezing": 1,
        "mid-epoch": 2,
        "mid-save": 2,
        "views": 4,
        "between folds": 4,
    }.items():
        wait_for_output(start_python(KILL_SCRIPT, injection_point, "SIGKILL", *flags), -signal.SIGKILL)
        assert fold.read_progress().epoch == saved_epochs, injection_point
        assert (fold.path / "scores.safetensors").exists() == (injection_point == "views")
    run_command(*flags)
    assert_same_scores(tmp_path, reference)
    pd.testing.assert_frame_equal(history(tmp_path), history(reference), atol=1e-4)


def test_epoch_policy_state_survives_a_resume_after_every_epoch(tmp_path, train, monkeypatch):
    aucs = iter([0.9, 0.8, 0.7, 0.7, 0.7, 0.7, 0.7])
    monkeypatch.setattr("tfmel.training.fold_loop.compute_auc_if_defined", lambda *_: next(aucs))
    for epochs in range(1, 8):
        result = train(tmp_path, 0, epochs=epochs)["folds"]["0"]
    assert list(history(tmp_path).lr) == pytest.approx([1e-3, 5e-3, 5e-3, 5e-3, 5e-3, 1e-3])
    assert (result["best_epoch"], result["stopped_early"]) == (1, True)


def test_sigint_and_sigterm_save_the_current_step(records, reference, tmp_path, train):
    for injection_point, name, position in (("mid-epoch", "SIGINT", (1, 3)), ("validation", "SIGTERM", (1, 6))):
        process = start_python(KILL_SCRIPT, injection_point, name, "train", *build_train_flags(records, tmp_path, 0))
        output = wait_for_output(process, 128 + signal.Signals[name])
        assert f"Stopped on {name}" in output and "same command" in output and "Traceback" not in output
        progress = RunDirectory(tmp_path).get_fold(0).read_progress()
        assert (progress.epoch, progress.step) == position
    assert json.loads((tmp_path / "summary.json").read_text())["state"] == "unfinished"
    assert len(tfmel.predict(tmp_path, records)) == 21  # with the best weights so far
    train(tmp_path, 0)
    assert_same_scores(tmp_path, reference / "fold0")


def test_repeated_time_limits_resume_exactly(reference, tmp_path, train, monkeypatch, capsys):
    for attempts in count(1):
        seconds = iter(range(6, 0, -1))
        monkeypatch.setattr(StopController, "get_remaining_seconds", lambda _, seconds=seconds: next(seconds, 0))
        if train(tmp_path, 0, time_limit="1h")["folds_held"]:
            break
        assert "Stopped for the time limit" in capsys.readouterr().out and attempts < 40
    assert attempts > 8
    assert_same_scores(tmp_path, reference / "fold0")
    pd.testing.assert_frame_equal(history(tmp_path), history(reference), atol=1e-4)


def test_time_limit_stops_a_long_run(records, tmp_path):
    summary = tfmel.train(records, tmp_path, config="demo", epochs=10**6, early_stop=0, time_limit="9s")
    assert summary["state"] == "unfinished" and RunDirectory(tmp_path).get_fold(0).has_checkpoint()
    assert [parse_duration(text) for text in ("8h30m", "1.5h", "45M 10s")] == [30600, 5400, 2710]


def test_train_resumes_after_a_full_disk_at_any_write(tmp_path, train, monkeypatch):
    fsync, train = os.fsync, partial(train, fold=0, epochs=2, tta=1, augment="none")
    train(tmp_path / "whole")
    for allowed in count():
        budget, run = iter(range(allowed)), tmp_path / str(allowed)

        def fail_when_full(descriptor, budget=budget):
            if next(budget, None) is None:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            fsync(descriptor)

        try:
            with monkeypatch.context() as patch:
                patch.setattr(os, "fsync", fail_when_full)
                train(run)
            break
        except tfmel.UserError as error:
            assert "No space left" in str(error) and not list(run.rglob("*.partial"))
        train(run)
        assert_same_scores(run, tmp_path / "whole")
        assert len(history(run)) == len(list(run.glob("fold0/tensorboard/*"))) == 2
    assert allowed > 20


def test_train_leaves_a_finished_run_unchanged(run, train, capsys):
    before = snapshot_files(run)
    train(run)
    assert snapshot_files(run) == before and "already finished" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"seed": 1}, "seed was 42, now 1"),
        ({"lr": 0.1, "tta": 2}, "lr was .*; tta was 8, now 2"),
        ({"epochs": 2}, "epochs was 4"),
    ],
)
def test_train_rejects_a_changed_config_and_names_the_setting(run, train, change, named):
    before = snapshot_files(run)
    with pytest.raises(tfmel.UserError, match=named):
        train(run, 2, **change)
    assert snapshot_files(run) == before


def test_train_rejects_changed_records(run, source, records, train, tmp_path):
    other = tfmel.pack(source, tmp_path / "other", size=32, folds=3, seed=1)
    with pytest.raises(tfmel.UserError, match=r"the records differ"):
        tfmel.train(other, run, config="demo", set=SMALL_CONFIG)
    with pytest.raises(tfmel.UserError, match=r"external records differ"):
        train(run, external=other)


def test_train_does_not_overwrite_foreign_results(tmp_path, train):
    (tmp_path / "submission.csv").write_text("user data")
    with pytest.raises(tfmel.UserError, match=r"another (directory|--out)"):
        train(tmp_path)


def test_train_extended_by_more_epochs_matches_a_longer_run(reference, tmp_path, train):
    train(tmp_path, 0, epochs=2)
    assert train(tmp_path, 0)["folds"]["0"]["epochs"] == 4
    assert_same_scores(tmp_path, reference / "fold0")


def test_train_resumes_from_an_attached_read_only_copy(reference, tmp_path, train, monkeypatch):
    copy = tmp_path / "input/notebooks/me/last-version/runs/mine"
    train(copy, 0, epochs=2)
    train(tmp_path / "input/other/runs/mine", 1, epochs=1, seed=3)
    before = snapshot_files(copy)
    for path in [copy, *copy.rglob("*")]:
        path.chmod(0o555)
    monkeypatch.setenv("TFMEL_INPUT", str(tmp_path / "input"))
    train(tmp_path / "working/mine")
    assert_same_scores(tmp_path / "working/mine", reference)
    kept = pd.read_csv(tmp_path / "working/mine/fold0/history.csv")[:2]
    pd.testing.assert_frame_equal(kept, pd.read_csv(copy / "fold0/history.csv"))  # their times too, so not retrained
    assert snapshot_files(copy) == before


def test_train_merges_folds_trained_separately(run, tmp_path, train):
    train(tmp_path / "elsewhere", 2)
    merged = train(tmp_path / "merged", None, resume_from=[run, tmp_path / "elsewhere"])
    shutil.copytree(tmp_path / "elsewhere/fold2", run / "fold2")
    assert train(run, None) == merged and merged["state"] == "finished"
    assert len(pd.read_csv(run / "oof.csv")) == 144
    assert_same_scores(run, tmp_path / "merged", 0)


def test_train_rejects_a_fold_of_another_config(run, tmp_path, train):
    train(tmp_path / "elsewhere", 2, epochs=1, seed=3)
    with pytest.raises(tfmel.UserError, match=r"seed"):
        train(run, resume_from=tmp_path / "elsewhere")
    shutil.copytree(tmp_path / "elsewhere/fold2", run / "fold2")
    with pytest.raises(tfmel.UserError, match=r"fold0 and fold2 .* seed was 42, now 3"):
        train(run)


def test_two_processes_cannot_write_one_fold(records, run):
    with lock_directory(run / "fold2"):
        assert "Another process is training fold 2" in run_command(
            "train", *build_train_flags(records, run, 2), status=2
        )


def test_train_names_a_corrupt_checkpoint(run, train):
    (run / "fold0/state.safetensors").write_bytes(b"junk")
    with pytest.raises(tfmel.UserError, match=r"fold0/state\.safetensors"):
        train(run, epochs=5)


def test_runs_lists_the_best_first_with_the_settings_that_differ(run, tmp_path, train):
    other = train(tmp_path / "deeper/other", 0, epochs=1, seed=3)
    tfmel.runs(tmp_path, tmp_path / "runs.csv")
    table = pd.read_csv(tmp_path / "runs.csv")
    assert list(table) == ["run", "auc", "state", "folds", "seconds", "epochs", "seed"]
    aucs = {"run": json.loads((run / "summary.json").read_text())["auc"], "deeper/other": other["auc"]}
    assert list(table.run) == sorted(aucs, key=aucs.get, reverse=True)
    assert list(table.auc) == pytest.approx(sorted(aucs.values(), reverse=True))
