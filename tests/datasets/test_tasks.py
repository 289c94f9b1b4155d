"""The targets of each task, from each kind of source."""

import numpy as np
import pandas as pd
import pytest
from helpers import save_images

import tfmel
from tfmel.config.task import MALIGNANCY_TASK, Task
from tfmel.datasets.class_names import match_classes
from tfmel.datasets.ingestion import ingest_dataset
from tfmel.datasets.labelling import NO_LABELS, Labelling
from tfmel.datasets.standalone_tables import read_metadata_rows
from tfmel.splits.indexing import open_records

HAM_CLASSES = ("akiec", "bcc", "bkl", "df", "mel", "nv", "vasc")


def create_source(directory, *tables, images=None):
    """Each table is its lines, separated by `;`. The images are empty files, by default those of the first table."""
    for index, text in enumerate(tables):
        (directory / f"table{index}.csv").write_text("\n".join(line.strip() for line in text.split(";")))
    for name in images or [line.split(",")[0].strip() for line in tables[0].split(";")[1:]]:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / f"{name}.jpg").write_text(name)
    return directory


def ingest(source, task=None, target_column=None, **options):
    overrides = {"target": target_column} if target_column else {}
    return ingest_dataset(source, (), overrides, Labelling.from_options(task, target_column, **options))


def get_class_names(dataset):
    names = dataset.table.target.map(dict(enumerate(dataset.task.classes))).fillna("")
    return dict(zip(dataset.table.image_name, names, strict=True))


@pytest.mark.parametrize(
    ("tables", "expected_targets", "error_count"),
    [
        (["image,dx; a,mel; b,bcc; c,nv; d,akiec; e,Bowen disease"], "11001", 0),
        (["image,target; a,1; b,0"], "10", 0),
        (["image,target,diagnosis; a,1,melanoma; b,0,bcc; c,0,nevus"], "110", 0),
        (["image,target,diagnosis; a,1,melanoma; b,0,bcc; c,0,"], "11", 1),  # c may be another BCC
        (["image,target; a,1; b,0; c,0", "image,dx; b,scc; c,nevus"], "110", 0),
        (["image,target,iddx_1,iddx_3; a,1,Malignant,Basal cell carcinoma; b,0,Indeterminate,; c,0,Benign,"], "100", 0),
        (["image,benign_malignant; a,malignant; b,benign"], "10", 0),
        (["image,MEL,NV,BCC; a,1,0,0; b,0,1,0; c,0,0,1"], "101", 0),
        (["image_id,melanoma,seborrheic_keratosis; a,1,0; b,0,1; c,0,0"], "100", 0),
        (["image,is_melanoma; a,1; b,0"], "1", 1),
        (["image,malignant,dx; a,1,nevus; b,0,bcc; c,1,"], "1", 2),
    ],
)
def test_malignancy_is_positive_for_any_cancer(tables, expected_targets, error_count, tmp_path):
    dataset = ingest(create_source(tmp_path, *tables), "malignancy")
    assert dataset.task == MALIGNANCY_TASK and len(dataset.errors) == error_count
    assert "".join(dataset.table.target.astype(int).astype(str)) == expected_targets


def test_malignancy_reads_class_directories_and_corrects_a_melanoma_column(tmp_path):
    source = create_source(tmp_path, images=["bcc/a", "bcc/b", "melanoma/c", "nevus/d"])
    assert ingest(source, "malignancy").table.target.tolist() == [1, 1, 1, 0]
    (source / "labels.csv").write_text("image,target\na,0\nb,0\nc,1\nd,0")
    assert ingest(source, "malignancy").table.target.tolist() == [1, 1, 1, 0]


@pytest.mark.parametrize(
    ("table", "target_column", "expected_names"),
    [
        ("image,dx,target; a,mel,1; b,nv,0; c,NV.,0; d,nv,0", None, ["mel", "nv", "nv", "nv"]),
        ("image,dx,Grade; a,mel,none; b,nv,10; c,nv,9.0; d,nv,9", "grade", ["none", "10", "9", "9"]),
        ("image,MEL,NV,BCC; a,1.0,0.0,0.0; b,0.0,0.0,1.0", None, ["MEL", "BCC"]),
        ("image,melanoma,seborrheic_keratosis; a,1,0; b,0,0", None, ["melanoma", "nevus"]),
        ("image,label; a,2; b,0; c,1", None, ["2", "0", "1"]),
        ("image,diagnosis_1,diagnosis_3,diagnosis_4; a,Benign,Nevus,Spitz; b,Benign,,", None, ["Nevus", "Benign"]),
    ],
)
def test_multiclass_reads_the_class_as_written(table, target_column, expected_names, tmp_path):
    dataset = ingest(create_source(tmp_path, table), "multiclass", target_column)
    assert list(get_class_names(dataset).values()) == expected_names and not dataset.errors


@pytest.mark.parametrize(
    ("images", "expected_names"),
    [
        (["train/eczema/a", "train/ulcer/b", "val/ulcer/c", "test/d"], ["eczema", "ulcer", "ulcer", ""]),
        (["benign/nevus/a", "malignant/bcc/b", "malignant/melanoma/c"], ["nevus", "bcc", "melanoma"]),
        (["set/0/patient_1/a", "set/1/patient_2/b"], ["0", "1"]),
    ],
)
def test_multiclass_reads_class_directories(images, expected_names, tmp_path):
    dataset = ingest(create_source(tmp_path, images=images), "multiclass")
    assert [name for _, name in sorted(get_class_names(dataset).items())] == expected_names


def test_multiclass_reads_medmnist_arrays(tmp_path):
    np.savez(tmp_path / "dermamnist.npz", train_images=np.zeros((7, 8, 8, 3), "uint8"), train_labels=np.arange(7))
    assert ingest(tmp_path, "multiclass").task.classes == HAM_CLASSES


def test_multiclass_lists_bad_rows_and_leaves_out_rare_classes(tmp_path):
    tables = "image,dx; a,x; b,x; c,y; d,y; e,z; f,; g,x", "image,dx; g,y"
    dataset = ingest(create_source(tmp_path, *tables), "multiclass", min_class_size=2)
    assert dataset.task.classes == ("x", "y") and len(dataset.table) == 4
    assert "f: no class" in dataset.errors[0] and "labelled both x and y" in dataset.errors[1]


@pytest.mark.parametrize(
    ("options", "expected_classes", "expected_targets"),
    [
        ({"target_column": "dx", "positive": "BCC"}, ("not BCC", "BCC"), [1, 0, 0]),
        ({"task": "binary", "positive": ["scc", "bcc"]}, ("other", "bcc or scc"), [1, 1, 0]),
        ({"task": "binary", "target_column": "ulcer"}, ("not ulcer", "ulcer"), [0, 1, 1]),
        ({"target_column": "grade", "positive": 3}, ("not grade 3", "grade 3"), [0, 0, 1]),
        ({"target_column": "ulcer"}, ("not ulcer", "ulcer"), [0, 1, 1]),  # the diagnoses show that it is not melanoma
    ],
)
def test_binary_names_its_positive_class(options, expected_classes, expected_targets, tmp_path):
    source = create_source(tmp_path, "image,dx,ulcer,grade; a,bcc,no,1; b,scc,Y,2; c,mel,yes,3.0")
    dataset = ingest(source, **options)
    assert dataset.task == Task("binary", expected_classes) and dataset.table.target.tolist() == expected_targets
    assert dataset.table.diagnosis.tolist() == ["BCC", "SCC", "melanoma"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"task": "binary", "target_column": "dx"}, "needs --positive, with one or more of bcc, scc"),
        ({"target_column": "dx", "positive": "bbc"}, "No label is 'bbc'.*bcc, scc"),
        ({"task": "binary"}, "found no labels"),
        ({"task": "multiclass", "target_column": "ward"}, "only the class 'A'"),
        ({"task": "multiclass", "positive": "bcc"}, "Remove one"),
        ({"task": "cancer"}, "must be one of"),
        ({"min_class_size": 3}, "needs --task multiclass"),
    ],
)
def test_ingest_dataset_rejects_an_undefined_task(options, message, tmp_path):
    with pytest.raises(tfmel.UserError, match=message):
        ingest(create_source(tmp_path, "image,dx,ward; a,bcc,A; b,scc,A"), **options)


def test_multiclass_rejects_ambiguous_directories(tmp_path):
    with pytest.raises(tfmel.UserError, match=r"\(north, south\) or \(eczema, ulcer\)"):
        ingest(create_source(tmp_path, images=["north/eczema/a", "south/ulcer/b"]), "multiclass")


def test_stored_labelling_maps_another_source_to_the_same_classes(tmp_path):
    source = create_source(tmp_path, "image,histology,truth; a,Melanoma in situ,0; b,NEVUS,0; c,BCC,1; d,Milium,0")
    stored = Task("multiclass", HAM_CLASSES).to_stored() | {"labelling": {"target_column": "dx"}}
    dataset = ingest_dataset(source, labelling=Labelling.from_stored(stored))
    assert get_class_names(dataset) == {"a": "mel", "b": "nv", "c": "bcc"} and "'Milium' is not" in dataset.errors[0]

    stored = Task("binary", ("not bcc", "bcc")).to_stored() | {
        "labelling": {"target_column": "dx", "positive": ["bcc"]}
    }
    for overrides in ({}, {"target": "truth"}):
        assert ingest_dataset(source, (), overrides, Labelling.from_stored(stored)).table.target.tolist() == [
            0,
            0,
            1,
            0,
        ]


def test_stored_labelling_does_not_take_another_boolean_column(tmp_path):
    stored = Task("binary", ("not ulcer", "ulcer")).to_stored() | {"labelling": {"target_column": "ulcer"}}
    dataset = ingest_dataset(create_source(tmp_path, "image,target; a,1; b,0"), labelling=Labelling.from_stored(stored))
    assert dataset.table.target.isna().all()


def test_match_classes_does_not_widen_a_subtype():
    classes = ["melanoma in situ", "pigmented bcc"]
    assert match_classes(["invasive melanoma", "bcc", "Pigmented_BCC"], classes) == {"Pigmented_BCC": "pigmented bcc"}


def test_read_metadata_rows_ignores_labels_on_request():
    table = pd.DataFrame({"image": list("abcd"), "label": [2, 3, 4, 5], "age": [50.0, None, 60, 70]})
    assert read_metadata_rows(table, labelling=NO_LABELS).age_approx.fillna(0).tolist() == [50, 0, 60, 70]


def test_pack_keeps_or_changes_the_task_of_source_records(tmp_path):
    source = save_images(tmp_path / "set", [f"{name}/{name}{n}.jpg" for name in ("bcc", "mel", "nv") for n in range(2)])
    packed = tfmel.pack(source, tmp_path / "multiclass", size=16, folds=2, task="multiclass")
    assert pd.read_csv(packed / "index.csv").target.tolist() == ["bcc", "bcc", "mel", "mel", "nv", "nv"]
    for options, expected_name, expected_targets in (
        ({}, "multiclass", [0, 1, 2]),
        ({"task": "melanoma"}, "melanoma", [0, 1, 0]),
        ({"task": "malignancy"}, "malignancy", [1, 1, 0]),
        ({"positive": "bcc"}, "binary", [1, 0, 0]),
    ):
        first = tfmel.pack(packed, tmp_path / "first", size=16, **options)
        for records in map(open_records, (first, tfmel.pack(first, tmp_path / "second", size=16))):
            assert records.task.name == expected_name
            assert records.index.sort_values("image_name").target[::2].tolist() == expected_targets


def test_flags_select_columns_of_a_patient_table(tmp_path):
    images = "image,patient_id,dx,fold; a,p,mel,0; b,p,nv,0; c,q,bcc,1"
    source = create_source(tmp_path, images, "patient_id,transplant,clinic; p,yes,North; q,no,South")
    overrides = {"target": "transplant", "fold": "clinic"}
    table = ingest_dataset(source, (), overrides, Labelling.from_options("binary", "transplant")).table
    assert table.target.tolist() == [1, 1, 0] and table.diagnosis.tolist() == ["melanoma", "nevus", "BCC"]
    assert table.fold.tolist() == ["North", "North", "South"]
