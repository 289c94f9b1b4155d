"""`evaluate` and `report` on a study with its own task, clinics and locked test set. Trees stand in for a network."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics

import tfmel
from tfmel.artifacts.results import open_results
from tfmel.datasets.synthetic import generate_dataset
from tfmel.ensembling.run_rules import estimate_fold_mean, fit_run_rules
from tfmel.reporting.findings import Findings
from tfmel.reporting.scored_set import build_run_set
from tfmel.reporting.tables import build_tables


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    root, classes = tmp_path_factory.mktemp("study"), ("nevus", "melanoma", "bcc")
    source = generate_dataset(root / "source", 200, 8, size=32, classes=classes, clinical_columns=True)
    tfmel.pack(source, root / "records", size=16, task="malignancy", test_fraction=0.3, fold_column="clinic")
    tfmel.pack(source, root / "multiclass", size=16, task="multiclass", test_fraction=0.3, folds=2)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("tfmel.reporting.page.write_report", lambda results: None)
        for name in ("records", "multiclass"):
            tfmel.tabular(root / name, root / f"{name}-run", trees=8, gamma=0, metadata_columns=["diameter_mm"])
    return root


@pytest.fixture
def skip_report(monkeypatch):
    monkeypatch.setattr("tfmel.reporting.page.write_report", lambda results: None)


def test_evaluate_scores_exactly_the_locked_set_with_the_thresholds_of_the_run(study, tmp_path):
    tfmel.evaluate(study / "records-run", study / "records", tmp_path)
    index, oof = pd.read_csv(study / "records/index.csv"), pd.read_csv(tmp_path / "oof.csv")
    assert list(oof.image_name) == list(index.image_name[index.split == "locked"])
    rules, stored = (
        fit_run_rules(open_results(study / "records-run")),
        json.loads((tmp_path / "metrics.json").read_text()),
    )
    expected = metrics.recall_score(oof.target, oof.pred >= rules.find_threshold(0.9) - 1e-12)
    assert stored["sensitivity"]["value"] == pytest.approx(expected)
    expected = metrics.brier_score_loss(oof.target, rules.calibrate(oof.pred.to_numpy()))
    assert pd.read_csv(tmp_path / "tables/calibration.csv").brier[1] == pytest.approx(expected)
    assert pd.read_csv(tmp_path / "tables/flow.csv").images.tolist() == [208, 8, 200 - len(oof), len(oof)]
    cohort = pd.read_csv(tmp_path / "tables/cohort.csv").set_index(["split", "class"]).images
    assert cohort["Locked test", "malignant"] == oof.target.sum() and cohort["Development", "all"] == 200 - len(oof)
    text = "".join(
        path.read_text() for path in tmp_path.rglob("*") if path.suffix in (".html", ".csv", ".json", ".svg")
    )
    assert "locked test set" in text and "CANARY" not in text and "melanoma" not in text.replace(str(study), "")

    patients = Findings(build_run_set(open_results(tmp_path)).aggregate("patient"))
    assert patients.overall["count"] == index.patient_id[index.split == "locked"].nunique()
    assert patients.primary_point.threshold > rules.find_threshold(0.9)  # a patient has the highest of several scores


def test_evaluate_scores_a_multiclass_run_and_refuses_another_task(study, tmp_path, skip_report):
    summary = tfmel.evaluate(study / "multiclass-run", study / "multiclass", tmp_path / "locked")
    oof = pd.read_csv(tmp_path / "locked/oof.csv")
    assert summary["balanced_accuracy"] == pytest.approx(metrics.balanced_accuracy_score(oof.target, oof.pred))
    tables = build_tables(Findings(build_run_set(open_results(tmp_path / "locked"))), None)
    np.testing.assert_array_equal(
        tables["confusion_matrix"].iloc[:, 1:], metrics.confusion_matrix(oof.target, oof.pred)
    )
    assert tfmel.evaluate(study / "multiclass-run", study / "source", tmp_path / "source")["auc"] == summary["auc"]
    with pytest.raises(tfmel.UserError, match="has the task multiclass"):
        tfmel.evaluate(study / "records-run", study / "multiclass", tmp_path / "other")


def test_report_names_the_folds_and_reads_columns_from_the_records(study, tmp_path):
    index, results = (
        pd.read_csv(study / "records/index.csv").query("split == 'train'"),
        open_results(study / "records-run"),
    )
    assert list(build_run_set(results).subgroups["Fold"]) == list(index.clinic)
    assert list(build_run_set(results, ["Skin type"]).subgroups["Skin type"]) == list(index.skin_type)
    results.summary["data"]["records"] = str(tmp_path / "moved")
    with pytest.raises(tfmel.UserError, match=r"which is gone.*--records"):
        build_run_set(results, ["skin_type"])
    for records in (study / "records", index[["image_name", "skin_type"]][::-1]):
        assert list(build_run_set(results, ["skin_type"], records).subgroups["skin_type"]) == list(index.skin_type)


def test_blend_takes_the_fold_disagreement_of_its_members(reference, tmp_path, skip_report):
    tfmel.blend([reference, shutil.copytree(reference, tmp_path / "copy")], tmp_path / "blend")
    member, blend = (estimate_fold_mean(open_results(path)) for path in (reference, tmp_path / "blend"))
    np.testing.assert_allclose(blend.smoothed, member.smoothed)
    np.testing.assert_allclose(blend.variances, member.variances / 2, rtol=0.1)
    assert member.variances.min() > 0


def test_runs_sorts_by_the_metric_for_any_task(study):
    table = tfmel.runs(study, metric="brier").set_index("run")
    oof = pd.read_csv(study / "records-run/oof.csv")
    assert table.brier["records-run"] == pytest.approx(metrics.brier_score_loss(oof.target, oof.pred))
    assert table.brier.is_monotonic_increasing and set(table.task) == {"malignancy", "multiclass"}
