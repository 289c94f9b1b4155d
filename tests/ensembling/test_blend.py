"""The tabular model, blending, and predicting from both."""

import shutil

import numpy as np
import pandas as pd
import pytest
from helpers import read_image_index, read_scores, snapshot_files, start_python, wait_for_output
from scipy.special import expit, logit
from scipy.stats import rankdata
from sklearn.metrics import roc_auc_score

import tfmel


@pytest.fixture(autouse=True)
def disable_reports(monkeypatch):
    monkeypatch.setattr("tfmel.reporting.page.write_report", lambda results: None)


def write_models(directory, signals, count=600, seed=0):
    """Out-of-fold and submission files in shuffled row orders. Returns the paths, labels and scores."""
    rng, targets, paths, columns = np.random.default_rng(seed), (np.arange(count) % 7 == 0).astype(int), [], []
    for number, signal in enumerate(signals):
        columns.append(expit(signal * targets + rng.normal(-2, 1, count)))
        oof = pd.DataFrame({"image_name": [f"{k:04d}" for k in range(count)], "target": targets, "pred": columns[-1]})
        paths.append(directory / f"oof_{number}.csv")
        oof.assign(fold=np.arange(count) % 5).sample(frac=1, random_state=number).to_csv(paths[-1], index=False)
        test = pd.DataFrame({"image_name": "t" + oof.image_name, "target": oof.pred})
        test.sample(frac=1, random_state=9 + number).to_csv(directory / f"submission_{number}.csv", index=False)
    return paths, targets, np.stack(columns, 1)


def test_blend_averages_logits_and_ranks_by_image_name(tmp_path):
    paths, targets, columns = write_models(tmp_path, [1, 1.5, 2])
    ranks = (rankdata(columns, axis=0) - 0.5) / len(targets)
    for method, expected in (("logits", expit(logit(columns).mean(1))), ("ranks", ranks.mean(1))):
        summary = tfmel.blend(paths, tmp_path / method, method=method)
        assert summary["auc"] == pytest.approx(roc_auc_score(targets, expected), abs=1e-4)
        for name in ("oof.csv", "submission.csv"):
            np.testing.assert_allclose(read_scores(tmp_path / method / name).sort_index(), expected)
    assert list(read_scores(tmp_path / "ranks/submission.csv").index) == list(
        read_scores(tmp_path / "submission_0.csv").index
    )


def test_blend_weights_favour_better_model(tmp_path):
    paths, targets, columns = write_models(tmp_path, [0.5, 2], count=5000)
    best = max(range(1, 10), key=lambda tenths: roc_auc_score(targets, columns @ [tenths, 10 - tenths])) / 10
    assert tfmel.blend(paths, tmp_path / "grid", method="grid")["members"][0]["weight"] == pytest.approx(best)
    assert tfmel.blend(paths, tmp_path / "fit", method="fitted")["members"][0]["weight"] == pytest.approx(0.2, abs=0.05)


def test_blend_fitted_auc_stays_at_chance_on_noise(tmp_path):
    paths, targets, columns = write_models(tmp_path, [0] * 40, count=280)
    summary = tfmel.blend(paths, tmp_path / "run", method="fitted")
    in_sample_auc = roc_auc_score(targets, logit(columns) @ [member["weight"] for member in summary["members"]])
    assert summary["auc"] < 0.6 and in_sample_auc > summary["auc"] + 0.1


def test_blend_reads_spreadsheet_csv(tmp_path):
    paths, _, _ = write_models(tmp_path, [1, 2])
    clean = tfmel.blend(paths, tmp_path / "clean")["auc"]
    table = pd.read_csv(paths[1], dtype={"image_name": str}).rename(columns=str.upper)
    for number, names in enumerate((table.IMAGE_NAME + ".jpg", table.IMAGE_NAME.astype(int))):
        text = table.assign(IMAGE_NAME=names).to_csv(sep=";", decimal=",", index=False)
        paths[1].write_text(f"\ufeffMy model\n\n{text};;;\n")
        assert tfmel.blend(paths, tmp_path / str(number))["auc"] == clean


def test_blend_skips_summary_rows(tmp_path):
    paths, _, _ = write_models(tmp_path, [1, 2])
    for index, path in enumerate(paths):
        path.write_text(path.read_text() + "Total,86,120.5,\n")
        with (tmp_path / f"submission_{index}.csv").open("a") as file:
            file.write("\nAverage:,0.2\nTOTAL,120.5\n")
    data = tfmel.blend(paths, tmp_path / "blend")["data"]
    assert (data["images"], data["test"]) == (600, 600)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda rows: rows[3:], r"different images: 3 only in .*oof_0.*--common"),
        (lambda rows: rows.assign(target=1 - rows.target), "different labels to 600 images"),
        (lambda rows: rows.assign(pred=rows.pred - 1), "not probabilities. Use --method ranks"),
        (lambda rows: rows.assign(pred=rows.pred.where(rows.index != 4)), "no readable score on line 6"),
        (lambda rows: pd.concat([rows, rows[:1]]), "repeated name on line 602"),
        (lambda rows: rows.drop(columns="pred"), "needs the columns"),
    ],
)
def test_blend_rejects_mismatched_inputs(change, cause, tmp_path):
    paths, _, _ = write_models(tmp_path, [1, 2])
    change(pd.read_csv(paths[1], dtype={"image_name": str})).to_csv(paths[1], index=False)
    with pytest.raises(tfmel.UserError, match=cause):
        tfmel.blend(paths, tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_commands_refuse_to_overwrite_another_run(run, records, tmp_path):
    paths, _, _ = write_models(tmp_path, [1, 2])
    (tmp_path / "submission_1.csv").unlink()
    assert tfmel.blend(paths, tmp_path / "blend")["auc"] == tfmel.blend(paths, tmp_path / "blend")["auc"]
    assert not (tmp_path / "blend/submission.csv").exists()
    before = snapshot_files(tmp_path)
    for overwrite in (
        lambda: tfmel.blend(paths, tmp_path / "blend", method="ranks"),
        lambda: tfmel.blend(paths, run),
        lambda: tfmel.tabular(records, run),
        lambda: tfmel.train(records, tmp_path / "blend", config="demo"),
        lambda: tfmel.predict(tmp_path / "blend", records),
    ):
        with pytest.raises(tfmel.UserError, match=r"(another|new) (--out|directory)|no models"):
            overwrite()
    assert snapshot_files(tmp_path) == before


@pytest.mark.parametrize("method", ["logits", "ranks"])
def test_predict_reproduces_blend_of_network_and_tabular_runs(method, run, records, source, tmp_path, reuse_models):
    tfmel.tabular(records, tmp_path / "table", gamma=0)
    oof = pd.read_csv(tmp_path / "table/oof.csv")
    assert list(oof.fold) == list(read_image_index(records).fold[oof.image_name]) and oof.pred.nunique() > 20
    from_table = tfmel.predict(tmp_path / "table", source / "test.csv").target
    np.testing.assert_allclose(from_table, read_scores(tmp_path / "table/submission.csv"), atol=1e-6)

    assert (
        tfmel.blend([run, tmp_path / "table"], tmp_path / "blend", method=method, common=True)["data"]["images"] == 96
    )
    assert sorted(tfmel.runs(tmp_path).model) == ["blend", "tiny", "xgboost"]
    shutil.rmtree(run)
    submission = read_scores(tmp_path / "blend/submission.csv")
    predicted = tfmel.predict(tmp_path / "blend", source / "jpeg/test").set_index("image_name").target
    np.testing.assert_allclose(predicted[submission.index], submission, atol=1e-4)


def test_tabular_ignores_image_size_and_preserves_prevalence(tmp_path):
    rng, targets = np.random.default_rng(0), (np.arange(4000) % 20 == 0).astype(int)
    table = {
        "image_name": np.arange(4000),
        "target": targets,
        "age": rng.integers(20, 80, 4000),
        "width": 640 + targets,
    }
    pd.DataFrame(table).to_csv(tmp_path / "train.csv", index=False)
    assert tfmel.tabular(tmp_path / "train.csv", tmp_path / "default")["auc"] < 0.58
    assert read_scores(tmp_path / "default/oof.csv").mean() == pytest.approx(0.05, abs=0.005)
    assert tfmel.tabular(tmp_path / "train.csv", tmp_path / "published", config="published-tabular")["auc"] == 1


def test_tabular_blend_and_report_do_not_import_tensorflow(records, run, tmp_path):
    program = "import sys, tfmel; tfmel.tabular(sys.argv[1], 'a'); tfmel.blend(['a', sys.argv[2]], 'b', common=True);"
    program += "tfmel.report(sys.argv[2], 'b'); assert not {'tensorflow', 'keras'} & set(sys.modules)"
    wait_for_output(start_python("-c", program, records, run, cwd=tmp_path))
    assert all((directory / "report.html").exists() for directory in (tmp_path / "a", tmp_path / "b", run))


def test_tabular_and_blend_reproduce_published_aucs(data, tmp_path):
    summary = tfmel.tabular(data / "tables/deotte_2020_train.csv", tmp_path / "table", config="published-tabular")
    assert summary["data"]["images"] == 32_692 and summary["mean_fold_auc"] == pytest.approx(0.8313, abs=0.005)
    for method, expected in (("logits", 0.9404), ("ranks", 0.9389)):
        blended = tfmel.blend(sorted(data.glob("predictions/oof*")), tmp_path / method, method=method)
        assert blended["auc"] == pytest.approx(expected, abs=5e-5) and blended["data"]["test"] == 10_982


@pytest.mark.parametrize(
    "columns", [{"target": [0, 1, 0]}, {"target": ["benign", "melanoma", "benign"]}, {"sex": "male"}]
)
def test_blend_ignores_data_set_test_table_beside_oof(columns, tmp_path):
    paths, _, _ = write_models(tmp_path, [1, 2])
    for index in range(2):
        (tmp_path / f"submission_{index}.csv").unlink()
        pd.DataFrame({"image_name": list("abc")} | columns).to_csv(tmp_path / f"test_{index}.csv", index=False)
    assert tfmel.blend(paths, tmp_path / "blend")["data"]["test"] == 0
    assert not (tmp_path / "blend/submission.csv").exists()
    with pytest.raises(tfmel.UserError, match=r"test_0\.csv"):
        tfmel.blend(paths, tmp_path / "explicit", submission=sorted(tmp_path.glob("test_*")))


def test_blend_reads_scores_from_test_csv_beside_oof(tmp_path):
    paths, _, columns = write_models(tmp_path, [1, 2])
    for index in range(2):
        (tmp_path / f"submission_{index}.csv").rename(tmp_path / f"test_{index}.csv")
    tfmel.blend(paths, tmp_path / "blend")
    np.testing.assert_allclose(
        read_scores(tmp_path / "blend/submission.csv").sort_index(), expit(logit(columns).mean(1))
    )


@pytest.mark.parametrize("name", ["validated.csv", "trained.csv", "oof.csv", "submission.csv"])
def test_tabular_and_blend_refuse_to_overwrite_their_input(name, source, tmp_path):
    paths, _, _ = write_models(tmp_path, [1, 2])
    shutil.copy(source / "train.csv", tmp_path / name)
    before = snapshot_files(tmp_path)
    with pytest.raises(tfmel.UserError, match="one of the inputs"):
        tfmel.tabular(tmp_path / name, tmp_path)
    assert snapshot_files(tmp_path) == before
    if name != "trained.csv":  # a blend writes no file of that name
        paths[0] = paths[0].replace(tmp_path / name)
        before = snapshot_files(tmp_path)
        with pytest.raises(tfmel.UserError, match="one of the inputs"):
            tfmel.blend(paths, tmp_path)
        assert snapshot_files(tmp_path) == before
