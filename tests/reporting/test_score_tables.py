"""Reports on tables of labels and scores, against scikit-learn."""

import json
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, softmax
from sklearn import metrics

import tfmel
from tfmel.reporting.comparison import compare_sets
from tfmel.reporting.findings import Findings
from tfmel.reporting.methods import describe_methods
from tfmel.reporting.score_tables import TableOptions, read_table_set
from tfmel.reporting.subgroups import label_values

CLASSES = ["=1+1", "_$x^$", "<b>naevus</b>"]


@pytest.fixture
def table():
    rng, lesions = np.random.default_rng(0), np.arange(360) // 2
    targets = (rng.random(180) < 0.25).astype(int)[lesions]
    return pd.DataFrame(
        {
            "image_name": [f"image{index}" for index in range(360)],
            "patient_id": lesions // 3,
            "lesion_id": lesions % 3,  # restarts for each patient
            "clinic": np.array(["North", "=South"])[lesions // 3 % 2],
            "notes": "CANARY",
            "target": targets,
            "pred": expit(rng.normal(2 * targets - 2, 1.3)).round(3),
        }
    )


@pytest.fixture
def multiclass_table(table):
    rng = np.random.default_rng(0)
    targets = rng.choice(3, 180, p=[0.6, 0.25, 0.15]).repeat(2)
    scores = softmax(np.eye(3)[targets] + rng.normal(size=(360, 3)), axis=1)
    columns = {f"pred_{name}": column for name, column in zip(CLASSES, scores.T, strict=True)}
    return table.drop(columns="pred").assign(target=np.array(CLASSES)[targets], **columns)


def compute_reference_metrics(rows, threshold):
    flags = rows.pred >= threshold
    return {
        "auc": metrics.roc_auc_score(rows.target, rows.pred),
        "pauc": 0.02 + 0.18 * (2 * metrics.roc_auc_score(1 - rows.target, -rows.pred, max_fpr=0.2) - 1),
        "average_precision": metrics.average_precision_score(rows.target, rows.pred),
        "brier": metrics.brier_score_loss(rows.target, rows.pred),
        "sensitivity": metrics.recall_score(rows.target, flags),
        "specificity": metrics.recall_score(rows.target, flags, pos_label=0),
        "ppv": metrics.precision_score(rows.target, flags),
        "npv": metrics.precision_score(rows.target, flags, pos_label=0),
    }


def compute_metrics(source, threshold=0.2, unit="image", **options):
    findings = Findings(read_table_set(source, TableOptions(**options)).aggregate(unit), threshold)
    return {name: estimate.value for name, estimate in findings.metrics.items()}


def test_report_writes_the_files_of_a_paper_and_replaces_them(table, multiclass_table, tmp_path):
    table.loc[0, "pred"], table.loc[1:2, "target"] = np.nan, np.nan
    page, rows = tfmel.report(table, out=tmp_path, by="clinic", threshold=0.2), table.dropna()
    stored = json.loads((tmp_path / "metrics.json").read_text())
    assert {name: entry["value"] for name, entry in stored.items()} == pytest.approx(
        compute_reference_metrics(rows, 0.2)
    )
    assert all(entry["low"] < entry["value"] < entry["high"] for entry in stored.values())
    tables = {path.stem: pd.read_csv(path) for path in tmp_path.glob("tables/*.csv")}
    cells = tables["thresholds"].loc[0, ["tn", "fp", "fn", "tp"]].tolist()
    assert cells == metrics.confusion_matrix(rows.target, rows.pred >= 0.2).ravel().tolist()
    south = tables["subgroups"].set_index("value").loc["'=South"]
    assert south[list(stored)].to_dict() == pytest.approx(compute_reference_metrics(rows[rows.clinic == "=South"], 0.2))
    assert tables["flow"].images.tolist() == [360, 2, 1, 357]
    assert tables["cohort"].loc[0, ["images", "patients", "lesions"]].tolist() == [357, 60, 179]
    for name in ("roc", "precision_recall", "calibration", "decision_curve", "flow"):
        assert (tmp_path / f"figures/{name}.pdf").read_bytes().startswith(b"%PDF")
    text = "".join(path.read_text() for path in (page, *tmp_path.glob("*/*.csv"), *tmp_path.glob("*/*.svg")))
    assert "CANARY" not in text and "melanoma" not in text.lower()

    assert "<b>naevus" not in tfmel.report(multiclass_table, out=tmp_path).read_text()
    assert not (tmp_path / "tables/thresholds.csv").exists() and not (tmp_path / "figures/decision_curve.pdf").exists()
    targets, scores = multiclass_table.target.map(CLASSES.index), multiclass_table.filter(like="pred_").to_numpy()
    stored = json.loads((tmp_path / "metrics.json").read_text())
    assert stored["macro_auc"]["value"] == pytest.approx(metrics.roc_auc_score(targets, scores, multi_class="ovr"))
    expected = metrics.balanced_accuracy_score(targets, scores.argmax(1))
    assert stored["balanced_accuracy"]["value"] == pytest.approx(expected)
    matrix = pd.read_csv(tmp_path / "tables/confusion_matrix.csv", index_col=0)
    np.testing.assert_array_equal(matrix, metrics.confusion_matrix(targets, scores.argmax(1)))
    expected = metrics.precision_score(targets, scores.argmax(1), average=None)
    np.testing.assert_allclose(pd.read_csv(tmp_path / "tables/classes.csv").ppv, expected)
    assert set(CLASSES) <= {
        text.strip() for text in ElementTree.parse(tmp_path / "figures/roc.svg").getroot().itertext()
    }


def test_units_average_a_lesion_and_take_the_highest_of_a_patient(table):
    lesions = table.groupby(["patient_id", "lesion_id"])[["target", "pred"]].mean()
    assert compute_metrics(table, 0.2001, "lesion") == pytest.approx(compute_reference_metrics(lesions, 0.2001))
    patients = lesions.groupby("patient_id").max()
    assert compute_metrics(table, 0.4001, "patient") == pytest.approx(compute_reference_metrics(patients, 0.4001))


def test_intervals_resample_the_patients_of_a_table(table):
    repeated = pd.concat([table] * 4).drop(columns="image_name")
    grouped, ungrouped = (
        Findings(read_table_set(rows, TableOptions())) for rows in (repeated, repeated[["target", "pred"]])
    )
    assert np.ptp(grouped.metrics["auc"]) > 1.6 * np.ptp(ungrouped.metrics["auc"])
    assert "resamples of patients" in describe_methods(grouped) and "resamples of images" in describe_methods(ungrouped)


@pytest.mark.parametrize(
    ("labels", "options", "positive_class"),
    [
        (("no", "Yes"), {}, "positive"),
        ((-1, 1), {}, "positive"),
        (("Benign", "malignant"), {}, "malignant"),
        (("nevus", "melanoma"), {}, "melanoma"),
        (("nevus", "BCC"), {"positive": ("bcc",)}, "BCC"),
        ((1, 2), {"positive": ("2",)}, "positive"),
    ],
)
def test_read_table_set_reads_labels_and_spreadsheet_numbers(labels, options, positive_class, table, tmp_path):
    columns = {"Y true": np.array(labels)[table.target], "y_pred": (table.pred > 0.5) * 1}
    columns["Probability"] = (100 * table.pred).map("{:.1f} %".format).str.replace(".", ",")
    (path := tmp_path / "scores.csv").write_text("Study 1\n\n" + pd.DataFrame(columns).to_csv(sep=";", index=False))
    scored = read_table_set(path, TableOptions(**options))
    assert scored.task.positive_class == positive_class and list(scored.targets) == list(table.target)
    np.testing.assert_allclose(scored.scores, table.pred)


def test_scores_that_are_not_probabilities_have_no_brier_score(table, tmp_path):
    assert (
        "not probabilities" in tfmel.report(table.assign(pred=table.pred * 10 - 1), out=tmp_path / "a.html").read_text()
    )
    actual = compute_metrics(table.assign(pred=table.pred * 10 - 1))
    assert np.isnan(actual["brier"]) and actual["auc"] == pytest.approx(metrics.roc_auc_score(table.target, table.pred))


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        ({"target": [2, 1] * 180}, {}, "name the positive ones with --positive"),
        ({"target": 0}, {}, "needs two classes"),
        ({"pred": ["high", *[0.5] * 359]}, {}, "'high', on line 2"),
        ({"score": 0.25}, {}, r"several columns of scores \(pred, score\)"),
        ({"image_name": "same"}, {}, "repeats the image 'same'"),
        ({}, {"by": "ward"}, "no column 'ward'. Give --by one of image_name"),
        ({}, {"score_column": "model"}, "no column 'model'"),
        ({}, {"positive": "3"}, "no label '3'"),
        ({}, {"threshold": 20}, "--threshold must be"),
        ({}, {"unit": "ward"}, "--unit must be"),
        ({"lesion_id": ""}, {"unit": "lesion"}, "--lesion-column"),
    ],
)
def test_report_refuses_ambiguous_tables_and_writes_nothing(columns, options, message, table, tmp_path):
    with pytest.raises(tfmel.UserError, match=message):
        tfmel.report(table.assign(**columns), out=tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


def test_report_preserves_its_input(table, tmp_path):
    (tmp_path / "tables").mkdir()
    table.to_csv(path := tmp_path / "tables/metrics.csv")
    with pytest.raises(tfmel.UserError, match="one of the inputs"):
        tfmel.report(path, out=tmp_path)


def test_compare_sets_joins_by_name_and_class(multiclass_table):
    shuffled = multiclass_table.iloc[:19:-1, ::-1]
    sets = [read_table_set(rows, TableOptions()) for rows in (multiclass_table, shuffled)]
    assert compare_sets(*sets, "lesion")["verdict"].endswith("(+0.0000 to +0.0000) on 170 shared lesions")
    with pytest.raises(tfmel.UserError, match="different labels"):
        compare_sets(
            sets[0], read_table_set(shuffled.assign(target=shuffled.target.to_numpy()[::-1]), TableOptions()), "image"
        )


def test_label_values_unifies_spellings_and_bands_measurements():
    assert list(label_values(np.array(["North", "north", "North", "N/A", "none"]))) == [
        *["North"] * 3,
        "not given",
        "none",
    ]
    counts = label_values(np.array([*map(str, range(1, 102)), ""])).value_counts().to_dict()
    assert counts == {"up to 26": 26, "over 26 to 51": 25, "over 51 to 76": 25, "over 76": 25, "not given": 1}
