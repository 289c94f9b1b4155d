"""Training on multiclass records, and beside a locked test set."""

import numpy as np
import pandas as pd
import pytest
from helpers import SMALL_CONFIG
from sklearn.metrics import balanced_accuracy_score, roc_auc_score

import tfmel
from tfmel.artifacts.run import RunDirectory
from tfmel.config.loading import load_config
from tfmel.datasets.synthetic import generate_dataset
from tfmel.distribute.devices import select_devices
from tfmel.metrics.probabilities import adjust_prevalence
from tfmel.splits.indexing import open_records
from tfmel.splits.pool import ImagePool
from tfmel.training.teachers import Teacher

# A reader could take the first name for a number, and a spreadsheet the last for a formula.
CLASSES = {"nevus": "01", "bcc": "N.A", "melanoma": "=other"}
CONFIG = SMALL_CONFIG | {"metric": "balanced_accuracy", "tta": 1, "epochs": 6}


@pytest.fixture(scope="module")
def class_source(tmp_path_factory):
    source = generate_dataset(tmp_path_factory.mktemp("classes"), 150, 12, size=32, classes=tuple(CLASSES))
    table = pd.read_csv(source / "train.csv")
    table.assign(grade=table.diagnosis.map(CLASSES)).to_csv(source / "train.csv", index=False)
    return source


def pack_classes(source, out, **options):
    return tfmel.pack(source, out, size=32, folds=2, task="multiclass", target_column="grade", **options)


@pytest.fixture(scope="module")
def locked_records(class_source, tmp_path_factory):
    return open_records(pack_classes(class_source, tmp_path_factory.mktemp("locked"), test_fraction=0.2))


@pytest.fixture(scope="module")
def multiclass_run(locked_records, tmp_path_factory):
    run = tmp_path_factory.mktemp("multiclass") / "run"
    return run, tfmel.train(locked_records.directory, run, config="demo", fold=0, set=CONFIG)


def test_multiclass_run_writes_class_names_and_probabilities(multiclass_run, locked_records):
    run, summary = multiclass_run
    oof = pd.read_csv(run / "oof.csv", dtype=str, keep_default_na=False).replace("'=other", "=other")
    classes = list(locked_records.task.classes)
    columns = [f"pred_{name}" for name in classes]
    assert sorted(classes) == sorted(CLASSES.values())
    assert list(oof) == ["image_name", "target", "pred", *columns, "fold"]
    assert list(pd.read_csv(run / "submission.csv")) == ["image_name", "target", *columns]
    scores = oof[columns].to_numpy(float)
    np.testing.assert_allclose(scores.sum(axis=1), 1)
    assert list(oof.pred) == [classes[index] for index in scores.argmax(axis=1)]
    assert summary["balanced_accuracy"] == pytest.approx(balanced_accuracy_score(oof.target, oof.pred))
    assert summary["auc"] == pytest.approx(roc_auc_score(oof.target.map(classes.index), scores, multi_class="ovr"))
    assert summary["auc"] > 0.8 and "melanoma" not in (run / "summary.json").read_text().replace(str(run.parent), "")


def test_metric_selects_the_checkpoint(multiclass_run):
    run, summary = multiclass_run
    history = pd.read_csv(run / "fold0/history.csv")
    assert summary["folds"]["0"]["best_epoch"] == history.epoch[history.val_metric.idxmax()]
    assert not np.allclose(history.val_metric, history.val_auc)


def test_no_file_of_a_run_names_a_locked_image(multiclass_run, locked_records):
    content = b"".join(path.read_bytes() for path in multiclass_run[0].rglob("*.csv"))
    is_named = locked_records.index.image_name.map(lambda name: name.encode() in content)
    assert list(is_named) == list(locked_records.index.split != "locked") and not is_named.all()


def test_external_images_linked_to_the_locked_set_are_not_trained_on(locked_records, class_source, tmp_path):
    external = open_records(pack_classes(class_source, tmp_path))
    pool = ImagePool(locked_records, [external], load_config("demo", {"validate_external": True}))
    locked_names = set(locked_records.index.image_name[locked_records.index.split == "locked"])
    for split in map(pool.create_split, pool.folds):
        rows = np.concatenate([split.training, split.validation])
        assert not pool.is_main[rows].all() and not locked_names & set(pool.table.image_name[rows])


def test_a_teacher_that_learnt_from_locked_images_is_refused(multiclass_run, class_source, tmp_path):
    trained = RunDirectory(multiclass_run[0]).get_fold(0).read_provenance().table
    table = pd.read_csv(class_source / "train.csv", dtype=str)
    # The same folds, so that only the newly locked patient links the teacher to the excluded images.
    table = table.assign(fold=table.image_name.isin(trained.image_name).astype(int))
    table.to_csv(tmp_path / "labels.csv", index=False)
    teacher = Teacher(multiclass_run[0], "weights")
    for name, options in (("open", {}), ("locked", {"test_where": f"patient_id={trained.patient_id[0]}"})):
        records = pack_classes(class_source, tmp_path / name, labels=tmp_path / "labels.csv", **options)
        excluded = ImagePool(open_records(records), [], load_config("demo")).get_excluded_provenance(0)
        if not options:
            assert teacher.find_leak_free_fold(0, excluded).path.name == "fold0"
    with pytest.raises(tfmel.UserError, match="would leak"):
        teacher.find_leak_free_fold(0, excluded)


@pytest.mark.parametrize(
    "settings", [{}, {"positive_share": None}, {"positive_share": None, "positive_weight": "balanced"}]
)
def test_multiclass_odds_ratio_leads_to_an_equal_prior(locked_records, settings):
    _ = select_devices().strategy
    from tfmel.training.epoch_sampler import EpochSampler

    pool = ImagePool(locked_records, [], load_config("demo", settings))
    split = pool.create_split(0)
    sampler = EpochSampler(pool, split, len(split.training))
    # A network that ignores its input minimises the loss by predicting the normalised sum of the targets.
    totals = sampler.plan_epoch(0).columns["targets"].reshape(-1, 3).sum(axis=0)
    np.testing.assert_allclose(adjust_prevalence(totals / totals.sum(), sampler.odds_ratio), 1 / 3, atol=1e-6)


def test_multiclass_pseudo_labels_follow_the_class_prior(locked_records):
    pool = ImagePool(locked_records, [], load_config("demo", {"pseudo_share": 0.5}))
    scores = np.random.default_rng(0).dirichlet(np.ones(3), 200)
    labels = pool.compute_pseudo_labels(scores, np.array([0.7, 0.2, 0.1]))
    assert list(np.bincount(labels + 1)) == [100, 70, 20, 10]
    assert set(np.flatnonzero(labels == 2)) == set(np.argsort(-scores[:, 2])[:10])


def test_pool_refuses_another_task_and_two_class_settings(locked_records, records):
    with pytest.raises(tfmel.UserError, match="same --task"):
        ImagePool(locked_records, [open_records(records)], load_config("demo"))
    with pytest.raises(tfmel.UserError, match="Set smote=0"):
        ImagePool(locked_records, [], load_config("demo", {"smote": 0.5}))
