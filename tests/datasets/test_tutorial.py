"""Runs docs/study.md as it is written, and checks what the page says of the results."""

import json
import re
import shlex
import zlib
from contextlib import chdir, suppress
from pathlib import Path

import pandas as pd
import pytest
from helpers import ROOT
from sklearn.metrics import roc_auc_score

import tfmel
from tfmel.cli import cli

BLOCK_PATTERN = re.compile(r"^```(\w+)\n(.*?)^```", re.DOTALL | re.MULTILINE)


def run_command_line(line):
    program, *arguments = shlex.split(line)
    assert program == "tfmel"
    cli.main(arguments, standalone_mode=False)


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    directory = tmp_path_factory.mktemp("tutorial")
    with chdir(directory), pytest.MonkeyPatch.context() as patch:
        # A report takes seconds. Those of the evaluation and the paper are written, and one test writes a run's.
        patch.setattr("tfmel.commands.tabular.report_results", lambda run, message: None)
        for language, code in BLOCK_PATTERN.findall((ROOT / "docs/study.md").read_text()):
            if language == "python":
                exec(code, {})
            elif language == "console":
                command, message = code.removeprefix("$ ").splitlines()
                with pytest.raises(tfmel.UserError, match=re.escape(message)):
                    run_command_line(command)
            else:
                for line in code.replace("\\\n", "").splitlines():
                    run_command_line(line)
    return directory


def read_all_bytes(path):
    """Return the content of `path`, with any compressed streams of a PDF."""
    content = path.read_bytes()
    for stream in re.findall(rb"stream\n(.*?)endstream", content, re.DOTALL) if path.suffix == ".pdf" else ():
        with suppress(zlib.error):
            content += zlib.decompress(stream)
    return content


def list_files_containing(directory, texts):
    pattern = re.compile("|".join(map(re.escape, texts)).encode())
    return [path for path in directory.rglob("*") if path.is_file() and pattern.search(read_all_bytes(path))]


def test_tutorial_scores_exactly_the_locked_clinic(study):
    table, scores = pd.read_csv(study / "study/train.csv").set_index("image_name"), pd.read_csv(study / "test/oof.csv")
    locked = table[table.clinic == "West"]
    assert sorted(scores.image_name) == sorted(locked.index)
    expected_auc = roc_auc_score(locked.diagnosis[scores.image_name].isin(["melanoma", "bcc"]), scores.pred)
    assert json.loads((study / "paper/metrics.json").read_text())["auc"]["value"] == pytest.approx(expected_auc)
    assert expected_auc > 0.75
    assert not list_files_containing(study / "runs", [*locked.index, *(locked.patient_id + ",")])
    assert not (study / "runs/leaky").exists()


def test_tutorial_names_its_classes_and_clinics(study):
    for run in ("images", "columns", "stack"):
        data = json.loads((study / "runs" / run / "summary.json").read_text())["data"]
        assert data["fold_names"] == {"0": "North", "1": "South"} and data["task"]["name"] == "malignancy"
    assert "North" in tfmel.report(study / "runs/images", out=study / "images.html").read_text()
    assert not list_files_containing(study / "paper", ["melanoma", "Melanoma"])
    assert {path.suffix for path in (study / "paper").glob("*/*.*") if path.name[0] != "."} == {".csv", ".svg", ".pdf"}


def test_stacked_run_predicts_from_images_and_its_table(study, tmp_path):
    images = sorted((study / "study/jpeg/train").iterdir())[:6]
    table = pd.read_csv(study / "study/train.csv")
    table.assign(diameter_mm=table.diameter_mm * 3).to_csv(tmp_path / "larger.csv", index=False)
    scores, larger = (
        tfmel.predict(study / "runs/stack", [*images, path]).target
        for path in (study / "study/train.csv", tmp_path / "larger.csv")
    )
    assert (larger > scores).all()


def test_unrequested_columns_stay_out_of_every_output(study):
    for run in ("stack", "columns"):
        tfmel.export(study / "runs" / run, study / "exports" / run, format="onnx")
    paths = list_files_containing(study, ["CANARY", "breslow_mm"])
    assert {path.relative_to(study) for path in paths} == {Path("study/train.csv"), Path("records/index.csv")}
    assert not list_files_containing(study / "exports", ["made0_"]) + list_files_containing(
        study / "paper", ["_patient"]
    )
