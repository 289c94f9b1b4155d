"""Records and runs that released versions stored, from generated images, still open completely."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from helpers import ROOT, assert_same_scores, read_scores

import tfmel
from tfmel.artifacts.run import RunDirectory
from tfmel.config.loading import load_config
from tfmel.training.teachers import Teacher

ARCHIVES = ROOT / "tests/formats"


def test_stored_records_and_runs_predict_report_and_resume(tmp_path):
    shutil.unpack_archive(ARCHIVES / "format1.zip", tmp_path)
    records, run = tmp_path / "records", tmp_path / "run"
    assert sorted(tfmel.runs(tmp_path).state) == ["finished", "finished", "unfinished"]
    for name in ("run", "tabular", "blend"):
        stored = read_scores(tmp_path / name / "submission.csv")
        np.testing.assert_allclose(tfmel.predict(tmp_path / name, records).target, stored, atol=1e-4)
    assert "data:image/jpeg" in tfmel.report(run).read_text()

    assert tfmel.train(records, run, config=run / "config.yaml")["state"] == "finished"
    uninterrupted = read_scores(tmp_path / "uninterrupted.csv")
    np.testing.assert_allclose(read_scores(run / "oof.csv")[uninterrupted.index], uninterrupted, atol=2e-3)


def test_teacher_identity_survives_rewriting_a_stored_manifest(tmp_path):
    shutil.unpack_archive(ARCHIVES / "format1.zip", tmp_path)
    directory, expected_identity = (
        RunDirectory(tmp_path / "run").get_fold(0),
        "331d21d3a802eaba",
    )  # computed by tfmel 0.1.0
    stored = directory.read_manifest()
    shutil.rmtree(tmp_path / "run/fold1")
    for config_values, is_same in [
        (stored.config_values, True),
        (stored.config.model_dump(), True),
        (stored.config_values | {"members": 2}, False),
    ]:
        directory.write_manifest(replace(stored, config_values=config_values))
        assert (Teacher(tmp_path / "run", "pseudo_labels").compute_identity() == expected_identity) == is_same


@pytest.fixture
def metadata_archive(tmp_path):
    """Records, and a finished, an interrupted, a tabular and a blended run with metadata, written by tfmel 0.2.0."""
    shutil.unpack_archive(ARCHIVES / "format1-metadata.tar.xz", tmp_path, filter="data")
    return tmp_path


@pytest.mark.parametrize("name", ["finished", "interrupted", "tabular", "blend"])
def test_stored_metadata_run_predicts_and_reports(name, metadata_archive, reuse_models):
    run = metadata_archive / name
    expected_auc = json.loads((run / "summary.json").read_text())["auc"]
    predictions = tfmel.predict(run, metadata_archive / "records")
    np.testing.assert_allclose(predictions.target, read_scores(run / "submission.csv"), atol=1e-4)
    assert tfmel.runs(run).auc.tolist() == [pytest.approx(expected_auc)]
    assert f"{expected_auc:.3f}" in tfmel.report(run).read_text()


def test_stored_metadata_run_resumes(metadata_archive, reuse_models):
    run = metadata_archive / "interrupted"
    assert tfmel.train(metadata_archive / "records", run, config=run / "config.yaml")["state"] == "finished"
    assert_same_scores(run, metadata_archive / "finished", 2e-3)


def test_stored_metadata_run_keeps_its_extras_under_its_original_command(metadata_archive, reuse_models):
    records, run = metadata_archive / "records", metadata_archive / "interrupted"
    overrides = {"epochs": 3, "freeze_epochs": 1, "batch_size": 8, "tta": 2, "augment": "crop", "metadata": True}
    identity = Teacher(run, "weights").compute_identity()
    with pytest.raises(tfmel.UserError, match="metadata_extras was"):
        tfmel.train(records, run, config="demo", set=overrides, metadata_extras="none")
    assert load_config(run / "config.yaml").metadata_extras == ("file_size", "patient_images")

    shutil.rmtree(run / "fold1")  # so that a fold is initialized, and not only resumed
    for _ in range(2):
        assert tfmel.train(records, run, config="demo", set=overrides)["state"] == "finished"
    weights, expected = (RunDirectory(path).get_fold(1).read_best_weights() for path in (run, run.parent / "finished"))
    np.testing.assert_allclose(weights["metadata.scale"], expected["metadata.scale"])
    shutil.rmtree(run / "fold0")
    assert Teacher(run, "weights").compute_identity() == identity


def test_evaluate_excludes_the_validation_images_of_a_stored_run(metadata_archive):
    with pytest.raises(tfmel.UserError, match="has 0 labelled images"):
        tfmel.evaluate(metadata_archive / "interrupted", metadata_archive / "records", metadata_archive / "evaluation")


def test_tabular_repeats_into_its_stored_run(metadata_archive):
    run = metadata_archive / "tabular"
    expected = read_scores(run / "oof.csv")
    tfmel.tabular(metadata_archive / "records", run, config=shutil.copy(run / "config.yaml", metadata_archive))
    np.testing.assert_allclose(read_scores(run / "oof.csv"), expected, atol=1e-6)


def test_format2_multiclass_study_predicts_evaluates_and_resumes(tmp_path):
    """Multiclass records with named folds and a locked test set, and runs with `metadata_columns`, AdamW and EMA."""
    shutil.unpack_archive(ARCHIVES / "format2.tar.xz", tmp_path, filter="data")
    records, run = tmp_path / "records", tmp_path / "interrupted"
    for name in ("finished", "tabular", "blend"):
        stored = pd.read_csv(tmp_path / name / "submission.csv")
        pd.testing.assert_frame_equal(tfmel.predict(tmp_path / name, records), stored, check_dtype=False, atol=1e-4)
    assert tfmel.predict(tmp_path / "finished", records, details=True).ood_score.notna().all()
    assert tfmel.evaluate(tmp_path / "blend", records, tmp_path / "evaluation")["data"]["images"] == 24
    tfmel.train(records, run, config=run / "config.yaml", fold=0)
    actual, expected = (
        pd.read_csv(path / "fold0/oof.csv").filter(like="pred_") for path in (run, tmp_path / "finished")
    )
    np.testing.assert_allclose(actual, expected, atol=2e-3)
