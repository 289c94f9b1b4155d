"""Stratification on every class, the locked test set, leave-one-clinic-out and the flow of images."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
from helpers import save_images
from sklearn.model_selection import StratifiedGroupKFold

import tfmel
from tfmel.config.task import MELANOMA_TASK, Task
from tfmel.datasets.tfrecord_source import scan_shards
from tfmel.records.flow import Exclusion
from tfmel.splits.folds import SplitOptions, assign_folds
from tfmel.splits.indexing import open_records
from tfmel.splits.locked_set import LockedSelection

MULTICLASS_TASK = Task("multiclass", tuple("abcde"))


def split_rows(targets, patients, task=MELANOMA_TASK, fraction=None, where=(), duplicates=(), columns=(), **options):
    blank = dict.fromkeys(("lesion_id", "fold", "tfrecord", "sex", "source"), "")
    rows = {"image_name": [f"i{n}" for n in range(len(targets))], "patient_id": list(map(str, patients))}
    rows = pd.DataFrame(rows | blank | {"target": np.array(targets, float), "age_approx": np.nan, "split": "train"})
    hashes = np.zeros((len(rows), 256), "int8")
    for seed, pair in enumerate(duplicates):
        hashes[list(pair)] = np.random.default_rng(seed).integers(-127, 128, 256)
    options = SplitOptions(locked=LockedSelection.from_options(fraction, where), **options)
    return assign_folds(rows.assign(**dict(columns)), hashes, options, task)


def sample_cohort(seed):
    rng = np.random.default_rng(seed)
    return rng.choice(5, 1000, p=[0.03, 0.7, 0.15, 0.1, 0.02]), rng.integers(350, size=1000)


@pytest.mark.parametrize("seed", range(3))
def test_assign_folds_stratifies_every_class_as_well_as_scikit_learn(seed):
    targets, patients = sample_cohort(seed)
    table = split_rows(targets, patients, MULTICLASS_TASK).table
    reference = [np.bincount(targets[rows]) for _, rows in StratifiedGroupKFold(5).split(targets, targets, patients)]
    assert set(table.groupby("patient_id").fold.nunique()) == {1}
    spreads = np.ptp(pd.crosstab(table.fold, table.target).to_numpy(), axis=0)
    assert (spreads <= np.maximum(np.ptp(reference, axis=0), 2)).all()


def test_assign_folds_names_classes_that_are_too_rare(capsys):
    split_rows([0, 1, 2] * 6 + [3, 3, 4, 4], [*range(20), 20, 20], MULTICLASS_TASK, fold_count=3)
    first, second = (line for line in capsys.readouterr().out.splitlines() if "The class" in line)
    assert "'d' has 2 training images, and none in fold" in first and "no model" not in first
    assert "'e' has 2 training images" in second and "no model both learns and validates it" in second


@pytest.mark.parametrize("fraction", [0.1, 0.25, 0.5])
def test_test_fraction_locks_whole_groups_of_every_class(fraction):
    targets, patients = sample_cohort(0)
    duplicates = np.arange(40).reshape(20, 2)
    tables = [
        split_rows(targets, patients, MULTICLASS_TASK, fraction, (), duplicates, seed=seed).table for seed in (0, 1)
    ]
    is_locked = tables[0].split == "locked"
    assert set(is_locked.groupby(patients).nunique()) == {1} and (tables[0].fold[is_locked] == -1).all()
    assert all(is_locked[first] == is_locked[second] for first, second in duplicates)
    np.testing.assert_allclose(np.bincount(targets[is_locked]), fraction * np.bincount(targets), atol=2)
    assert (tables[0].split != tables[1].split).any() and tables[0].fold[~is_locked].nunique() == 5


def test_test_where_locks_matching_images_and_their_groups(capsys):
    columns = {"table:Clinic": list("AAAAAABBCC"), "table:year": ["2020", "2021.0"] * 5}

    def list_locked(where):
        table = split_rows(
            [0, 1] * 5, [0, 1, 2, 3, 4, 5, 5, 7, 8, 9], where=where, duplicates=[(0, 7)], columns=columns
        )
        return np.flatnonzero(table.table.split == "locked").tolist()

    assert list_locked("clinic=b") == [0, 5, 6, 7]
    assert "Also locked 2 images of the same patient, lesion or duplicate" in capsys.readouterr().out
    assert list_locked(["clinic=B", "clinic=C"]) == [0, 5, 6, 7, 8, 9]
    assert list_locked({"clinic": "C", "year": [2021]}) == [9]
    for where, message in (
        ("clinic=D", "Its values are: A, B, C"),
        ("ward=B", "no column 'ward'"),
        ("clinic", "takes COLUMN=VALUE"),
        (["year=2020", "year=2021"], "locks 10 of the 10"),
    ):
        with pytest.raises(tfmel.UserError, match=message):
            list_locked(where)


def test_fold_column_holds_out_each_clinic_and_nothing_else():
    clinics = ["North", "North", "north", "", "South", "South", "South", "West", "West", ""]
    patients = [0, 0, 1, 1, 0, 5, 6, 7, 8, 9]
    assignment = split_rows([0, 1] * 5, patients, columns={"fold": clinics}, fold_column="clinic")
    assert assignment.fold_names == {0: "North", 1: "South", 2: "West"}
    assert assignment.table.fold.to_dict() == {0: 0, 1: 0, 2: 0, 3: 0, 5: 1, 6: 1, 7: 2, 8: 2}
    assert assignment.excluded_counts == {Exclusion.CROSS_FOLD: 1, Exclusion.NO_FOLD: 1}
    numbered = split_rows([0, 1] * 2, range(4), columns={"fold": list("3377")}, fold_column="centre")
    assert numbered.fold_names == {3: "centre 3", 7: "centre 7"}


def test_pack_stores_the_locked_set_fold_names_and_flow(tmp_path):
    source = save_images(tmp_path / "set", [f"i{n}.jpg" for n in range(17)])
    shutil.copy(source / "i0.jpg", source / "unlisted.jpg")
    (source / "i12.jpg").write_text("not an image")
    diagnoses = [*["melanoma", "nevus"] * 6, "nevus", "melanoma?", "Indeterminate", "nevus", "nevus", "nevus"]
    table = pd.DataFrame({"image": [f"i{n}" for n in range(18)], "dx": diagnoses, "age": np.arange(18) + 40})
    table = table.assign(clinic=[*"AAAABBBBCCCCAAA", "", "A", "A"], patient=np.arange(18) // 2 * 2 + (table.index > 11))
    table.loc[15, "patient"] = 99
    labels = [table, pd.DataFrame({"image": ["i16"], "dx": ["melanoma"]})]
    options = {"labels": labels, "size": 16, "skip_bad": True, "fold_column": "clinic", "test_where": "clinic=B"}
    records = open_records(tfmel.pack(source, tmp_path / "records", **options))

    locked = records.index[records.index.split == "locked"]
    assert locked.image_name.tolist() == ["i4", "i5", "i6", "i7"] and locked.fold.isna().all()
    assert scan_shards(list(records.directory.glob("locked*")))[0].target.tolist() == list("1010")
    assert len(scan_shards(list(records.directory.glob("train*")))[0]) == 8
    assert records.fold_names == {0: "A", 1: "C"} and records.study["test_selection"] == "clinic=B"
    assert (records.flow["read"], records.flow["kept"]) == (19, 12)
    unused_reasons = {Exclusion.DUPLICATE, Exclusion.RARE_CLASS, Exclusion.CROSS_FOLD}
    assert records.flow["excluded"] == dict.fromkeys(set(Exclusion) - unused_reasons, 1)
    cohort = {(row["split"], row["class"]): row for row in records.flow["cohort"]}
    assert (cohort["locked", None]["images"], cohort["locked", None]["patients"]) == (4, 2)
    assert cohort["train", "melanoma"]["age"] == {"median": 45, "q1": 41.5, "q3": 48.5, "missing": 0}
    assert json.loads((records.directory / "manifest.json").read_text())["task"]["name"] == "melanoma"

    repacked = open_records(tfmel.pack(records.directory, tmp_path / "again", size=16))
    assert set(repacked.index.image_name[repacked.index.split == "locked"]) == set(locked.image_name)
