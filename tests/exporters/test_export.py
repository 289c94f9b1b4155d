"""Exports, run by their own script where only NumPy, Pillow and ONNX Runtime can be imported."""

import contextlib
import importlib
import io
import json
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import generate_image, read_scores
from PIL import Image

import tfmel
from tfmel.artifacts.run import RunDirectory
from tfmel.inference.export_format import read_export
from tfmel.inference.runtimes import MODEL_FILES, import_onnxruntime

pytest.importorskip("onnx")
onnxruntime = import_onnxruntime()


@pytest.fixture(scope="module")
def run_script(tmp_path_factory):
    """Run an export's script with `-S`, which hides every installed package but the three that are linked here."""
    packages, home = tmp_path_factory.mktemp("packages"), tmp_path_factory.mktemp("home")
    for name in ("numpy", "PIL", "onnxruntime"):
        (packages / name).symlink_to(Path(importlib.import_module(name).__file__).parent)

    def run_python(*arguments, status=0):
        environment = {"PYTHONPATH": str(packages), "PATH": os.environ["PATH"], "HOME": str(home)}
        command = [sys.executable, "-S", *map(str, arguments)]
        process = subprocess.run(command, cwd=packages, env=environment, capture_output=True, text=True, timeout=120)
        assert process.returncode == status, process.stderr
        assert not any(home.iterdir())  # where ONNX Runtime's telemetry would store its device id
        return process.stderr if status else pd.read_csv(io.StringIO(process.stdout))

    assert "No module named 'tfmel'" in run_python("-c", "import tfmel", status=1)
    return lambda export, *arguments, **options: run_python(export / "predict.py", *arguments, **options)


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    """Files as cameras write them, a black frame, and the real originals of TFMEL_TEST_DATA if it is set."""
    directory = tmp_path_factory.mktemp("originals")
    for orientation, size in ((1, (3000, 2000)), (6, (2016, 1512)), (3, (1023, 1365)), (5, (641, 480))):
        (exif := Image.Exif())[0x0112] = orientation
        image = generate_image(orientation, 96).resize(size, Image.Resampling.BILINEAR)
        image.save(directory / f"=camera {orientation}.jpg", exif=exif, quality=90)
    Image.new("RGB", (90, 70)).save(directory / "black.png")
    for path in Path(os.environ.get("TFMEL_TEST_DATA", directory), "fullsize").glob("*.jpg"):
        (directory / path.name).symlink_to(path)
    return directory


@pytest.fixture(scope="module")
def onnx_export(reference, tmp_path_factory):
    directory = tmp_path_factory.mktemp("export")
    assert tfmel.export(reference, directory, format="onnx")["onnx"] < 1e-5
    return directory


def assert_same_table(actual, expected_path, atol=1e-3):
    expected = pd.read_csv(expected_path).set_index("image_name")
    pd.testing.assert_frame_equal(actual.set_index("image_name").loc[expected.index], expected, rtol=0, atol=atol)


def test_script_matches_predict_on_camera_originals(
    onnx_export, reference, originals, run_script, tmp_path, reuse_models
):
    # On TensorFlow, so that the export's graph and its random views are compared with an independent implementation.
    options = {"calibrate": True, "sensitivity": 0.9, "details": True, "backend": "tensorflow"}
    expected = tfmel.predict(reference, originals, tmp_path / "expected.csv", **options)
    assert expected.target.std() > 0.01 and 0 < expected.is_ood.sum() < len(expected)
    assert_same_table(
        run_script(onnx_export, originals, "--calibrate", "--sensitivity", 0.9), tmp_path / "expected.csv"
    )
    assert "Cannot read" in run_script(onnx_export, tmp_path / "expected.csv", status=2)


def test_load_and_predict_take_an_export_and_run_none_of_its_code(onnx_export, reference, source, tmp_path):
    export, images = shutil.copytree(onnx_export, tmp_path / "export"), source / "jpeg/test"
    for path in export.rglob("*.py"):
        path.write_text("raise SystemExit(1)")
    expected = tfmel.load(reference).predict(images, sensitivity=0.8)
    pd.testing.assert_frame_equal(tfmel.load(export).predict(images, sensitivity=0.8), expected)
    pd.testing.assert_frame_equal(tfmel.predict(export, images, sensitivity=0.8, details=True), expected)
    np.testing.assert_array_equal(tfmel.embed(export, images)["embedding"], tfmel.load(reference).embed(images))

    (export / "fold1.onnx").write_bytes((export / "fold0.onnx").read_bytes())
    with pytest.raises(tfmel.UserError, match=r"fold1\.onnx is missing, or differs"):
        tfmel.load(export)
    with pytest.raises(tfmel.UserError, match="already holds"):
        tfmel.export(reference, export, format="keras")


def test_every_format_scores_as_predict_and_as_the_model_card_says(all_techniques_run, source, tmp_path):
    interpreter = pytest.importorskip("ai_edge_litert.interpreter")
    assert list(tfmel.export(all_techniques_run, tmp_path)) == ["keras", "savedmodel", "onnx", "litert"]
    table = pd.read_csv(source / "test.csv")
    paths = [source / f"jpeg/test/{name}.jpg" for name in table.image_name]
    expected = read_scores(all_techniques_run / "submission.csv")[table.image_name]
    assert expected.std() > 0.01
    for runtime in MODEL_FILES:
        actual = read_export(tmp_path, runtime).predict(paths, source / "test.csv")["target"]
        np.testing.assert_allclose(actual, expected, atol=1e-4, err_msg=runtime)

    import keras
    import tensorflow as tf

    pixels, metadata = [], []
    sites = ["head/neck", "upper extremity", "lower extremity", "torso", "palms/soles", "oral/genital"]
    for path, row in zip(paths, table.itertuples(), strict=True):
        Image.open(path).resize((32, 32), Image.BICUBIC).save(jpeg := io.BytesIO(), "JPEG", quality=95)
        pixels.append(np.asarray(Image.open(jpeg)))
        metadata.append([row.sex == "female", row.age_approx / 90, -1, -1, *(row[5] == site for site in sites)])
    names = {"pixels": np.float32(pixels), "metadata": np.float32(metadata), "keras": keras, "tf": tf}
    names |= {"onnxruntime": onnxruntime, "ai_edge_litert": sys.modules[interpreter.__package__]}
    calls = (tmp_path / "model_card.md").read_text().rpartition("|---|\n")[2].splitlines()
    with contextlib.chdir(tmp_path):
        outputs = [np.asarray(eval(call.split("`")[3], names))[:, 0] for call in calls]
    np.testing.assert_allclose(outputs, [expected] * 4, atol=1e-4)


def test_script_matches_predict_for_a_blend_with_trees_and_hair_removal(
    run, records, source, originals, run_script, tmp_path
):
    pytest.importorskip("xgboost")
    # The weights need not suit the preprocessing for the two implementations to be compared.
    for manifest in RunDirectory(run).read_manifests():
        changed = replace(manifest, data=manifest.data | {"remove_hair": "blackhat", "size": 48})
        RunDirectory(run).get_fold(manifest.fold).write_manifest(changed)
    tfmel.tabular(records, tmp_path / "trees", trees=8, gamma=0, depth=2)
    tfmel.blend([run, tmp_path / "trees"], tmp_path / "blend", method="ranks", common=True)
    tfmel.export(tmp_path / "blend", format="onnx")
    names = [path.name for path in originals.iterdir()]
    metadata = pd.DataFrame({"File name": names, "Age": range(30, 30 + 5 * len(names), 5), "Sex": "F", "Site": "back"})
    (tmp_path / "metadata.csv").write_text("Clinic export\n" + metadata.to_csv(sep=";", index=False), "utf-8-sig")
    inputs = [originals, tmp_path / "metadata.csv"]
    tfmel.predict(tmp_path / "blend", inputs, tmp_path / "expected.csv", details=True, threshold=0.5)
    actual = run_script(tmp_path / "blend/export", originals, "--metadata", inputs[1], "--threshold", 0.5)
    assert_same_table(actual, tmp_path / "expected.csv", atol=1e-6)
    stored = "".join(path.read_text() for path in (tmp_path / "blend/export").rglob("*.json"))
    assert str(tmp_path) not in stored and pd.read_csv(source / "train.csv").image_name[0] not in stored


def test_load_refuses_an_export_that_is_only_a_savedmodel(onnx_export, tmp_path):
    export = shutil.copytree(onnx_export, tmp_path / "export")
    (export / "saved_model").mkdir()
    stored = json.loads((export / "export.json").read_text())
    (export / "export.json").write_text(json.dumps(stored | {"formats": ["savedmodel"]}))
    with pytest.raises(tfmel.UserError, match="runs no code from a model"):
        tfmel.load(export)
