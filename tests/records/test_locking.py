"""Replacing records while a command reads them."""

import shutil

import pytest
from helpers import SMALL_CONFIG, snapshot_files

import tfmel
from tfmel.records.locking import lock_for_packing, lock_for_reading


@pytest.fixture
def records_copy(records, tmp_path):
    return shutil.copytree(records, tmp_path / "records")


def test_pack_refuses_to_replace_the_records_of_a_running_train(source, records_copy, tmp_path, monkeypatch):
    before = snapshot_files(records_copy)
    monkeypatch.setattr("tfmel.commands.train.run_training", lambda *_: tfmel.pack(source, records_copy, size=16))
    with pytest.raises(tfmel.UserError, match="Another command is reading"):
        tfmel.train(records_copy, tmp_path / "run", config="demo")
    assert snapshot_files(records_copy) == before
    tfmel.pack(source, records_copy, size=16)


def test_readers_share_the_lock_and_exclude_packing(records_copy):
    with lock_for_reading([records_copy]), lock_for_reading([records_copy]):
        pass
    with lock_for_packing(records_copy), pytest.raises(tfmel.UserError, match="is replacing"):
        tfmel.preview(records_copy, records_copy / "preview.png")


def test_train_reports_records_that_were_deleted_under_it(records_copy, tmp_path, monkeypatch, reuse_models):
    monkeypatch.setattr("tfmel.training.cross_validator.log_fold_start", lambda *_: shutil.rmtree(records_copy))
    with pytest.raises(tfmel.UserError, match="deleted or replaced while in use"):
        tfmel.train(records_copy, tmp_path / "run", config="demo", fold=0, set=SMALL_CONFIG)
