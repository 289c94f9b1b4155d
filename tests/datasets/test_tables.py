"""Tables as people save them, and what their labels mean."""

import pandas as pd
import pytest
from helpers import read_image_index, save_images

import tfmel
from tfmel.datasets import parsing
from tfmel.datasets.ingestion import ingest_dataset
from tfmel.datasets.standalone_tables import read_metadata_rows
from tfmel.records.columns import list_table_columns

CLEAN = """image_name,patient_id,sex,age_approx,anatom_site_general_challenge,target
007,P1,male,45.5,torso,1
008,P1,male,45.5,head/neck,0
NA,P2,,,,0
a.b,P3,female,60,palms/soles,1
"""
SEMICOLONS = CLEAN.replace(",", ";")
VARIANTS = {
    "semicolons": SEMICOLONS,
    "tabs": CLEAN.replace(",", "\t"),
    "byte-order mark": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "old Mac": CLEAN.replace("\n", "\r"),
    "decimal commas": SEMICOLONS.replace("45.5", "45,5").replace(";1\n", ";1,0\n"),
    "header case": CLEAN.replace("image_name,patient_id,sex", "Image Name,PATIENT_ID, Sex "),
    "empty rows": "\n" + CLEAN.replace("\n", "\n,,,,,\n\n"),
    "title": "sep=;\nLesions, by image;2026\n\n" + SEMICOLONS,
    "extensions": CLEAN.replace("007", "007.JPG").replace("a.b", "images\\a.b.jpg"),
    "lost zeros": CLEAN.replace("007", "7").replace("008", "8.0"),
    "words": CLEAN.replace(",1\n", ",TRUE\n").replace(",0\n", ",Benign\n").replace(",male", ",M"),
    "exponents": CLEAN.replace("45.5", "4.55E+01").replace(",1\n", ",1.000e+00\n"),
    "row numbers": "\n".join(f"{number or ''},{line}" for number, line in enumerate(CLEAN.splitlines())),
    "unknown name header": CLEAN.replace("image_name", "shot"),
    "other patient header": CLEAN.replace("patient_id", "Subject No."),
    "repeated header": CLEAN.replace("NA,", CLEAN.splitlines()[0] + "\nNA,"),
    "multi-line note": CLEAN.replace("target", "target,note").replace("torso,1", 'torso,1,"red, raised,\nitchy, new"'),
    "trailing separators": CLEAN.replace("\n", ",,\n"),
}


@pytest.fixture
def directory(tmp_path):
    return save_images(tmp_path / "set", [f"images/{name}.jpg" for name in ("007", "008", "NA", "a.b")])


def ingest_text(directory, text, **overrides):
    (directory / "labels.csv").write_bytes(text.encode())
    return ingest_dataset(directory, overrides=overrides)


def test_ingest_dataset_reads_clean_table(directory):
    table = ingest_text(directory, CLEAN).table
    assert list(table.image_name) == ["007", "008", "NA", "a.b"] and list(table.target) == [1, 0, 0, 1]
    assert list(table.sex) == ["male", "male", "", "female"] and list(table.age_approx.fillna(-1)) == [
        45.5,
        45.5,
        -1,
        60,
    ]


def assert_same_parsed_columns(table, expected):
    pd.testing.assert_frame_equal(*(frame.drop(columns=list_table_columns(frame)) for frame in (table, expected)))


@pytest.mark.parametrize("form", VARIANTS)
def test_ingest_dataset_reads_table_variants(directory, form):
    clean, variant = ingest_text(directory, CLEAN), ingest_text(directory, VARIANTS[form])
    assert_same_parsed_columns(variant.table, clean.table)
    assert not variant.errors


def test_ingest_dataset_reads_xlsx(directory):
    openpyxl = pytest.importorskip("openpyxl")
    clean, book = ingest_text(directory, CLEAN).table, openpyxl.Workbook()
    book.active.append(["Notes"])
    sheet = book.create_sheet()
    for line in ["Lesions", "", *CLEAN.splitlines()]:
        sheet.append([float(cell) if cell[:1].isdigit() else cell or None for cell in line.split(",")])
    book.save(directory / "labels.xlsx")
    (directory / "labels.csv").unlink()
    assert_same_parsed_columns(ingest_dataset(directory).table, clean)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (CLEAN.replace("45.5", "45,5"), "more cells than headers on line 2, 3"),
        ("shot,target\nother,1\n", "--name-column"),
        (CLEAN.replace("P2", '"P2'), "unclosed quote on line 4"),
        ('image,dx,note\n007,mel,"large\n008,nv,\nNA,nv,5"\n', "unclosed quote on line 2"),
        ("first,second,dx\n007.jpg,008.jpg,mel\n", "first, second all name images"),
        ("image,clinician,laboratory\n007,nevus,melanoma\n", "--diagnosis-column"),
        (CLEAN.replace("sex", "Target"), "two different columns called 'target'"),
        (CLEAN.replace(",1\n", ",2\n"), "class indices"),
        ("image_name,target\nother,1\n", "No name in labels.csv"),
    ],
)
def test_ingest_dataset_rejects_ambiguous_table(directory, text, cause):
    with pytest.raises(tfmel.UserError, match=cause):
        ingest_text(directory, text)


def test_ingest_dataset_rejects_non_utf8_table(directory):
    (directory / "labels.csv").write_text(CLEAN, "utf-16")
    with pytest.raises(tfmel.UserError, match="UTF-8"):
        ingest_dataset(directory)


def test_ingest_dataset_applies_column_overrides(directory):
    renamed = CLEAN.replace("image_name,patient_id", "shot,who").replace("target", "bad")
    assert_same_parsed_columns(
        ingest_text(directory, renamed, name="Shot", patient="who", target="bad").table,
        ingest_text(directory, CLEAN).table,
    )
    with pytest.raises(tfmel.UserError, match="no table has a column 'nope'"):
        ingest_text(directory, CLEAN, target="nope")


@pytest.mark.parametrize(
    ("header", "cells", "target", "diagnosis"),
    [
        ("dx", "mel", 1, "melanoma"),
        ("dx", "akiec", 0, "AK"),
        ("diagnosis", "Lentigo maligna", 1, "melanoma"),
        ("diagnosis", "lentigo NOS", 0, "BKL"),
        ("diagnosis", "non-melanoma", 0, "unknown"),
        ("diagnosis", "melanoma?", None, None),
        ("diagnosis", "melanona", None, None),
        ("diagnosis", "unknown", None, None),
        ("diagnosis,target", "something rare,0", 0, "unknown"),
        ("diagnosis,target", "nevus,maybe", None, None),
        ("diagnosis,target", "melanoma,0", None, None),
        ("diagnosis,target", "basal cell carcinoma,1", 0, "BCC"),
        ("diagnosis,is_melanoma", "basal cell carcinoma,1", None, None),
        ("diagnosis,target", "nevus,1", None, None),
        ("diagnosis,histology", "nevus,melanoma", None, None),
        ("diagnosis,target", "atypical melanocytic proliferation,0", 0, "unknown"),
        ("outcome", "Nodular melanoma", 1, "melanoma"),
        ("melanoma,seborrheic_keratosis", "0,0", 0, "unknown"),
        ("melanoma,malignant", "0,1", 0, "unknown"),
        ("melanoma,scar", "1,1", 1, "melanoma"),
        ("malignant,scar", "1,1", 1, "melanoma"),
        ("malignant,scar", "0,0", 0, "unknown"),
        ("target,scar,tattoo", "1,1,0", 1, "melanoma"),
        ("melanoma,nevus", "1,1", None, None),
        ("Common Nevus,Melanoma", ",X", 1, "melanoma"),
        ("diagnosis,benign_malignant", "basal cell carcinoma,malignant", 0, "BCC"),
        ("diagnosis,benign_malignant", "something rare,malignant", None, None),
        ("benign_malignant", "malignant", 1, "melanoma"),
        ("target", "", None, None),
        ("target", "0.5", None, None),
        ("label", "BCC", 0, "BCC"),
        ("MEL,NV,BCC", "0.0,0.0,1.0", 0, "BCC"),
        ("MEL,NV,BCC", "1.0,0.0,0.0", 1, "melanoma"),
        ("MEL,NV,BCC", "0.0,0.0,0.0", None, None),
        (
            "diagnosis_1,diagnosis_2,diagnosis_3",
            "Malignant,Malignant melanocytic proliferations (Melanoma),",
            1,
            "melanoma",
        ),
        ("diagnosis_1,diagnosis_2,diagnosis_3", "Malignant,,Melanoma metastasis", 1, "melanoma"),
        ("diagnosis_1,diagnosis_2,diagnosis_3", "Malignant,Malignant adnexal,Basal cell carcinoma", 0, "BCC"),
        ("diagnosis_1,diagnosis_2,diagnosis_3", "Indeterminate,Epidermal,Solar or actinic keratosis", 0, "AK"),
        ("diagnosis_1,diagnosis_2,diagnosis_3", "Benign,,", 0, "unknown"),
        ("diagnosis_1,diagnosis_2,diagnosis_3", "Malignant,,", None, None),
        ("diagnosis_1,diagnosis_2,diagnosis_3", ",,", None, None),
    ],
)
def test_ingest_dataset_derives_target_and_diagnosis(directory, header, cells, target, diagnosis):
    dataset = ingest_text(directory, f"image_name,{header}\n007,{cells}\n")
    if target is None:
        assert dataset.table.empty and dataset.errors[0].startswith("labels.csv line 2, 007: ")
    else:
        assert (dataset.table.target[0], dataset.table.diagnosis[0], dataset.errors) == (target, diagnosis, [])


def test_parse_site_maps_to_six_categories():
    expected = {
        "torso": "Sacral region,anterior torso,back,trunk,abdomen,chest",
        "head/neck": "nose,LIP,back of neck,head_neck_face,face,scalp,ear,neck,Head and neck",
        "upper extremity": "hand,forearm,back of hand,upper limbs",
        "lower extremity": "foot",
        "palms/soles": "acral,acral palms or soles",
        "oral/genital": "genital",
        "": "unknown,console,pharmacy",
    }
    for site, spellings in expected.items():
        assert {parsing.parse_site(text) for text in spellings.split(",")} == {site}


def test_pack_escapes_formulas_and_preserves_names(tmp_path):
    names = ["=1+1", "@cmd", "-x", "'=quoted", "plain"]
    directory = save_images(tmp_path / "set", [f"{name}.png" for name in names])
    rows = "".join(f"{name},+{number}A,0\n" for number, name in enumerate(["=1+1", "@cmd", "-x", "''=quoted", "plain"]))
    (directory / "labels.csv").write_text("image_name,patient_id,target\n" + rows)
    records = tfmel.pack(directory, tmp_path / "records", size=16)
    cells = pd.read_csv(records / "index.csv", dtype=str).fillna("").to_numpy().ravel()
    assert not any(cell.startswith(("=", "+", "-", "@")) for cell in cells)
    assert list(read_image_index(records).index) == names
    again = tfmel.pack(directory, tmp_path / "again", labels=records / "index.csv", size=16)
    pd.testing.assert_frame_equal(read_image_index(again), read_image_index(records))


@pytest.mark.parametrize(
    ("text", "expected"),
    [("85+", 85), (">89", 89), ("40-49", 44.5), ("45 years old", 45), ("6 months", 0.5), ("4,5", 4.5)],
)
def test_parse_age_reads_bounds_ranges_and_units(text, expected):
    assert parsing.parse_age(text) == expected


def test_ingest_dataset_warns_of_unreadable_metadata(directory, capsys):
    table = ingest_text(directory, CLEAN.replace(",60,", ",1960-05-01,").replace("torso", "aura")).table
    output = capsys.readouterr().out
    assert pd.isna(table.age_approx[3]) and "'1960-05-01'" in output and "'aura'" in output


def test_ingest_dataset_reads_every_sheet_and_merged_cell(directory):
    openpyxl = pytest.importorskip("openpyxl")
    workbook = openpyxl.Workbook()
    for row in [("image", "patient", "dx"), ("007", "P1", "mel"), ("008", None, "nv"), ("NA", "P1", "nv")]:
        workbook.active.append(row)
    workbook.active.merge_cells("B2:B3")
    second_sheet = workbook.create_sheet()
    for row in [("dx", "file"), ("bcc", "a.b")]:
        second_sheet.append(row)
    workbook.save(directory / "labels.xlsx")
    for table in (ingest_dataset(directory).table, read_metadata_rows(directory / "labels.xlsx")):
        assert list(table.patient_id) == ["P1", "P1", "P1", ""]
        assert list(table.diagnosis) == ["melanoma", "nevus", "nevus", "BCC"]


def test_ingest_dataset_restores_patient_ids_of_exported_merged_cells(directory):
    table = ingest_text(directory, "image,patient,dx\n007,P1,mel\n008,,nv\nNA,P2,nv\na.b,,nv\n").table
    assert list(table.patient_id) == ["P1", "P1", "P2", "P2"]


def test_ingest_dataset_keeps_diagnoses_under_a_custom_target(directory):
    text = "image,dx,is_bcc\n007,bcc,1\n008,mel,0\nNA,,1\na.b,nv,0\n"
    table = ingest_text(directory, text, target="is_bcc").table
    assert list(table.target) == [1, 0, 1, 0] and list(table.diagnosis) == ["BCC", "melanoma", "BCC", "nevus"]


def test_ingest_dataset_rejects_undiagnosed_cancer_among_several_kinds(directory):
    dataset = ingest_text(directory, "image,dx,target\n007,bcc,1\n008,mel,1\nNA,,1\na.b,,0\n")
    assert list(dataset.table.target) == [0, 1, 0] and "NA: a cancer with no recognised diagnosis" in dataset.errors[0]


def test_ingest_dataset_leaves_out_indeterminate_lesions(directory, capsys):
    text = "image,diagnosis_1,diagnosis_3\n007,Indeterminate,Atypical Spitz tumor\n008,Benign,\nNA,Indeterminate,\n"
    dataset = ingest_text(directory, text)
    assert list(dataset.table.image_name) == ["008"] and not dataset.errors
    assert "Left out 2 images diagnosed as indeterminate" in capsys.readouterr().out
