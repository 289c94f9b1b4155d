"""A damaged file in a run is reported, and never changes a score."""

import json
import shutil

import numpy as np
import pytest
from helpers import ROOT, SMALL_CONFIG, snapshot_files

import tfmel
from tfmel.artifacts.fold import FOLD_FILES
from tfmel.artifacts.results import open_results
from tfmel.artifacts.run import RunDirectory
from tfmel.utils.arrays import read_arrays, write_arrays


def drop_last_rows(path):
    path.write_text("".join(path.read_text().splitlines(keepends=True)[:-2]))


def zero_block(path):
    content = path.read_bytes()
    path.write_bytes(content[:-512] + bytes(256) + content[-256:])


def test_train_rejects_a_truncated_fold_submission(records, run):
    drop_last_rows(run / "fold0/submission.csv")
    before = snapshot_files(run)
    with pytest.raises(tfmel.UserError, match=r"fold0/submission\.csv is damaged"):
        tfmel.train(records, run, config="demo", fold=0, set=SMALL_CONFIG)
    assert snapshot_files(run) == before and tfmel.runs(run).state.tolist() == ["damaged"]


@pytest.mark.parametrize("name", ["oof.csv", "submission.csv", "validated.csv"])
def test_open_results_detects_one_changed_digit(name, run):
    path = run / "fold1" / name
    content = path.read_bytes()
    path.write_bytes(content[:-2] + (b"1" if content[-2:-1] != b"1" else b"2") + b"\n")
    with pytest.raises(tfmel.UserError, match=f"fold1/{name} is damaged"):
        open_results(run)


def test_predict_rejects_zeroed_or_swapped_weights(records, run, reuse_models):
    zero_block(path := run / "fold0/weights.safetensors")
    with pytest.raises(tfmel.UserError, match=r"fold0/weights\.safetensors is damaged"):
        tfmel.predict(run, records)
    shutil.copy(run / "fold1/weights.safetensors", path)
    with pytest.raises(tfmel.UserError, match=r"fold0/weights\.safetensors is damaged"):
        tfmel.predict(run, records)


def test_import_folds_rejects_a_damaged_source(run, tmp_path):
    drop_last_rows(run / "fold0/trained.csv")
    with pytest.raises(tfmel.UserError, match=r"run/fold0/trained\.csv is damaged"):
        RunDirectory(tmp_path / "copy").import_folds(RunDirectory(run))


def test_read_arrays_detects_any_changed_byte_of_data(tmp_path):
    arrays = {"kernel": np.arange(6, dtype="float32").reshape(2, 3).T, "step": np.int64(3), "empty": np.zeros((0, 2))}
    write_arrays(path := tmp_path / "state.safetensors", arrays, {"epoch": 7})
    np.testing.assert_equal(read_arrays(path), (arrays, {"epoch": 7}))
    content = path.read_bytes()
    for index in (content.index(b": 7") + 2, *range(len(content) - 32, len(content))):
        path.write_bytes(content[:index] + bytes([content[index] ^ 1]) + content[index + 1 :])
        with pytest.raises(tfmel.UserError, match="damaged"):
            read_arrays(path)


def test_tabular_run_detects_damage_and_is_repaired_by_its_command(records, tmp_path):
    tfmel.tabular(records, tmp_path, trees=2)
    for name in ("submission.csv", "fold1/trees.json"):
        content = (tmp_path / name).read_bytes()
        (tmp_path / name).write_bytes(content[:100])
        with pytest.raises(tfmel.UserError, match=f"{name} is missing, or differs"):
            tfmel.predict(tmp_path, records)
        tfmel.tabular(records, tmp_path, trees=2)
        assert (tmp_path / name).read_bytes() == content


def test_stored_run_without_checksums_detects_truncation(tmp_path):
    shutil.unpack_archive(ROOT / "tests/formats/format1.zip", tmp_path)
    drop_last_rows(tmp_path / "run/fold0/submission.csv")
    with pytest.raises(tfmel.UserError, match="expected 4 complete rows"):
        open_results(tmp_path / "run")
    drop_last_rows(tmp_path / "tabular/submission.csv")
    with pytest.raises(tfmel.UserError, match="should have 4 rows"):
        open_results(tmp_path / "tabular")


def test_fold_files_lists_everything_that_a_fold_writes(reference):
    names = {path.name for path in (reference / "fold0").glob("[!.]*") if path.is_file()}
    assert names - set(FOLD_FILES) == {"fold.json"}


@pytest.mark.parametrize(
    "content",
    ["", "{}", "[]", "null", '{"format": "1"}', '{"fold": 0', "\0" * 9, pytest.param("[" * 10**5, id="nested")],
)
def test_read_manifest_reports_a_damaged_file(content, run):
    (run / "fold0/fold.json").write_text(content)
    with pytest.raises(tfmel.UserError, match=r"fold0/fold\.json is damaged.*delete"):
        open_results(run)
    assert tfmel.runs(run).state.tolist() == ["damaged"]


@pytest.mark.parametrize("key", ["fold", "recipe", "data", "odds_ratio", "images", "result"])
def test_read_manifest_reports_a_missing_or_invalid_key(key, run):
    stored = json.loads((path := run / "fold0/fold.json").read_text())
    for damaged in (stored | {key: "x"}, {name: value for name, value in stored.items() if name != key}):
        path.write_text(json.dumps(damaged))
        with pytest.raises(tfmel.UserError, match=rf"damaged \({key}"):
            open_results(run)
