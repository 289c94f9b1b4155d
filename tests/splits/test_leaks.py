import numpy as np
import pandas as pd
import pytest
from helpers import read_image_index
from PIL import Image

import tfmel
from tfmel.artifacts.run import RunDirectory
from tfmel.datasets.synthetic import generate_dataset
from tfmel.splits.leakage import LeakageFilter


def filter_external_rows(main, external, duplicates=()):
    """Validate on the first main image. Returns the external rows still trained on, and the counts."""
    defaults = {"patient_id": "", "lesion_id": "", "sex": "", "age_approx": np.nan, "target": 0}
    rows = [defaults | {"image_name": f"main{n}", "source": "0"} | row for n, row in enumerate(main)]
    rows += [defaults | {"image_name": f"other{n}", "source": "1"} | row for n, row in enumerate(external)]
    perceptual_hashes = np.random.default_rng(0).integers(-127, 128, (len(rows), 256), "int8")
    for first, second in duplicates:
        perceptual_hashes[len(main) + second] = perceptual_hashes[first]
    kept, counts = LeakageFilter(pd.DataFrame(rows), perceptual_hashes, np.zeros(len(rows))).filter_rows(
        np.arange(1, len(rows)), np.array([0])
    )
    return [row - len(main) for row in kept if row >= len(main)], {link_type: n for link_type, n in counts.items() if n}


def test_filter_rows_excludes_and_counts_each_link_type():
    main = [{"image_name": "ISIC_0000017", "patient_id": "IP_0000001", "lesion_id": "HAM_0000001"}]
    external = [
        {"image_name": "ISIC_0000017_downsampled"},
        {"patient_id": "IP_0000001"},
        {"lesion_id": "HAM_0000001"},
        {"lesion_id": "other"},  # a duplicate
        {"lesion_id": "other"},  # another image of that duplicate's lesion
        {"patient_id": "IP_0000002"},
    ]
    assert filter_external_rows(main, external, [(0, 3)]) == (
        [5],
        {"name": 1, "patient": 1, "lesion": 1, "content": 1, "chain": 1},
    )


def build_rows(column, ids, sexes):
    sex_names = {"m": "male", "f": "female", "-": ""}
    return [{column: value, "sex": sex_names[sex]} for value, sex in zip(ids.split(), sexes, strict=True)]


@pytest.mark.parametrize(
    ("ids", "main_sexes", "external_sexes", "duplicates", "names_are_linked"),
    [
        ("1 2 3 4", "----", "----", [], False),  # each source's own counter
        ("1 2 3 4", "mmmm", "mmmm", [], False),
        ("1 2 3 4", "mfmf", "mfmf", [], True),  # the metadata agrees
        ("1 2 3 4", "----", "----", [(2, 2)], True),  # a duplicate has the same id
        ("P1 P2 P3 P4", "----", "----", [], True),  # no evidence either way
        ("P1 P2 P3 P4", "mfmf", "mmff", [], False),
        ("P1 P2 P3 P4", "----", "----", [(2, 3)], False),
    ],
)
@pytest.mark.parametrize("column", ["image_name", "patient_id", "lesion_id"])
def test_filter_rows_links_colliding_ids_always_and_names_by_evidence(
    column, ids, main_sexes, external_sexes, duplicates, names_are_linked
):
    kept, _ = filter_external_rows(
        build_rows(column, ids, main_sexes), build_rows(column, ids, external_sexes), duplicates
    )
    assert kept == ([1, 2, 3] if names_are_linked or column != "image_name" else [0, 1, 2, 3])


@pytest.mark.parametrize(("offset", "expected_excluded"), [(0, [0, 1]), (1, [])])
def test_filter_rows_links_lesion_counters_only_if_patients_correspond(offset, expected_excluded):
    main = [{"patient_id": f"a{n // 2}", "lesion_id": str(n)} for n in range(40)]
    external = [{"patient_id": f"b{(n + offset) // 2}", "lesion_id": f"{n:03d}"} for n in range(40)]
    assert sorted(set(range(40)) - set(filter_external_rows(main, external)[0])) == expected_excluded


@pytest.fixture(scope="module")
def duplicated_records(tmp_path_factory):
    """A set whose labels are noise, and external records of its renamed, resized duplicate and of unrelated images."""
    directory = tmp_path_factory.mktemp("leaky")
    table = pd.read_csv(generate_dataset(directory / "main", 320, 0, size=64) / "train.csv")[["image_name"]]
    table["target"] = np.random.default_rng(0).permutation(320) % 2
    table.to_csv(directory / "main/train.csv", index=False)
    for number, row in enumerate(table.itertuples()):
        (path := directory / f"copy/{row.target}/renamed{number}.jpg").parent.mkdir(parents=True, exist_ok=True)
        Image.open(directory / f"main/jpeg/train/{row.image_name}.jpg").resize((56, 56)).save(path, quality=85)
    generate_dataset(directory / "unrelated", 20, 0, seed=1)
    sizes = {"main": 32, "copy": 40, "unrelated": 48}
    return [
        tfmel.pack(directory / name, directory / f"{name}-records", size=size, folds=2) for name, size in sizes.items()
    ]


def test_leakage_filter_keeps_auc_at_chance_with_duplicated_external_set(
    duplicated_records, tmp_path, monkeypatch, reuse_models
):
    main, *external = duplicated_records
    arguments = {"config": "demo", "external": external, "fold": 0, "set": MEMORIZING_CONFIG}
    summary = tfmel.train(main, tmp_path / "filtered", **arguments)
    assert summary["folds"]["0"]["left_out"]["content"] == 160
    assert summary["folds"]["0"]["images"] == {"training": 160 + 160 + 20, "validation": 160}
    assert abs(summary["auc"] - 0.5) < 0.12

    monkeypatch.setattr(LeakageFilter, "filter_rows", lambda self, training, validation: (training, {}))
    assert tfmel.train(main, tmp_path / "unfiltered", **arguments)["auc"] > 0.75


MEMORIZING_CONFIG = {
    "schedule": "one-cycle",
    "epochs": 40,
    "lr": 0.02,
    "augment": "none",
    "tta": 1,
    "positive_share": None,
}


def test_train_applies_external_images_and_validate_external(records, duplicated_records, tmp_path, reuse_models):
    unrelated, arguments = duplicated_records[2], {"config": "demo", "epochs": 1, "tta": 1}
    summary = tfmel.train(records, tmp_path / "a", external=unrelated, fold=0, external_images="malignant", **arguments)
    assert summary["folds"]["0"]["images"]["training"] == (read_image_index(records).fold != 0).sum() + 4

    summary = tfmel.train(records, tmp_path / "b", external=[unrelated, records], validate_external=True, **arguments)
    oof = pd.read_csv(tmp_path / "b/oof.csv")
    assert oof.source.value_counts().to_dict() == {"main": 144, "external1": 20} and oof.image_name.is_unique
    assert set(summary["auc_by_source"]) == {"main", "external1"}


def test_train_resumes_when_filter_shortens_interrupted_epoch(records, tmp_path, monkeypatch, reuse_models):
    """A later version may find links that the version which started the run did not."""
    arguments = {"config": "demo", "fold": 0, "epochs": 1, "freeze_epochs": 0, "batch_size": 16, "tta": 1}
    with monkeypatch.context() as patch:
        patch.setattr(
            "tfmel.training.fold_loop.FoldLoop.score_validation", lambda self: None
        )  # as if stopped during validation
        tfmel.train(records, tmp_path, time_limit="1h", **arguments)
    assert RunDirectory(tmp_path).get_fold(0).read_progress().step == 6
    monkeypatch.setattr(LeakageFilter, "filter_rows", lambda self, training, validation: (training[8:], {}))
    assert tfmel.train(records, tmp_path, **arguments)["folds_held"] == [0]
