"""A score depends on the image and its own metadata, and evaluation uses only unseen images."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
from helpers import ALL_TECHNIQUES, read_scores
from PIL import Image

import tfmel
from tfmel.artifacts.run import RunDirectory
from tfmel.config.loading import load_config
from tfmel.datasets.labelling import Labelling
from tfmel.datasets.metadata import NETWORK_COLUMNS, fit_metadata_scaling, restore_extras_scaling
from tfmel.inference.evaluation import LabelOptions, relabel_index
from tfmel.splits.indexing import open_records
from tfmel.utils.files import read_csv, write_csv


def list_scaled_extras(weights):
    return [name for name in ("file_size", "patient_images") if weights["metadata.scale"][NETWORK_COLUMNS.index(name)]]


def test_metadata_score_is_independent_of_other_rows_and_file_format(source, tmp_path, reuse_models):
    # Patients need different image counts, since a constant column is ignored anyway.
    table = pd.read_csv(source / "train.csv").sample(frac=0.7, random_state=0)
    table.to_csv(tmp_path / "labels.csv", index=False)
    records = tfmel.pack(source, tmp_path / "records", labels=tmp_path / "labels.csv", size=32, folds=3)
    rows = table[table.patient_id == table.patient_id.mode()[0]]
    rows.to_csv(tmp_path / "patient.csv", index=False)
    rows[:1].to_csv(tmp_path / "alone.csv", index=False)
    paths = [source / f"jpeg/train/{name}.jpg" for name in rows.image_name]
    Image.open(paths[0]).save(png_path := tmp_path / f"{paths[0].stem}.png")
    input_sets = [
        [*paths, tmp_path / "patient.csv"],
        [paths[0], tmp_path / "alone.csv"],
        [png_path, tmp_path / "alone.csv"],
    ]

    for extras, is_invariant in (("none", True), ("patient_images,file_size", False)):
        overrides = ALL_TECHNIQUES | {"epochs": 1, "average_from": 0, "metadata_extras": extras}
        tfmel.train(records, tmp_path / extras, config="demo", fold=0, set=overrides)
        targets = [tfmel.predict(tmp_path / extras, inputs).target[0] for inputs in input_sets]
        assert list(np.abs(np.diff(targets)) < 1e-6) == [is_invariant] * 2
        weights = RunDirectory(tmp_path / extras).get_fold(0).read_best_weights()
        assert len(list_scaled_extras(weights)) == (0 if is_invariant else 2)


def test_student_does_not_inherit_its_teachers_extras():
    metadata = np.random.default_rng(0).random((20, len(NETWORK_COLUMNS)), "float32")
    teacher, student = (
        fit_metadata_scaling(metadata, ["file_size"]),
        fit_metadata_scaling(metadata[:9], ["patient_images"]),
    )
    weights = restore_extras_scaling(teacher, student)
    assert (
        list_scaled_extras(weights) == ["patient_images"] and weights["metadata.mean"][0] == teacher["metadata.mean"][0]
    )


def test_metadata_extras_requires_metadata():
    with pytest.raises(tfmel.UserError, match="needs metadata=true"):
        load_config("demo", {"metadata_extras": "file_size"})


@pytest.fixture(scope="module")
def labelled_test_records(source, tmp_path_factory):
    """The `records` fixture, with labels for the test images."""
    directory = shutil.copytree(source, tmp_path_factory.mktemp("labelled") / "source")
    table = pd.read_csv(directory / "test.csv")
    table.assign(target=table.index % 2).to_csv(directory / "test.csv", index=False)
    return tfmel.pack(directory, directory.parent / "records", size=32, folds=3)


@pytest.mark.parametrize("has_validation_hashes", [True, False])
def test_evaluate_excludes_validation_images(has_validation_hashes, labelled_test_records, run, tmp_path, reuse_models):
    shutil.rmtree(run / "fold1")
    if not has_validation_hashes:
        stored = json.loads((run / "fold0/fold.json").read_text())
        del stored["result"]["checksums"]
        (run / "fold0/fold.json").write_text(json.dumps(stored))
        (run / "fold0/validation.csv").unlink()
    summary = tfmel.evaluate(run, labelled_test_records, tmp_path / "evaluation")
    assert list(read_csv(tmp_path / "evaluation/oof.csv").image_name) == list(
        read_csv(run / "submission.csv").image_name
    )
    assert sum(summary["left_out"].values()) == 144
    np.testing.assert_allclose(
        read_scores(tmp_path / "evaluation/oof.csv"), read_scores(run / "fold0/submission.csv"), atol=1e-6
    )


def test_predictions_keep_inert_names_and_escape_formulas(tmp_path):
    inert = ["-abc", "+1", "@home", "H24/0101", "-2023-01 a.b", "007"]
    formulas = ["=1+1", "-SUM(1)", "@SUM(1)", "+cmd|x!A0", "\t=1", "'-abc"]
    table = pd.DataFrame({"image_name": inert + formulas, "site": "-abc"})
    write_csv(path := tmp_path / "submission.csv", table, verbatim_names=True)
    cells = pd.read_csv(path, dtype=str)
    assert list(cells.image_name) == inert + [f"'{name}" for name in formulas] and set(cells.site) == {"'-abc"}
    assert list(read_csv(path).image_name) == inert + formulas


@pytest.fixture(scope="module")
def tabular_run(records, tmp_path_factory):
    tfmel.tabular(records, path := tmp_path_factory.mktemp("tabular"), trees=2)
    return path


def test_evaluate_takes_the_labels_of_records_from_a_table(
    tabular_run, labelled_test_records, records, source, tmp_path
):
    table = pd.read_csv(source / "test.csv")[["image_name"]]
    table = table.assign(truth=1 - table.index % 2)[3:]  # the opposite of the stored labels, for all but three
    table[::-1].to_csv(labels := tmp_path / "labels.csv", index=False)
    for name, path in {"labelled": labelled_test_records, "unlabelled": records}.items():
        tfmel.evaluate(tabular_run, path, tmp_path / name, labels=labels, target_column="truth")
        oof = read_csv(tmp_path / name / "oof.csv")
        assert oof[["image_name", "target"]].to_numpy().tolist() == table.to_numpy().tolist()

    with pytest.raises(tfmel.UserError, match="Name it with --labels"):
        tfmel.evaluate(tabular_run, labelled_test_records, tmp_path / "other", target_column="truth")
    labels.write_text(labels.read_text() + "absent,1\n")
    with pytest.raises(tfmel.UserError, match="absent: no such image"):
        tfmel.evaluate(tabular_run, records, tmp_path / "other", labels=labels, target_column="truth")


def test_names_reach_submission_and_predict_as_given(source, tmp_path):
    dataset, names = shutil.copytree(source, tmp_path / "dataset"), ["-abc", "H24/0101", "H25/0101", "007"]
    table = pd.read_csv(dataset / "test.csv")[: len(names)]
    for old_name, name in zip(table.image_name, names, strict=True):
        (path := dataset / f"test/{name}.jpg").parent.mkdir(parents=True, exist_ok=True)
        (dataset / f"jpeg/test/{old_name}.jpg").rename(path)
    shutil.rmtree(dataset / "jpeg/test")
    table.assign(image_name=names).to_csv(dataset / "test.csv", index=False)
    records = tfmel.pack(dataset, tmp_path / "records", size=16, folds=2)
    tfmel.tabular(records, run := tmp_path / "run", trees=2)
    tfmel.predict(run, records, tmp_path / "scores.csv")
    for path in (run / "submission.csv", tmp_path / "scores.csv"):
        assert list(pd.read_csv(path, dtype=str).image_name) == names
    assert list(tfmel.predict(run, [dataset / "test/H24", dataset / "test.csv"]).image_name) == ["H24/0101"]
    assert set(names) < set(tfmel.predict(run, dataset).image_name)
    pd.DataFrame({"image_name": ["H24/0101"], "target": 1}).to_csv(tmp_path / "test_labels.csv", index=False)
    index = relabel_index(
        open_records(records), LabelOptions(Labelling(), [tmp_path / "test_labels.csv"], {}, False, False)
    )
    assert list(index.image_name[index.target.notna()]) == ["H24/0101"]


def test_predict_scores_heic_and_avif_files_in_a_directory(reference, source, tmp_path, reuse_models):
    pytest.importorskip("pillow_heif").register_heif_opener()
    image = Image.open(next((source / "jpeg/test").iterdir()))
    for suffix in ("png", "heic", "avif"):
        image.save(tmp_path / f"{suffix}.{suffix}", quality=100)
    predictions = tfmel.predict(reference, tmp_path).set_index("image_name").target
    assert list(predictions.index) == ["avif", "heic", "png"]
    np.testing.assert_allclose(predictions, predictions["png"], atol=0.03)
