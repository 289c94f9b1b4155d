"""Starting from a run, pseudo-labels, training on everything, and tuning."""

import shutil

import numpy as np
import pandas as pd
import pytest
from helpers import SMALL_CONFIG, read_image_index, read_scores

import tfmel
from tfmel.artifacts.run import RunDirectory
from tfmel.config.loading import load_config
from tfmel.datasets.synthetic import generate_dataset
from tfmel.distribute.hosts import HostGroup
from tfmel.splits.indexing import open_records
from tfmel.splits.pool import ImagePool
from tfmel.splits.provenance import TrainingProvenance
from tfmel.training.orchestration import build_split
from tfmel.training.teachers import Teacher
from tfmel.utils.interruption import StopController

TRAIN_OPTIONS = {"config": "demo", "set": SMALL_CONFIG | {"epochs": 1, "tta": 1}}


def read_training_names(fold):
    return set(TrainingProvenance.read(fold).table.image_name)


def test_train_initializes_from_the_same_fold_of_a_teacher(run, records, tmp_path, reuse_models):
    tfmel.train(records, tmp_path / "child", fold=1, weights=run, **TRAIN_OPTIONS)
    student_weights, teacher_weights = (
        RunDirectory(path).get_fold(1).read_best_weights() for path in (tmp_path / "child", run)
    )
    assert all(np.array_equal(student_weights[key], teacher_weights[key]) for key in student_weights if "conv" in key)
    assert tfmel.train(records, tmp_path / "child", fold=1, weights=run.rename(tmp_path / "moved"), **TRAIN_OPTIONS)[
        "auc"
    ]


def test_train_cycles_through_the_teachers_members(all_techniques_run, records, tmp_path):
    tfmel.train(records, tmp_path, fold=0, weights=all_techniques_run, members=3, **TRAIN_OPTIONS)
    student_weights, teacher_weights = (
        RunDirectory(path).get_fold(0).read_best_weights() for path in (tmp_path, all_techniques_run)
    )
    first, second = teacher_weights["conv_stem.weight"], teacher_weights["member1.conv_stem.weight"]
    assert not np.allclose(first, second)
    assert np.array_equal(
        [student_weights[f"{prefix}conv_stem.weight"] for prefix in ("", "member1.", "member2.")],
        [first, second, first],
    )


@pytest.mark.parametrize("setting", ["weights", "pseudo_labels"])
def test_train_rejects_a_teacher_trained_on_validation_images(setting, reference, records, source, tmp_path):
    refolded = tfmel.pack(source, tmp_path / "refolded", size=32, folds=3, seed=7)
    for data, fold in ((records, 2), (refolded, 0)):
        with pytest.raises(tfmel.UserError, match="would leak"):
            tfmel.train(data, tmp_path / "run", fold=fold, **{setting: reference}, **TRAIN_OPTIONS)
    assert not (tmp_path / "run").exists()


def test_train_detects_a_transitive_leak_from_an_all_data_run(records, tmp_path, reuse_models):
    summary = tfmel.train(records, tmp_path / "all", all_data=True, schedule="cosine", **TRAIN_OPTIONS)
    assert (summary["state"], summary["auc"]) == ("finished", None) and not (tmp_path / "all/oof.csv").exists()
    assert len(read_training_names(tmp_path / "all/fold0")) == 144
    assert list(tfmel.predict(tmp_path / "all", records).target) == pytest.approx(
        list(read_scores(tmp_path / "all/submission.csv"))
    )

    other = tfmel.pack(
        generate_dataset(tmp_path / "other", 64, 0, size=32, seed=1), tmp_path / "records", size=32, folds=2
    )
    tfmel.train(other, tmp_path / "between", fold=0, weights=tmp_path / "all", **TRAIN_OPTIONS)
    with pytest.raises(tfmel.UserError, match="would leak"):
        tfmel.train(records, tmp_path / "last", fold=0, weights=tmp_path / "between", **TRAIN_OPTIONS)


def test_build_split_takes_pseudo_labels_from_the_leak_free_fold(run, records, tmp_path, reuse_models):
    fold_scores = read_scores(run / "fold1/submission.csv")
    for path in (run / "submission.csv", run / "fold0/submission.csv"):
        (1 - fold_scores).rename("target").to_csv(path)
    pool = ImagePool(open_records(records), [], load_config("demo", {"pseudo_labels": run, "pseudo_share": 0.6}))
    split = build_split(pool, 1, Teacher(run, "pseudo_labels"), HostGroup())
    labels = pd.Series(split.labels, pool.table.image_name[split.training]).reindex(fold_scores.sort_values().index)
    assert labels.fillna(-1).tolist() == [0] * 10 + [-1] * 8 + [1] * 3

    summary = tfmel.train(records, tmp_path / "student", fold=1, pseudo_labels=run, pseudo_share=0.6, **TRAIN_OPTIONS)
    assert summary["folds"]["1"]["images"] == {"training": 96 + 13, "validation": 48}


def test_create_split_excludes_test_images_linked_to_validation(source, tmp_path):
    shutil.copytree(source, tmp_path / "set")
    train, test = (pd.read_csv(source / name) for name in ("train.csv", "test.csv"))
    test.assign(patient_id=train.patient_id[0]).to_csv(tmp_path / "set/test.csv", index=False)
    records = tfmel.pack(tmp_path / "set", tmp_path / "records", size=32, folds=3)
    pool = ImagePool(open_records(records), [], load_config("demo", {"pseudo_labels": "any", "pseudo_share": 1}))
    pseudo_label_counts = [
        np.isin(pool.test, pool.create_split(fold, np.linspace(0, 1, 21)).training).sum() for fold in range(3)
    ]
    assert pseudo_label_counts.pop(
        read_image_index(records).fold[train.image_name[0]]
    ) == 0 and pseudo_label_counts == [21, 21]


TUNE_OPTIONS = {"config": "demo", "set": SMALL_CONFIG | {"epochs": 2, "freeze_epochs": 0, "tta": 1}}


def test_tune_resumes_and_excludes_the_held_out_fold(records, tmp_path, monkeypatch, reuse_models):
    options = TUNE_OPTIONS | {"search": {"lr": "1e-4:1e-2:log", "plateau_patience": "0:3", "tta": [0, 1]}, "trials": 2}
    uninterrupted = tfmel.tune(records, tmp_path / "uninterrupted", **options)
    with monkeypatch.context() as patch:
        has_started = (tmp_path / "interrupted/trial001/fold1/history.csv").exists
        patch.setattr(StopController, "get_remaining_seconds", lambda _: 0 if has_started() else np.inf)
        assert tfmel.tune(records, tmp_path / "interrupted", **options)["trials"] == 1
    assert tfmel.tune(records, tmp_path / "interrupted", **options) == uninterrupted

    index, trials = read_image_index(records), pd.read_csv(tmp_path / "interrupted/trials.csv")
    for trial in ("trial000", "trial001"):
        assert set(index.fold[list(read_training_names(tmp_path / f"interrupted/{trial}/fold1"))]) == {2}
    best = load_config(tmp_path / "interrupted/best.yaml")
    assert best.lr == pytest.approx(trials.lr[trials.auc.idxmax()]) and best.hold_out is None
    repeated = tfmel.train(records, tmp_path / "repeated", config=tmp_path / "interrupted/best.yaml", fold=0)
    assert repeated["auc"] == uninterrupted["held_out_auc"]
    with pytest.raises(tfmel.UserError, match="different search: its space"):
        tfmel.tune(records, tmp_path / "interrupted", **options | {"search": {"lr": "1e-3:1e-2"}})


def test_tune_prunes_and_continues_after_a_failed_trial(records, tmp_path, monkeypatch, reuse_models):
    decreasing_aucs = iter(np.linspace(0.9, 0.1, 50))
    monkeypatch.setattr("tfmel.training.fold_loop.compute_auc_if_defined", lambda *_: next(decreasing_aucs))
    monkeypatch.setattr("tfmel.tuning.search.STARTUP_TRIALS", 1)
    tfmel.tune(records, tmp_path, search={"average_from": "0,9"}, trials=6, **TUNE_OPTIONS)
    trials = pd.read_csv(tmp_path / "trials.csv")
    assert set(trials.state[trials.average_from == 9]) == {"fail"}
    first, *later = trials[trials.average_from == 0].itertuples()
    assert first.state == "complete" and {trial.state for trial in later} == {"pruned"}
    assert len(pd.read_csv(tmp_path / f"trial{later[0].trial:03d}/fold1/history.csv")) == 1


@pytest.mark.parametrize(
    ("search", "expected"), [({"rl": "1:2"}, "Did you mean"), ({"lr": "a:b"}, "LOW:HIGH"), ({"hair": "0:2"}, "hair=2")]
)
def test_tune_rejects_an_invalid_search_before_writing(search, expected, records, tmp_path):
    with pytest.raises(tfmel.UserError, match=expected):
        tfmel.tune(records, tmp_path / "out", search=search, **TUNE_OPTIONS)
    assert not (tmp_path / "out").exists()


def test_resume_trial_finds_the_trial_by_optunas_private_trial_id():
    optuna = pytest.importorskip("optuna")
    from tfmel.tuning.search import resume_trial

    study = optuna.create_study()
    value = study.ask().suggest_float("lr", 0, 1)
    assert resume_trial(study, study.trials[0]).params == {"lr": value}
