"""The columns of a user's table, from the source to the index and back."""

import csv
import json
import shutil

import numpy as np
import pandas as pd
import pytest
from helpers import ROOT, save_images

import tfmel
from tfmel.config.task import MELANOMA_TASK
from tfmel.datasets.tables import read_tables
from tfmel.records.columns import find_column, get_column
from tfmel.splits.indexing import open_records


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    return save_images(tmp_path_factory.mktemp("images"), [f"{name}.jpg" for name in "abcd"])


def pack_tables(images, directory, *tables):
    return open_records(tfmel.pack(images, directory, labels=tables, size=16, folds=2))


def test_pack_keeps_every_column_as_written(images, tmp_path):
    columns = {
        "Größe (mm)": ["007", "1,50", "-2", ""],
        "=SUM(A1)": ["=1+1", "@x", "'=kept", "NA"],
        "two\nlines": ['a "b", c', "x\ny", "-1e-5", "nan"],
        "A+": list("1234"),
        "A-": list("5678"),
        "pred": list("wxyz"),
        "self": list("wxyz"),
    }
    table = pd.DataFrame({"image_name": list("abcd"), "target": [1, 0, 1, 0], **columns})
    records = pack_tables(images, tmp_path, table)
    with (tmp_path / "index.csv").open(newline="") as file:
        header, *rows = csv.reader(file)
    assert header[15:] == ["Größe (mm)", "'=SUM(A1)", "two lines", "A+", "A-", "pred", "self"]
    assert not any(cell.startswith(("=", "@")) for row in rows for cell in row)
    for name, cells in (columns | {"=SUM(A1)": ["=1+1", "@x", "=kept", "NA"]}).items():
        assert get_column(records.index, name).tolist() == cells
    with pytest.raises(tfmel.UserError, match=r"any of 'A\+', 'A-'"):
        get_column(records.index, "a")
    with pytest.raises(tfmel.UserError, match=r"no column 'size'\. Choose from Größe"):
        get_column(records.index, "size")


def test_pack_renames_columns_that_clash_with_fixed_ones(images, tmp_path):
    table = pd.DataFrame(
        {"image_name": list("abcd"), "target": [1, 0, 1, 0], "Group": list("xxyy"), "sex": list("MFMF")}
    )
    records = pack_tables(images, tmp_path / "first", table.assign(age_approx=["85+", "50", "50,0", ""]))
    assert list(pd.read_csv(records.directory / "index.csv"))[15:] == ["original_Group", "original_age_approx"]
    assert get_column(records.index, "group").tolist() == list("xxyy")
    assert get_column(records.index, "Sex").tolist() == ["male", "female"] * 2
    repacked = open_records(tfmel.pack(records.directory, tmp_path / "second", size=16))
    pd.testing.assert_frame_equal(repacked.index.iloc[:, 15:], records.index.iloc[:, 15:])


def test_pack_merges_the_columns_of_several_tables(images, tmp_path):
    tables = [
        {"image_name": list("ab"), "target": [1, 0], "patient_id": ["p", "q"], "Clinic": "North", "date": "2020"},
        {"image_name": list("cd"), "target": [1, 0], "patient_id": ["r", "s"], "clinic": "South"},
        {"patient_id": list("srqp"), "smoker": list("ynny"), "date": "1970"},
        {"photo_ref": list("dcb"), "depth": [4, 3, 2]},
    ]
    index = pack_tables(images, tmp_path, *map(pd.DataFrame, tables)).index
    expected = {
        "clinic": ["North", "North", "South", "South"],
        "smoker": list("ynny"),
        "date_2": ["1970", "1970", "", ""],
        "depth": ["", "2", "3", "4"],
    }
    assert {name: get_column(index, name).tolist() for name in expected} == expected


def test_pack_hashes_patient_names(images, tmp_path):
    table = pd.DataFrame({"image": list("abcd"), "target": [1, 0, 1, 0], "Patient name": ["Canary A", "Canary B"] * 2})
    assert len(set(get_column(pack_tables(images, tmp_path, table).index, "patient_name"))) == 2
    assert "Canary" not in (tmp_path / "index.csv").read_text()


def test_records_digest_ignores_added_columns(images, tmp_path):
    table = pd.DataFrame({"image_name": list("abcd"), "target": [1, 0, 1, 0]})
    tables = (table, table.assign(notes="x"), table.assign(target=[0, 1, 1, 0]))
    digests = [pack_tables(images, tmp_path, table).digest for table in tables]
    assert digests[0] == digests[1] != digests[2]


def test_find_column_tells_absent_from_blank():
    table = pd.concat([pd.DataFrame({name: ["x", ""]}) for name in ("table:Clinic", "table:other", "table:clinic")])
    assert find_column(table, "CLINIC").tolist() == ["x", "", None, None, "x", ""]
    assert find_column({"depth": np.array([1.0, np.nan])}, "Depth").tolist() == ["1", ""]
    assert find_column(table, "depth") is None


def test_format_1_records_open_as_melanoma_with_their_digest(tmp_path):
    shutil.unpack_archive(ROOT / "tests/formats/format1.zip", tmp_path)
    records = open_records(tmp_path / "records")
    assert json.loads((records.directory / "manifest.json").read_text())["format"] == 1
    assert (records.task, records.fold_names, records.flow) == (MELANOMA_TASK, {}, None)
    assert records.digest == json.loads((tmp_path / "run/summary.json").read_text())["data"]["fingerprint"]


def test_read_tables_keeps_an_image_called_total():
    table = pd.DataFrame({"image": ["total", "arm", "Sum"], "target": [1, 0, 1]})
    for is_image_name in (None, {"total", "arm"}.__contains__):
        assert read_tables(table, {}, is_image_name)[0].raw_cells.image.tolist() == ["total", "arm"]
