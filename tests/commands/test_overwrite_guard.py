"""No command replaces an input, or a file that tfmel did not write."""

import os
import shutil
import sqlite3
from contextlib import closing

import pandas as pd
import pytest
from helpers import SMALL_CONFIG, snapshot_files

import tfmel
from tfmel.cli import main
from tfmel.utils.outputs import check_outputs, write_output

USER_CONTENT = "image_name,target\nuser,1\n"


@pytest.mark.parametrize(
    ("line", "name"),
    [
        *(
            ("train --records {records} --config demo --out .", name)
            for name in (
                "report.html",
                "calibration.json",
                "config.yaml",
                "summary.json",
                "oof.csv",
                "fold1/history.csv",
            )
        ),
        *(
            ("tabular {records} --out .", name)
            for name in ("report.html", "summary.json", "validated.csv", "trained.csv", "fold0/trees.json")
        ),
        ("blend {run} {run} --out .", "validated.csv"),
        ("blend {run} {run} --out .", "reference.safetensors"),
        ("evaluate {run} {source} --out .", "report.html"),
        ("predict {run} {records} --out labels.csv", "labels.csv"),
        ("explain {run} {image} --out .", "{stem}.gradcam.jpg"),
        ("preview {records}", "preview.png"),
        ("runs {run} --out table.csv", "table.csv"),
        ("export {run} --format keras --out .", "model_card.md"),
        ("tune --records {records} --config demo --out .", "best.yaml"),
        ("demo --out .", "demo-images/train.csv"),
    ],
)
def test_command_preserves_a_user_file(line, name, source, records, reference, tmp_path, monkeypatch, capsys):
    image = next((source / "jpeg/test").iterdir())
    path = tmp_path / name.format(stem=image.stem)
    path.parent.mkdir(exist_ok=True)
    path.write_text(USER_CONTENT)
    before = snapshot_files(tmp_path)
    monkeypatch.chdir(tmp_path)
    capsys.readouterr()
    with pytest.raises(SystemExit) as raised:
        main(line.format(source=source, records=records, run=reference, image=image).split())
    error = capsys.readouterr().err
    assert raised.value.code == 2 and error.count("\n") == 1 and path.name in error
    assert snapshot_files(tmp_path) == before


def test_check_outputs_accepts_only_unchanged_outputs(tmp_path):
    path = tmp_path / "scores.csv"
    path.touch()
    check_outputs([path])
    write_output(path, b"first")
    check_outputs([path])
    path.write_bytes(b"first, annotated")
    with pytest.raises(tfmel.UserError, match="not an unchanged output"):
        check_outputs([path])
    with pytest.raises(tfmel.UserError, match="is a file"):
        check_outputs([path / "a/b.csv"])
    with pytest.raises(tfmel.UserError, match="is a directory"):
        check_outputs([tmp_path])


@pytest.mark.parametrize("link", [os.link, os.symlink])
def test_check_outputs_recognizes_an_input_through_a_link(link, tmp_path):
    write_output(tmp_path / "output.csv", b"scores")
    link(tmp_path / "output.csv", tmp_path / "input.csv")
    with pytest.raises(tfmel.UserError, match="one of the inputs"):
        check_outputs([tmp_path / "output.csv"], [tmp_path / "input.csv"])


def test_predict_replaces_its_own_output_but_not_a_discovered_table(source, records, tmp_path):
    tfmel.tabular(records, tmp_path / "run", trees=2)
    dataset = shutil.copytree(source, tmp_path / "dataset")
    for inputs in (records, dataset / "jpeg/test"):
        tfmel.predict(tmp_path / "run", inputs, dataset / "scores.csv")
    with pytest.raises(tfmel.UserError, match=r"test\.csv exists"):
        tfmel.predict(tmp_path / "run", dataset / "jpeg/test", dataset / "test.csv")
    assert (dataset / "test.csv").read_bytes() == (source / "test.csv").read_bytes()


def test_tabular_preserves_its_input_table(source, tmp_path):
    table = shutil.copy(source / "train.csv", tmp_path / "validated.csv")
    with pytest.raises(tfmel.UserError, match=r"validated\.csv"):
        tfmel.tabular(table, tmp_path)
    assert table.read_bytes() == (source / "train.csv").read_bytes()


def test_train_preserves_a_user_report_in_its_own_run(records, run):
    (run / "report.html").write_text("<title>Notes</title>")
    with pytest.raises(tfmel.UserError, match=r"report\.html exists"):
        tfmel.train(records, run, config="demo", set=SMALL_CONFIG)
    (run / "report.html").unlink()
    tfmel.report(run)
    assert tfmel.train(records, run, config="demo", fold=0, set=SMALL_CONFIG)["folds_held"] == [0, 1]


def test_tune_preserves_a_user_database(records, tmp_path):
    with closing(sqlite3.connect(tmp_path / "study.db")) as connection:
        pd.DataFrame({"patient": [1]}).to_sql("visits", connection)
    before = snapshot_files(tmp_path)
    with pytest.raises(tfmel.UserError, match=r"study\.db exists"):
        tfmel.tune(records, tmp_path, config="demo")
    assert snapshot_files(tmp_path) == before


def test_weights_preserves_a_different_file_of_the_same_name(tmp_path, monkeypatch):
    (tmp_path / "download").write_bytes(b"pretrained")
    monkeypatch.setattr("tfmel.commands.weights.fetch_weights", lambda *_: tmp_path / "download")
    (path,) = tfmel.weights("resnet18", tmp_path)
    assert tfmel.weights("resnet18", tmp_path) == [path] and path.read_bytes() == b"pretrained"
    path.write_bytes(b"fine-tuned")
    with pytest.raises(tfmel.UserError, match="exists"):
        tfmel.weights("resnet18", tmp_path)


def test_pack_preserves_an_index_that_is_an_input_or_was_edited(source, records, tmp_path):
    index_path = shutil.copytree(records, tmp_path / "records") / "index.csv"
    with pytest.raises(tfmel.UserError, match="one of the inputs"):
        tfmel.pack(source, index_path.parent, labels=index_path, size=16)
    index_path.write_text(edited := index_path.read_text().replace("female", "male", 1))
    with pytest.raises(tfmel.UserError, match="not an unchanged output"):
        tfmel.pack(source, index_path.parent, size=16)
    assert index_path.read_text() == edited


def test_report_preserves_a_user_page(run):
    (run / "report.html").write_text(USER_CONTENT)
    for out in (None, run / "report.html"):
        with pytest.raises(tfmel.UserError, match=r"report\.html exists"):
            tfmel.report(run, out=out)
    assert (run / "report.html").read_text() == USER_CONTENT
