"""The report, in a real browser, and the commands that use a run elsewhere."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from helpers import SMALL_CONFIG, read_scores
from PIL import Image
from sklearn.metrics import roc_auc_score

import tfmel
from tfmel.artifacts.probe import PROBE_FILE
from tfmel.artifacts.results import open_results
from tfmel.artifacts.run import RunDirectory
from tfmel.datasets.synthetic import generate_dataset, generate_lesion
from tfmel.reporting.findings import Findings
from tfmel.reporting.page import write_report
from tfmel.reporting.scored_set import build_run_set
from tfmel.utils.files import read_csv, write_csv

MARKUP_TEXT = "<img src=x onerror=document.title='hit'>&amp;$x^$"


def test_report_renders_offline_and_escapes_text(browser, run, reference, tmp_path):
    run = run.rename(tmp_path / MARKUP_TEXT)
    for path in (run / "fold0/oof.csv", run / "fold0/validated.csv"):
        rows = read_csv(path)
        write_csv(
            path,
            rows.assign(
                image_name=MARKUP_TEXT + rows.image_name, **({"source": MARKUP_TEXT} if "source" in rows else {})
            ),
        )
    fold = RunDirectory(run).get_fold(0)
    manifest = fold.read_manifest()
    fold.write_manifest(replace(manifest, result=manifest.result | {"checksums": {}}))
    report, page, requests = tfmel.report(run, reference, tmp_path / "page.html"), browser.new_page(offline=True), []
    page.on("request", lambda request: requests.append(request.url))
    page.goto(report.as_uri())
    oof, text = pd.read_csv(reference / "oof.csv"), page.inner_text("body")
    assert page.inner_text("#auc") == f"{roc_auc_score(oof.target, oof.pred):.4f}"
    assert page.inner_text("h1") == MARKUP_TEXT and text.count(MARKUP_TEXT) > 3 and page.title() != "hit"
    for part in (
        "not a medical device",
        "within noise",
        "Operating points",
        "female",
        "Cohort",
        "Excluded: in a fold with no out-of-fold scores",
        "The network tiny",
        "leakage filter",
        "Frozen training",
    ):
        assert part in text
    assert page.evaluate("[...document.images].map(image => image.naturalWidth > 0)") == [True] * (4 + 12 + 3)
    assert len([url for url in requests if not url.startswith("data:")]) == 1
    for width in (1280, 360):
        page.set_viewport_size({"width": width, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= width

    page.set_content(report._repr_html_())
    assert page.frame_locator("iframe").locator("h1").inner_text() == MARKUP_TEXT


@pytest.mark.parametrize(
    ("name", "out"),
    [("report.html", None), ("calibration.json", None), ("metrics.json", None), ("notes.html", "notes.html")],
)
def test_report_refuses_to_overwrite_user_file(name, out, run):
    (run / name).write_text("my notes")
    with pytest.raises(tfmel.UserError, match=name):
        tfmel.report(run, out=out and run / out)
    assert (run / name).read_text() == "my notes"


def test_predict_applies_the_calibration_and_threshold_of_the_report(run, source, records, reuse_models):
    assert write_report(open_results(run)) == write_report(open_results(run))  # its own files are replaced
    stored, raw = json.loads((run / "calibration.json").read_text()), read_scores(run / "submission.csv").to_numpy()
    predicted, point = tfmel.predict(run, records, calibrate=True, sensitivity=0.9), stored["operating_points"][1]
    odds = np.exp(stored["intercept"]) * (raw / (1 - raw)) ** stored["slope"]
    np.testing.assert_allclose(predicted.target, odds / (1 + odds), atol=1e-4)
    called = predicted.dropna()  # an image out of distribution has no call
    assert len(called) > 15 and list(called.flagged) == list(called.target >= point["calibrated_threshold"])
    (run / "fold1" / PROBE_FILE).unlink()  # as in format 1, whose rules are those of the out-of-fold scores
    point = Findings(build_run_set(open_results(run))).describe_rules()["operating_points"][1]
    assert point["threshold"] != stored["operating_points"][1]["threshold"]
    melanomas = pd.read_csv(run / "oof.csv").query("target == 1").pred
    assert (melanomas > point["threshold"] + 1e-12).mean() < 0.9 <= (melanomas >= point["threshold"] - 1e-12).mean()


def test_evaluate_excludes_duplicates_of_training_images(reference, source, records, tmp_path, reuse_models):
    table = pd.read_csv(generate_dataset(tmp_path / "new", 40, 0, size=48, seed=5) / "train.csv")
    trained = pd.read_csv(source / "train.csv")[:5]
    for number, name in enumerate(trained.image_name):
        Image.open(source / f"jpeg/train/{name}.jpg").resize((64, 64)).save(
            tmp_path / f"new/jpeg/train/copy{number}.png"
        )
    duplicates = trained.assign(image_name=[f"copy{number}" for number in range(5)], patient_id=list("abcde"))
    Image.new("RGB", (48, 48), "blue").save(tmp_path / f"new/jpeg/train/{table.image_name[0]}.jpg")
    pd.concat([table, duplicates]).to_csv(tmp_path / "new/train.csv", index=False)

    summary = tfmel.evaluate(reference, tmp_path / "new", tmp_path / "out")
    assert summary["left_out"]["content"] == 5 and "data:image/jpeg" in (tmp_path / "out/report.html").read_text()
    details = tfmel.predict(reference, tmp_path / "new", details=True).set_index("image_name").loc[table.image_name]
    predicted, stored = details.target, json.loads((tmp_path / "out/metrics.json").read_text())
    assert 0 < summary["ood_share"] == pytest.approx(details.is_ood.mean()) == stored["ood_share"]["value"]
    np.testing.assert_allclose(read_scores(tmp_path / "out/oof.csv")[table.image_name], predicted, atol=1e-5)
    assert summary["auc"] == pytest.approx(roc_auc_score(table.target, predicted))
    with pytest.raises(tfmel.UserError, match="0 labelled images that the run has not trained on"):
        tfmel.evaluate(reference, records, tmp_path / "own")


def test_explain_localizes_lesion(tmp_path):
    rng, corners = np.random.default_rng(0), {}
    for number in range(200):
        skin = Image.fromarray(rng.normal((222, 176, 156), 5, (64, 64, 3)).astype("uint8"))
        corners[number] = rng.integers(0, 41, 2)
        skin.paste(generate_lesion(rng, number % 2, 24), tuple(corners[number]))
        (path := tmp_path / f"{'set' if number < 160 else 'new'}/{number % 2}/{number}.png").parent.mkdir(
            parents=True, exist_ok=True
        )
        skin.save(path)
    records = tfmel.pack(tmp_path / "set", tmp_path / "records", size=64)
    tfmel.train(
        records,
        tmp_path / "run",
        config="demo",
        fold=0,
        set=SMALL_CONFIG,
        epochs=12,
        freeze_epochs=0,
        schedule="one-cycle",
        tta=1,
    )
    found = []
    for path in tfmel.explain(tmp_path / "run", tmp_path / "new/1", tmp_path / "out"):
        overlay = np.asarray(Image.open(path), int)[:, 256:]
        peak = np.array(np.unravel_index((overlay[..., 0] - overlay[..., 2]).argmax(), (256, 256)))[::-1] / 4
        found.append(np.abs(peak - corners[int(path.name.split(".")[0])] - 12).max() <= 12)
    assert len(found) == 20 and np.mean(found) >= 0.9  # the lesion's box is 14% of the image
