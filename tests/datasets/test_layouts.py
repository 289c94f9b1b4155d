"""Directory layouts, container files, and the layouts of public data sets."""

import io
import shutil

import h5py
import numpy as np
import pytest
from PIL import Image

import tfmel
from tfmel.datasets.ingestion import ingest_dataset
from tfmel.datasets.synthetic import generate_lesion


def create_files(root, paths, tables=None):
    """Write a distinct image at each of the space-separated `paths`, and the text of each of `tables`."""
    for seed, path in enumerate(paths.split()):
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        generate_lesion(np.random.default_rng(seed), False, 16).save(root / path)
    for path, text in (tables or {}).items():
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_text(text)
    return root


def summarize_source(root, *labels):
    """Return `name=target` for each image, in upper case for the test split, with `?` for no target."""
    dataset = ingest_dataset(root, labels)
    assert not dataset.errors
    rows = dataset.table.itertuples()
    items = [(row.split, f"{row.image_name}={row.target:.0f}".replace("nan", "?")) for row in rows]
    return " ".join(sorted(item.upper() if split == "test" else item for split, item in items))


@pytest.mark.parametrize(
    ("paths", "expected"),
    [
        ("melanoma_cancer_dataset/MEL/a.jpg melanoma_cancer_dataset/SEK/b.jpg", "a=1 b=0"),
        ("melanoma/train/MEL/a.jpg melanoma/train/NEV/b.jpg other_set/nevus/c.jpg", "a=1 b=0 c=0"),
        ("melanoma/1/a.jpg melanoma/0/b.jpg", "a=1 b=0"),
        ("train/melanoma/0/a.jpg train/melanoma/1/b.jpg val/melanoma/0/c.jpg", "a=0 b=1 c=0"),
        ("melanoma/0/a.jpg benign/1/b.jpg", "a=1 b=0"),
        ("malignant/melanoma/a.jpg malignant/bcc/b.jpg benign/x/c.jpg", "a=1 b=0 c=0"),
        ("melanoma/dermis/a.jpg notmelanoma/dermis/b.jpg", "a=1 b=0"),
        ("2_melanoma_images/a.jpg 1_nevus_images/b.jpg", "a=1 b=0"),
        ("0/nevus/a.jpg 1/nevus/b.jpg 1/melanoma/c.jpg", "a=0 b=0 c=1"),
        ("train/yes/a.jpg train/no/b.jpg test/c.jpg test/images/d.jpg", "C=? D=? a=1 b=0"),
        ("melanoma/a.jpg", "a=1"),
        ("melanoma/test/a.jpg", "A=?"),
        ("patient1/a.jpg patient2/b.jpg", "A=? B=?"),
        ("test_data/train/mel/a.jpg test_data/val/nv/b.jpg test_data/test/nv/c.jpg", "C=0 a=1 b=0"),
    ],
)
def test_ingest_dataset_finds_class_level(tmp_path, paths, expected):
    assert summarize_source(create_files(tmp_path, paths)) == expected


@pytest.mark.parametrize(
    "paths",
    [
        "gutartig/a.jpg boesartig/b.jpg",
        "melanoma/foo/a.jpg melanoma/bar/b.jpg",
        "melanoma/nevus/a.jpg melanoma/foo/b.jpg",
        "train/mel/a.jpg train/nv/b.jpg test/foo/c.jpg",
        "benign/melanoma/a.jpg malignant/b.jpg",
        "melanoma/a.jpg malignant/b.jpg benign/c.jpg",
        "bcc/a.jpg malignant/b.jpg",
        "0/a.jpg 1/b.jpg 2/c.jpg",
        "1/a.jpg 2/b.jpg",
        "nevus/a.jpg melanoma/not_sure/b.jpg",
        "nevus/a.jpg melanoma/negative/b.jpg",
        "melanoma/a.jpg nevus/b.jpg docs/misc/c.jpg",
        "classA/a.jpg classB/b.jpg",
    ],
)
def test_pack_rejects_ambiguous_class_directories(tmp_path, paths):
    with pytest.raises(tfmel.UserError, match=r"look like classes|no recognised"):
        tfmel.pack(create_files(tmp_path / "set", paths), tmp_path / "records", size=16)


def test_ingest_dataset_accepts_table_of_names_for_unknown_directories(tmp_path):
    root = create_files(tmp_path, "smith/a.jpg jones/b.jpg", {"names.csv": "image\na\nb\n"})
    assert summarize_source(root, root / "names.csv") == "A=? B=?"


def test_ingest_dataset_leaves_out_masks_but_not_photographs_named_alike(tmp_path):
    root = create_files(tmp_path, "mel/a.jpg mel/a_superpixels.png nv/b_lesion.png nv/c.jpg nv/face_mask.jpg")
    (root / "nv/masks").mkdir()
    for path in ("mel/a_lesion.bmp", "nv/c.png", "nv/masks/other.png", "nv/c_lesion.png"):
        Image.fromarray(np.tri(16, dtype=bool)).save(root / path)
    assert summarize_source(root) == "a=1 b_lesion=0 c=0 face_mask=0"


@pytest.mark.parametrize("name", ["a_copy", "z_copy"])
@pytest.mark.parametrize("tables", [{}, {"labels.csv": "image,dx\nmel/1.jpg,mel\nnv/1.jpg,nv\n"}])
def test_ingest_dataset_reads_duplicated_tree_once(tmp_path, name, tables):
    root = create_files(tmp_path / "set", "mel/1.jpg nv/1.jpg", tables)
    shutil.copytree(root, tmp_path / name).rename(root / name)
    assert summarize_source(root) == "mel/1=1 nv/1=0"


LABELS = "image,dx\na,mel\nb,nv\n"
LAYOUTS = {
    "ISIC 2016": ("a.jpg b.jpg", {"truth.csv": "a,malignant\nb,benign\n"}, "a=1 b=0"),
    "no header, numbers": ("1.jpg 2.jpg", {"truth.csv": "1,1\n2,0\n"}, "1=1 2=0"),
    "ISIC 2024 official": (
        "Input/a.jpg Input/b.jpg Input/c.jpg",
        {
            "GroundTruth.csv": "isic_id,malignant\na,1.0\nb,1.0\nc,0.0\n",
            "Supplement.csv": "isic_id,iddx_1,iddx_3\na,Malignant,Melanoma in situ\n"
            "b,Malignant,Basal cell carcinoma\nc,Indeterminate,Atypical melanocytic neoplasm\n",
            "Input/metadata.csv": "isic_id,patient_id\na,P1\nb,P2\nc,P3\n",
        },
        "a=1 b=0 c=0",
    ),
    "MILK10k": (
        "Training_Input/IL_1/a.jpg Training_Input/IL_1/b.jpg Training_Input/IL_2/c.jpg Test_Input/IL_3/d.jpg",
        {
            "Training_GroundTruth.csv": "lesion_id,AKIEC,BEN_OTH,INF,MAL_OTH,MEL,NV,SCCKA\n"
            "IL_1,0,0,0,0,1,0,0\nIL_2,0,0,0,1,0,0,0\n",
            "Training_Metadata.csv": "lesion_id,isic_id,site\nIL_1,a,trunk\nIL_1,b,trunk\nIL_2,c,hand\n",
            "Training_Supplement.csv": "isic_id,diagnosis_full\nc,Collision - At least one malignant proliferation\n",
            "Test_Metadata.csv": "lesion_id,isic_id,site\nIL_3,d,foot\n",
        },
        "D=? a=1 b=1 c=0",
    ),
    "BCN20000": (
        "bcn_20k_train/a.jpg bcn_20k_train/b.jpg bcn_20k_test/c.jpg",
        {
            "bcn_20k_train.csv": "bcn_filename,diagnosis,lesion_id,split\na.jpg,MEL,1,train\nb.jpg,SCC,2,train\n",
            "bcn_20k_test.csv": "bcn_filename,lesion_id,split\nc.jpg,3,test\n",
        },
        "C=? a=1 b=0",
    ),
    "Derm7pt": (
        "images/FCL/a.jpg images/FCL/b.jpg images/FCL/c.jpg images/FCL/d.jpg",
        {
            "meta/meta.csv": "case_num,diagnosis,seven_point_score,clinic,derm\n"
            "1,melanoma (in situ),5,FCL/a.jpg,FCl/b.jpg\n2,melanosis,0,FCL/c.jpg,FCL/d.jpg\n",
            "meta/train_indexes.csv": "indexes\n0\n",
            "meta/test_indexes.csv": "indexes\n1\n",
        },
        "D=0 b=1",
    ),
    "PH2": (
        "a.bmp b.bmp",
        {
            "PH2_dataset.txt": "|| Name || Histological Diagnosis || Clinical Diagnosis || Asymmetry | Colors ||\n"
            "|| a || || 2 || 0 | 1 ||\n|| b || Blue nevus || 0 || 0 | 4 ||\n\nLegends for Clinical Diagnosis:\n"
            "\t0 - Common Nevus;\n"
        },
        "a=1 b=0",
    ),
    "Hugging Face": (
        "train/a.jpg test/b.jpg",
        {
            "train/metadata.jsonl": '{"file_name": "a.jpg", "label": 1}\n',
            "test/metadata.jsonl": '{"file_name": "b.jpg", "label": null}\n',
        },
        "B=? a=1",
    ),
    "row numbers that match files": ("1.jpg 2.jpg", {"t.csv": "id,shot,dx\n1,2.jpg,mel\n2,1.jpg,nv\n"}, "1=0 2=1"),
    "oof in the name": ("a.jpg b.jpg", {"proofread.csv": LABELS, "oof.csv": "image,target,pred\na,0,0.1\n"}, "a=1 b=0"),
    "predictions": ("a.jpg b.jpg", {"labels.csv": LABELS, "out.csv": "image_name,target\na,0.2\nb,0.7\n"}, "a=1 b=0"),
    "stale index": (
        "a.jpg b.jpg",
        {"labels.csv": LABELS, "index.csv": "image_name,split,fold,group,target,diagnosis\na,test,,a,0,nevus\n"},
        "a=1 b=0",
    ),
    "unnamed index": ("a.jpg b.jpg", {"t.csv": ",dx\na,mel\nb,nv\n"}, "a=1 b=0"),
    "cancer type": ("a.jpg b.jpg", {"t.csv": "image,cancer,type\na,1,melanoma\nb,1,BCC\n"}, "a=1 b=0"),
    "unrelated class": ("a.jpg b.jpg", {"t.csv": "image,class,dx\na,close-up,mel\nb,overview,nv\n"}, "a=1 b=0"),
    "unrelated numbers": ("1.jpg", {"t.csv": "image,dx\n1,mel\n", "costs.csv": "month,class\n1,0\n"}, "1=1"),
    "unrelated weights": ("a.jpg b.jpg", {"t.csv": LABELS, "model.h5": "truncated"}, "a=1 b=0"),
    "lesion directories": ("L1/a.jpg L2/b.jpg", {"t.csv": "lesion_id,dx\nL1,mel\nL2,nv\n"}, "a=1 b=0"),
    "table beside classes": (
        "2023/a.jpg 2023/b.jpg 2024/mel/c.jpg 2024/nv/d.jpg",
        {"2023/t.csv": LABELS},
        "a=1 b=0 c=1 d=0",
    ),
    "decomposed accents": ("e\u0301.jpg", {"t.csv": "image,dx\n\u00e9,mel\n"}, "e\u0301=1"),
    "list of pairs": ("a.jpg b.jpg", {"labels.csv": LABELS, "pairs.csv": "first,second\na,b\na,b\n"}, "a=1 b=0"),
    "ids with slashes": (
        "H24/0101.jpg H25_0101.jpg -abc.jpg",
        {"labels.csv": "image,dx\nH24/0101,mel\nH25/0101,nv\n-abc,nv\n"},
        "-abc=0 H24/0101=1 H25/0101=0",
    ),
}


@pytest.mark.parametrize(("paths", "tables", "expected"), LAYOUTS.values(), ids=LAYOUTS)
def test_ingest_dataset_reads_layout_with_no_flags(tmp_path, paths, tables, expected):
    assert summarize_source(create_files(tmp_path, paths, tables)) == expected


def test_ingest_dataset_joins_patient_metadata_but_not_patient_labels(tmp_path):
    tables = {"images.csv": "image,patient_id,dx\na,7,mel\nb,7,nv\n", "people.csv": "patient_id,sex,dx\n007,F,mel\n"}
    table = ingest_dataset(create_files(tmp_path, "a.jpg b.jpg", tables)).table
    assert list(table.target) == [1, 0] and list(table.sex) == ["female", "female"]


@pytest.mark.parametrize("header", ["Patient Name", "ID", "MRN", "Case No"])
def test_ingest_dataset_finds_patient_column(tmp_path, header):
    text = f"{header},image,dx\nJo,a,mel\nJo,b,nv\nAl,c,nv\n"
    first, second, third = ingest_dataset(create_files(tmp_path, "a.jpg b.jpg c.jpg", {"t.csv": text})).table.patient_id
    assert first == second != third and (first == "Jo") == (header != "Patient Name")


def test_ingest_dataset_reports_missing_image_in_first_row_of_headerless_table(tmp_path):
    root = create_files(tmp_path, "a.jpg b.jpg", {"t.csv": "gone,nevus\na,melanoma\nb,nevus\n"})
    assert ingest_dataset(root).errors == ["t.csv line 1, gone: no such image"]


def test_ingest_dataset_gives_roboflow_variants_one_lesion_id(tmp_path):
    create_files(tmp_path, f"train/mel/x_jpg.rf.{'a' * 32}.jpg valid/mel/x_jpg.rf.{'b' * 32}.jpg train/nv/y.jpg")
    assert sorted(ingest_dataset(tmp_path).table.lesion_id) == ["", "x_jpg", "x_jpg"]


def test_ingest_dataset_rejects_another_encoding_only_in_a_relevant_table(tmp_path):
    root = create_files(tmp_path, "a.jpg b.jpg c.jpg", {"labels.csv": LABELS})
    (root / "invoices.csv").write_text("item,price\ncafé,3\n", "cp1252")
    assert summarize_source(root) == "a=1 b=0"
    (root / "more.csv").write_text("Bild,Befund\nc,Nävus\n", "cp1252")
    with pytest.raises(tfmel.UserError, match=r"more\.csv is not UTF-8"):
        ingest_dataset(root)


def test_ingest_dataset_rejects_unsupported_table_that_may_hold_labels(tmp_path):
    with pytest.raises(tfmel.UserError, match=r"labels\.xls is in a format"):
        ingest_dataset(create_files(tmp_path, "a.jpg", {"labels.xls": ""}))


def test_pack_lets_a_corrected_table_override_packed_labels(tmp_path):
    root = create_files(tmp_path / "set", "a.jpg b.jpg", {"labels.csv": LABELS})
    records = tfmel.pack(root, tmp_path / "records", size=16)
    (tmp_path / "corrected.csv").write_text("image,dx\nb,mel\n")
    assert summarize_source(records, tmp_path / "corrected.csv") == "a=1 b=1"


def test_ingest_dataset_reads_hdf5_images_that_are_not_also_files(tmp_path):
    root = create_files(tmp_path, "a.jpg b.jpg", {"train.csv": LABELS})
    jpeg = (root / "b.jpg").read_bytes()
    with h5py.File(root / "train-image.hdf5", "w") as file, h5py.File(root / "weights.h5", "w") as weights:
        file["a"], file["b"], weights["kernel"] = np.bytes_(jpeg), np.bytes_(jpeg), np.ones(3)
    (root / "b.jpg").unlink()
    assert list(map(ingest_dataset(root).get_image_source, (0, 1))) == [root / "a.jpg", jpeg]


def test_ingest_dataset_reads_largest_dermamnist_file(tmp_path):
    for name, side in (("dermamnist.npz", 28), ("dermamnist_64.npz", 64)):
        pixels = np.random.default_rng(0).integers(0, 256, (3, side, side, 3), "uint8")
        np.savez(
            tmp_path / name, train_images=pixels[:2], train_labels=[[4], [1]], test_images=pixels[2:], test_labels=[[5]]
        )
    assert summarize_source(tmp_path) == "TEST_0=0 train_0=1 train_1=0"
    assert np.array_equal(Image.open(io.BytesIO(ingest_dataset(tmp_path).get_image_source(2))), pixels[2])


FOUR_IMAGES = "a.jpg b.jpg c.jpg d.jpg"
LESIONS = "id,patient_id,dx\n1,P1,mel\n2,P1,nv\n3,P2,nv\n4,P3,nv"


def build_table(text):
    """Return a CSV of the space-separated rows of `text`, with an image column that names a, b, c and d."""
    return "\n".join(f"{name},{row}" for name, row in zip(["image", *"abcd"], text.split(), strict=True))


@pytest.mark.parametrize(
    "tables",
    [
        {"images.csv": build_table("id,lesion_id 4,1 3,2 2,3 1,4"), "lesions.csv": LESIONS},
        {
            "images.csv": build_table("lesion_id L1 L2 L3 L4"),
            "a.csv": "visit,patient_id\nV1,P1\nV2,P1\nV3,P2\nV4,P3",
            "b.csv": "lesion_id,visit,dx\nL1,V1,mel\nL2,V2,nv\nL3,V3,nv\nL4,V4,nv",
        },
        {
            "images.csv": build_table("patient_id,zip_code,dx P1,1,mel P1,1,nv P2,2,nv P3,3,nv"),
            "patients.csv": "zip_code,patient_id\n2,P1\n1,P2\n3,P3",
        },
        *(
            {"labels.csv": build_table(f"{header},dx 1,mel 1,nv 2,nv 3,nv")}
            for header in ("Hospital_No", "PatientenID", "patient_id(anonymised)", "subj_key", "study_id")
        ),
        {"labels.csv": build_table("patient_id,mrn,dx ,7,mel ,7,nv ,8,nv ,9,nv")},
        {"labels.csv": build_table("case_id,patient_name,dx 1,A,mel 2,A,nv 3,B,nv 4,C,nv")},
        {"labels.csv": build_table("patient,dx 1,mel ditto,nv 2,nv 3,nv")},
        {"labels.csv": build_table("patient,label,label_name 1,0,melanoma 1,1,nevus 2,1,nevus 3,1,nevus")},
    ],
)
def test_ingest_dataset_reads_labels_and_patients_of_clinic_exports(tmp_path, tables):
    assert summarize_source(create_files(tmp_path, FOUR_IMAGES, tables)) == "a=1 b=0 c=0 d=0"
    assert ingest_dataset(tmp_path).table.patient_id.factorize()[0].tolist() == [0, 0, 1, 2]


def test_ingest_dataset_reads_patient_ids_from_paths(tmp_path):
    create_files(tmp_path, "mel/patient_1/a.jpg nv/patient_1/b.jpg nv/patient_2_c.jpg nv/z.jpg")
    table = ingest_dataset(tmp_path).table.sort_values("image_name")
    assert table.patient_id.tolist() == ["patient_1", "patient_1", "patient_2", ""]


@pytest.mark.parametrize(
    "text",
    ["target,dx 1,BCC_completely_excised 1,melanoma_see_note 0,nv 0,nv", "dx,biopsy_result mel,nv mel,mel nv, nv,"],
)
def test_ingest_dataset_rejects_melanoma_label_that_another_column_contradicts(tmp_path, text):
    dataset = ingest_dataset(create_files(tmp_path, FOUR_IMAGES, {"labels.csv": build_table(text)}))
    assert len(dataset.errors) == 1 and dataset.table.image_name.tolist() == ["b", "c", "d"]


def test_ingest_dataset_checks_binary_column_against_class_directories(tmp_path):
    create_files(tmp_path, "mel/a.jpg mel/b.jpg bcc/c.jpg nv/d.jpg", {"labels.csv": build_table("malignant 1 1 1 0")})
    assert summarize_source(tmp_path) == "a=1 b=1 c=0 d=0"
    (tmp_path / "labels.csv").write_text(build_table("label 0 0 0 1"))
    with pytest.raises(tfmel.UserError, match="gives 0 to every image in mel/"):
        ingest_dataset(tmp_path)


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        ({"labels/a.txt": "0 0.5 0.5 0.1 0.1"}, "format that tfmel does not read"),
        ({"_annotations.coco.json": "{}"}, "format that tfmel does not read"),
        ({"labels.csv": build_table("outcome 1 0 0 1")}, "no recognised label column among outcome"),
    ],
)
def test_ingest_dataset_refuses_unread_labels_unless_given_a_table(tmp_path, tables, message):
    source = create_files(tmp_path / "source", FOUR_IMAGES, tables)
    with pytest.raises(tfmel.UserError, match=message):
        ingest_dataset(source)
    (tmp_path / "names.csv").write_text("image\na\nb")
    assert summarize_source(source, tmp_path / "names.csv") == "A=? B=?"


def test_ingest_dataset_rejects_binary_directories_of_another_cancer(tmp_path):
    with pytest.raises(tfmel.UserError, match="is_bcc/ look like classes of another cancer"):
        ingest_dataset(create_files(tmp_path, "is_bcc/0/a.jpg is_bcc/1/b.jpg"))
