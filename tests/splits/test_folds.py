import numpy as np
import pandas as pd
import pytest
from sklearn.model_selection import KFold

from tfmel.datasets.rows import read_rows
from tfmel.datasets.tables import read_table
from tfmel.splits.folds import SplitOptions, assign_folds
from tfmel.utils.errors import UserError


def assign_test_folds(rows, count=None, duplicates=(), fold_column=None):
    rows = rows.reset_index(drop=True).assign(split="train")
    rows["source"] = rows.get("source", "")
    perceptual_hashes = np.random.default_rng(0).integers(-127, 128, (len(rows), 256), "int8")
    for first, second in duplicates:
        perceptual_hashes[second] = perceptual_hashes[first]
    return assign_folds(rows, perceptual_hashes, SplitOptions(count, 42, fold_column)).table


def generate_rows(count, seed=0, **columns):
    rng = np.random.default_rng(seed)
    blank = dict.fromkeys(("patient_id", "lesion_id", "fold", "tfrecord", "sex"), "")
    defaults = {"image_name": [f"i{n}" for n in range(count)], "target": rng.random(count) < 0.2, "age_approx": np.nan}
    return pd.DataFrame(defaults | blank | columns).astype({"target": float})


def test_assign_folds_balances_siim_2020(data):
    table = assign_test_folds(read_rows(read_table(data / "tables/siim2020_train.csv", {})))
    folds = table.groupby("fold")
    assert set(table.groupby("patient_id").fold.nunique()) == {1}
    assert np.ptp(folds.target.sum()) <= 2 and np.ptp(folds.size()) <= 0.01 * folds.size().min()
    patients = table.groupby(["fold", "patient_id"]).size().groupby("fold")
    assert np.ptp(patients.size()) <= 10 and np.ptp(patients.median()) <= 1


def test_assign_folds_matches_kfold_of_shard_numbers(data):
    rows = read_rows(read_table(data / "tables/deotte_2020_train.csv", {}))
    table = assign_test_folds(rows[rows.tfrecord != "-1"])
    for fold, (_, shards) in enumerate(KFold(5, shuffle=True, random_state=42).split(range(15))):
        assert set(table.tfrecord[table.fold == fold].astype(int)) == set(shards)


@pytest.mark.parametrize("seed", range(8))
def test_assign_folds_keeps_groups_together_in_any_row_order(seed):
    rng = np.random.default_rng(seed)
    ids = {
        name: [f"{name}{n}" if n < 200 else "" for n in rng.integers(id_count, size=300)]
        for name, id_count in (("patient_id", 260), ("lesion_id", 900))
    }
    rows, duplicates = generate_rows(300, seed, **ids), rng.permutation(300)[:20].reshape(10, 2)
    table = assign_test_folds(rows, 4, duplicates)
    for name in ("patient_id", "lesion_id", "group"):
        assert set(table[table[name] != ""].groupby(name).fold.nunique()) == {1}
    assert all(table.fold[first] == table.fold[second] for first, second in duplicates) and table.fold.nunique() == 4
    assert list(assign_test_folds(rows, 4).fold) == list(assign_test_folds(rows[::-1], 4).fold[::-1])


def test_assign_folds_keeps_fold_column_and_fills_missing_values():
    predefined = [str(n % 3) for n in range(28)]
    table = assign_test_folds(
        generate_rows(30, fold=[*predefined, "", ""], patient_id=[f"p{n % 27}" for n in range(29)] + ["new"])
    )
    assert list(table.fold[:29]) == [*map(int, predefined), 1] and table.fold[29] in (0, 1, 2)


def test_assign_folds_replaces_fold_column_that_splits_patients(capsys):
    table = assign_test_folds(
        generate_rows(60, fold=[str(n % 5) for n in range(60)], patient_id=[f"p{n // 3}" for n in range(60)])
    )
    assert set(table.groupby("patient_id").fold.nunique()) == {1} and table.fold.nunique() == 5
    assert "splits 20 patients" in capsys.readouterr().out


def test_assign_folds_joins_duplicates_and_logs_label_conflicts(capsys):
    table = assign_test_folds(generate_rows(6, fold=list("012012"), target=[1, 0, 0, 0, 0, 0]), duplicates=[(0, 5)])
    assert list(table.fold) == [0, 1, 2, 0, 1, 0]
    assert "conflicting labels, kept as labelled: (i0, i5)" in capsys.readouterr().out


ID_SPELLINGS = ["{}", "{:03d}", "{:06d}", " {} "], ["P{}", "p-{:03d}", "P_{:04d}", "p {}", "\uff30{:02d}"]


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("column", ["patient_id", "lesion_id"])
def test_assign_folds_groups_ids_across_sources_spellings_and_typos(column, seed):
    rng, spellings = np.random.default_rng(seed), ID_SPELLINGS[seed % 2]
    true_ids = rng.integers(rng.integers(8, 60), size=120)
    rows = generate_rows(
        120,
        seed,
        source=rng.choice(["2023", "2024", "2025"], 120),
        sex=np.where((true_ids % 2 == 0) ^ (rng.random(120) < 0.2), "male", "female"),
        **{column: [rng.choice(spellings).format(true_id) for true_id in true_ids]},
    )
    table = assign_test_folds(rows)
    assert set(table.groupby(true_ids).fold.nunique()) == {1}
    assert table.group.nunique() == len(set(true_ids))


def test_assign_folds_separates_ids_that_differ_in_digit_grouping():
    table = assign_test_folds(generate_rows(6, patient_id=["1-23", "12-3", "123", "1230", "0", "#"]))
    assert table.group.nunique() == 6


def test_assign_folds_separates_lesion_numbers_that_restart_for_each_patient():
    rows = generate_rows(60, patient_id=[f"p{n // 3}" for n in range(60)], lesion_id=list("123") * 20)
    assert assign_test_folds(rows).group.nunique() == 20


def test_assign_folds_moves_an_image_to_the_fold_of_its_lesion(capsys):
    clinics, lesions = list("AAAABBBBCCCC"), [f"lesion{n}" for n in range(12)]
    lesions[0] = lesions[9] = lesions[8]
    table = assign_test_folds(generate_rows(12, fold=clinics, lesion_id=lesions), fold_column="cv_fold")
    assert list(table.fold) == [2, 0, 0, 0, 1, 1, 1, 1, 2, 2, 2, 2]
    assert "Moved 1 image to the fold of the same patient, lesion or duplicate: i0" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("patient_size", "fold_count", "cause"), [(3, None, "splits 20 patients"), (1, 4, "gives 5 of the 4 folds")]
)
def test_assign_folds_rejects_unusable_required_fold_column(patient_size, fold_count, cause):
    rows = generate_rows(60, fold=list("ABCDE") * 12, patient_id=[f"p{n // patient_size}" for n in range(60)])
    with pytest.raises(UserError, match=f"{cause}.*Omit --fold-column"):
        assign_test_folds(rows, fold_count, fold_column="cv_fold")
