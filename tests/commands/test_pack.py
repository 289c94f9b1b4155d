"""What `pack` writes, and what it does about errors and interruptions."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
from helpers import read_image_index, save_images, snapshot_files

import tfmel
from tfmel.splits.indexing import open_records
from tfmel.utils.tensorflow_loader import tf


def test_pack_writes_common_kaggle_schema(records):
    numbers = ("patient_id", "sex", "age_approx", "anatom_site_general_challenge", "diagnosis", "target")
    schema = {name: tf.io.FixedLenFeature([], tf.string) for name in ("image", "image_name")}
    schema |= {name: tf.io.FixedLenFeature([], tf.int64) for name in numbers}
    opened, seen = open_records(records), set()
    rows = {row.image_name: row for row in opened.index.itertuples()}
    for shard in records.glob("train*.tfrec"):
        examples = tf.io.parse_example(list(tf.data.TFRecordDataset(str(shard))), schema)
        assert len(examples["image"]) == int(shard.stem.rpartition("-")[2])
        for image, name, target, sex in zip(
            *(examples[key].numpy() for key in ("image", "image_name", "target", "sex")), strict=True
        ):
            row = rows[name.decode()]
            assert (row.fold, row.target, row.sex) == (int(shard.name[5:7]), target, ["male", "female"][sex])
            assert image == opened.images.read(row.Index)
            seen.add(name)
    assert len(seen) == json.loads((records / "manifest.json").read_text())["counts"]["train"] == 144
    assert list(opened.index)[:6] == ["image_name", "split", "fold", "group", "target", "diagnosis"]


def test_pack_writes_same_records_with_either_writer(source, records, tmp_path, monkeypatch):
    monkeypatch.setattr("tfmel.records.framing.find_spec", lambda name: None)
    assert open_records(tfmel.pack(source, tmp_path, size=32, folds=3)).digest == open_records(records).digest


def test_pack_lists_all_errors_and_skip_bad_packs_valid_images(tmp_path):
    directory = save_images(
        tmp_path / "set", [f"{name}.jpg" for name in ("good", "cut", "junk", "twice", "conflicting", "blank")]
    )
    (directory / "cut.jpg").write_bytes((directory / "cut.jpg").read_bytes()[:-200])
    (directory / "junk.jpg").write_text("not an image")
    rows = "good,1 cut,0 junk,0 gone,0 twice,0 twice,0 conflicting,0 conflicting,1 blank,"
    (directory / "labels.csv").write_text("\n".join(["image_name,target", *rows.split()]))
    with pytest.raises(tfmel.UserError, match="--skip-bad") as raised:
        tfmel.pack(directory, tmp_path / "records", size=16)
    for error in (
        "cut.jpg: ",
        "junk.jpg: not a",
        "5, gone: no such",
        "7, twice: repeats",
        "conflicting.jpg: labelled both",
        "10, blank",
    ):
        assert error in str(raised.value)
    assert not snapshot_files(tmp_path / "records")
    assert list(read_image_index(tfmel.pack(directory, tmp_path / "records", size=16, skip_bad=True)).index) == [
        "good",
        "twice",
    ]


@pytest.mark.parametrize("targets", ["000000", "100000"])
def test_train_rejects_records_with_too_few_melanomas(tmp_path, targets):
    directory = save_images(tmp_path / "set", [f"{target}/{n}.jpg" for n, target in enumerate(targets)])
    with pytest.raises(tfmel.UserError, match="only one class"):
        tfmel.train(tfmel.pack(directory, tmp_path / "records", size=16), tmp_path / "run", config="demo")
    assert not (tmp_path / "run").exists()


def test_pack_replaces_records_atomically(source, records, tmp_path, monkeypatch):
    old, replace, outcomes = open_records(records).digest, Path.replace, []
    for move_count in range(100):
        out, budget = shutil.copytree(records, tmp_path / str(move_count)), iter(range(move_count))

        def replace_or_interrupt(path, target, budget=budget):
            if next(budget, None) is None:
                raise KeyboardInterrupt
            return replace(path, target)

        try:
            with monkeypatch.context() as patch:
                patch.setattr(Path, "replace", replace_or_interrupt)
                new = open_records(tfmel.pack(source, out, size=16, folds=2)).digest
            break
        except KeyboardInterrupt:
            outcomes.append(open_records(out).digest)
            assert len(list(out.glob("*.tfrec"))) == (4 if outcomes[-1] == old else 3)
    assert outcomes == [old] * 3 + [new] * 6


def test_open_records_rejects_missing_manifest(source, records, tmp_path):
    out = shutil.copytree(records, tmp_path / "records")
    (out / "manifest.json").unlink()
    with pytest.raises(tfmel.UserError, match="did not finish"):
        open_records(out)
    assert open_records(tfmel.pack(source, out, size=16)).size == 16


def test_train_names_damaged_shard(records, tmp_path):
    shard = next(Path(shutil.copytree(records, tmp_path / "records")).glob("train01*"))
    content = bytearray(shard.read_bytes())
    content[2000] ^= 1
    shard.write_bytes(content)
    with pytest.raises(tfmel.UserError, match=shard.name):
        tfmel.train(shard.parent, tmp_path / "run", config="demo")


@pytest.mark.parametrize("name", ["train00-2071.tfrec", "index.csv"])
def test_pack_does_not_overwrite_third_party_files(source, tmp_path, name):
    (tmp_path / name).write_text("user data")
    with pytest.raises(tfmel.UserError, match="did not write"):
        tfmel.pack(source, tmp_path)
    assert (tmp_path / name).read_text() == "user data"


def test_pack_ignores_records_inside_source(source, tmp_path):
    directory = shutil.copytree(source, tmp_path / "set")
    first = read_image_index(tfmel.pack(directory, directory / "records", size=16, folds=2))
    second = read_image_index(tfmel.pack(directory, directory / "records", size=16, folds=4))
    assert second.fold.nunique() == 4
    pd.testing.assert_frame_equal(first.drop(columns="fold"), second.drop(columns="fold"))
