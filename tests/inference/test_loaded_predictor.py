"""`tfmel.load`, `tfmel embed` and the columns of `predict --details`."""

import io
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from helpers import generate_image, read_scores, start_python, wait_for_output
from PIL import Image

import tfmel
from tfmel.artifacts.run import STATISTICS_FILE
from tfmel.cli import main
from tfmel.config.task import Task
from tfmel.inference.result_columns import OutputOptions, build_result_columns
from tfmel.inference.scores import RunScores

BLACK_FRAME = np.zeros((40, 60, 3), "uint8")


@pytest.fixture(scope="module")
def paths(source):
    return sorted((source / "jpeg/test").iterdir())


@pytest.fixture(scope="module")
def predictor(reference):
    return tfmel.load(reference)


def test_predictor_reproduces_predict_and_each_fold(predictor, reference, paths):
    table = predictor.predict(paths[0].parent, calibrate=True, sensitivity=0.9)
    expected = tfmel.predict(reference, paths, calibrate=True, sensitivity=0.9, details=True)
    pd.testing.assert_frame_equal(table, expected, atol=1e-6)
    table = predictor.predict(paths)
    assert list(table) == ["image_name", "target", "fold_std", "ood_score", "is_ood"]
    folds = np.array([read_scores(reference / f"fold{fold}/submission.csv")[table.image_name] for fold in (0, 1)])
    np.testing.assert_allclose(table[["target", "fold_std"]].T, [folds.mean(0), folds.std(0)], atol=1e-5)


def test_predictor_takes_every_form_of_an_image(predictor, paths, tmp_path):
    path, expected = paths[0], predictor.predict(paths[0]).target[0]
    array, decoded = np.asarray(Image.open(path)), Image.open(path).copy()
    forms = [str(path), path.read_bytes(), io.BytesIO(path.read_bytes()), Image.open(path), decoded, array]
    forms += [array / 255, array.astype(int), array.astype("float32"), np.asarray(decoded.convert("RGBA"))]
    for images in (*forms, [path, path], pd.Series([str(path)]), np.stack([array] * 3), iter([array, path])):
        np.testing.assert_allclose(predictor.predict(images).target, expected, atol=1e-6)
    assert list(predictor.predict([array, path, path]).image_name) == ["0", path.stem, path.stem]
    assert list(predictor.predict([])) == list(predictor.predict(path)) and predictor.predict([]).empty
    np.testing.assert_array_equal(decoded, array)

    (exif := Image.Exif())[0x0112] = 6
    generate_image(1, 400).save(large_path := tmp_path / "large.jpg", exif=exif)
    decoded.rotate(90).save(rotated_path := tmp_path / "rotated.png", exif=exif)
    targets = predictor.predict([large_path, Image.open(large_path), Image.open(rotated_path)]).target
    np.testing.assert_allclose(targets[1:], [targets[0], expected], atol=1e-6)


def test_predictor_reads_dicom_bytes(predictor, data):
    path = min((data / "dicom").glob("*.dcm"))
    pytest.importorskip("pydicom")
    assert predictor.predict(path.read_bytes()).target[0] == predictor.predict(path).target[0]


@pytest.mark.parametrize(
    ("images", "options", "message"),
    [
        (np.zeros((3, 32, 32)), {}, "Move the channels to the last axis"),
        (np.full((32, 32, 3), -1.5), {}, "Do not normalize"),
        (np.full((32, 32, 3), np.nan), {}, "pixel values"),
        ([BLACK_FRAME, b"text"], {}, r"image 1 \(not a JPEG"),
        ("absent.jpg", {}, "absent.jpg"),
        (5, {}, "not int"),
        (BLACK_FRAME, {"threshold": 50}, "from 0 to 1"),
        (BLACK_FRAME, {"threshold": 0.5, "sensitivity": 0.9}, "Give one of them"),
    ],
)
def test_predictor_refuses_invalid_input(predictor, images, options, message):
    with pytest.raises(tfmel.UserError, match=message):
        predictor.predict(images, **options)


@pytest.mark.parametrize("has_onnx", [True, False])
def test_predictor_is_thread_safe_and_traces_once(has_onnx, predictor, run, paths, monkeypatch):
    if not has_onnx:
        monkeypatch.setattr("tfmel.inference.engines.find_spec", lambda name: None)
    loaded, expected = tfmel.load(run), predictor.predict(paths).target
    shutil.rmtree(run)  # nothing is read after loading
    monkeypatch.setattr("tfmel.models.network.Network.compute_feature_maps", None)  # which tracing would call
    with ThreadPoolExecutor(6) as executor:
        tables = list(executor.map(lambda count: loaded.predict(paths[count : 2 * count]), range(1, 7)))
    for count, table in enumerate(tables, 1):
        np.testing.assert_allclose(table.target, expected[count : 2 * count], atol=1e-5)
    np.testing.assert_allclose(loaded.embed(paths[:3]), predictor.embed(paths[:3]), atol=1e-4)


def test_predictor_scores_without_out_of_fold_files_but_does_not_calibrate(predictor, run, paths):
    (run / "fold0/oof.csv").unlink()
    loaded = tfmel.load(run)
    pd.testing.assert_frame_equal(loaded.predict(paths[0]), predictor.predict(paths[0]))
    with pytest.raises(tfmel.UserError, match="no out-of-fold scores"):
        loaded.predict(paths[0], calibrate=True)


def test_predictor_takes_every_form_of_metadata(all_techniques_run, source, paths):
    loaded, table = tfmel.load(all_techniques_run), pd.read_csv(source / "test.csv")
    rows = table.set_index("image_name").loc[[path.stem for path in paths]]
    expected = read_scores(all_techniques_run / "submission.csv")[rows.index]
    for metadata in (table, source / "test.csv", rows.reset_index(drop=True), rows.to_dict("records")):
        np.testing.assert_allclose(loaded.predict(paths, metadata).target, expected, atol=1e-5)
    row = rows.iloc[0]
    spelt = {"Gender": row.sex[0].upper(), "Age": f"{row.age_approx:g} y", "site": row.anatom_site_general_challenge}
    assert loaded.predict(paths[0].read_bytes(), spelt).target[0] == pytest.approx(expected.iloc[0], abs=1e-5)
    assert loaded.predict(paths[0]).target[0] != pytest.approx(expected.iloc[0], abs=1e-5)
    assert tfmel.predict(all_techniques_run, [paths[0], table]).target[0] == pytest.approx(expected.iloc[0], abs=1e-5)
    for metadata, message in (
        ({"age": [1, 2]}, "2 rows for 1 image"),
        ({"image_name": "other", "age": 1}, "no row named"),
        ({"years_old": 50}, "none of the columns"),
    ):
        with pytest.raises(tfmel.UserError, match=message):
            loaded.predict(paths[0], metadata)


def test_embed_names_its_fold_and_matches_keras(predictor, reference, paths, tmp_path, reuse_models, capsys):
    main(["embed", str(reference), str(paths[0].parent), "--out", str(tmp_path / "a.npz"), "--fold", "1"])
    assert "with fold 1 of" in capsys.readouterr().out
    stored = np.load(tmp_path / "a.npz")
    assert list(stored["image_name"]) == [path.stem for path in paths] and stored["fold"] == 1
    expected = tfmel.embed(reference, paths, fold=1, backend="tensorflow")["embedding"]
    np.testing.assert_allclose([stored["embedding"], predictor.embed(paths, fold=1)], [expected] * 2, atol=1e-4)
    assert predictor.embedding_fold == 0 and np.abs(predictor.embed(paths) - expected).max() > 0.01
    with pytest.raises(tfmel.UserError, match="no finished fold 2"):
        predictor.embed(paths, fold=2)


def test_out_of_distribution_image_gets_no_call(predictor, run, paths, tmp_path, capsys):
    Image.fromarray(BLACK_FRAME).save(black_path := tmp_path / "black.png")
    inputs = [paths[0], black_path]
    for options in ({"threshold": 0}, {"sensitivity": 1}):
        for table in (predictor.predict(inputs, **options), tfmel.predict(run, inputs, details=True, **options)):
            assert list(table.is_ood) == list(table.flagged.isna()) == [False, True]
    tfmel.predict(run, inputs, tmp_path / "flagged.csv", threshold=0)
    assert [line.split(",")[2] for line in (tmp_path / "flagged.csv").read_text().split()] == ["flagged", "1", ""]
    capsys.readouterr()
    plain = tfmel.predict(run, inputs)
    assert list(plain) == ["image_name", "target"] and "1 of 2 images out of dist" in capsys.readouterr().out

    (run / STATISTICS_FILE).unlink()
    older = tfmel.predict(run, inputs, details=True, threshold=0)
    assert list(older.target) == list(plain.target) and list(older.flagged) == [1, 1]
    assert older.is_ood.isna().all() and "`tfmel train` command" in capsys.readouterr().out


def test_multiclass_details_blank_the_class_of_an_out_of_distribution_image():
    folds, task = (
        np.array([[[0.1, 0.2, 0.7], [0.6, 0.3, 0.1]], [[0.3, 0.4, 0.3], [0.6, 0.3, 0.1]]]),
        Task("multiclass", tuple("abc")),
    )
    result = RunScores(folds.mean(0), folds, np.array([0.5, 3.0]))
    plain, details = (
        build_result_columns("xy", result, task, OutputOptions(details=flag), None) for flag in (False, True)
    )
    assert list(plain["target"]) == ["c", "a"] and list(details["target"]) == ["c", None]
    np.testing.assert_allclose(details["fold_std"], [0.2, 0])
    with pytest.raises(tfmel.UserError, match="need two classes"):
        OutputOptions(threshold=0.5).check(task, None)


def test_predict_imports_no_framework(reference, paths, tmp_path):
    pytest.importorskip("onnx")
    script = "import sys, tfmel.cli; tfmel.cli.main(sys.argv[1:]); print(*sys.modules)"
    arguments = "predict", reference, paths[0], "--out", tmp_path / "a.csv", "--details", "--sensitivity", 0.9
    modules = set(wait_for_output(start_python("-c", script, *arguments)).splitlines()[-1].split())
    assert "onnxruntime" in modules and not modules & {"tensorflow", "keras", "jax", "scipy", "sklearn", "matplotlib"}
