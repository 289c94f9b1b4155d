"""Each kind of source, recognised with no flags."""

import io
import shutil

import pandas as pd
import pytest
from helpers import generate_image, read_image_index, save_images

import tfmel
from tfmel.splits.indexing import open_records
from tfmel.utils.tensorflow_loader import tf


@pytest.fixture
def pack(tmp_path):
    return lambda source, **flags: read_image_index(tfmel.pack(source, tmp_path / "records", size=32, **flags))


def count_rows(index):
    train = index[index.split == "train"]
    return len(train), train.target.sum(), len(index) - len(train)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("siim2020", (1144, 584, 201)),
        ("ham128", (8011, 890, 0)),
        ("isic_archive", (40, 7, 0)),
        ("tfrec", (21, 1, 0)),
        ("dicom", (0, 0, 5)),
        ("fullsize", (0, 0, 5)),
    ],
)
def test_pack_counts_real_sources(data, pack, name, expected):
    assert count_rows(pack(data / name)) == expected


def test_pack_prefers_jpeg_and_ignores_sample_submission(source, tmp_path, pack):
    directory = shutil.copytree(source, tmp_path / "set")
    test = pd.read_csv(directory / "test.csv")
    test[["image_name"]].assign(target=0).to_csv(directory / "sample_submission.csv", index=False)
    (directory / "test").mkdir()
    (directory / "test" / f"{test.image_name[0]}.dcm").write_bytes(b"never read, since there is a JPEG")
    index = pack(directory)
    assert count_rows(index) == (144, 36, 21) and list(index.index[index.split == "test"]) == list(test.image_name)


def test_pack_joins_one_hot_labels_with_metadata(data, tmp_path, pack, capsys):
    directory = tmp_path / "set"
    truth = pd.read_csv(data / "tables/ISIC_2019_Training_GroundTruth.csv").sample(60, random_state=0)
    save_images(directory, [f"ISIC_2019_Training_Input/{name}.jpg" for name in [*truth.image, "unlisted"]])
    truth.to_csv(directory / "ISIC_2019_Training_GroundTruth.csv", index=False)
    metadata = pd.read_csv(shutil.copy(data / "tables/ISIC_2019_Training_Metadata.csv", directory)).set_index("image")
    index = pack(directory)
    assert list(index.index) == list(truth.image) and list(index.target) == list(truth.MEL)
    assert list(index.diagnosis == "BCC") == list(truth.BCC == 1)
    assert list(index.lesion_id) == list(metadata.lesion_id[truth.image].fillna(""))
    assert "Left out 1 image that no table lists" in capsys.readouterr().out


def test_pack_ignores_duplicated_image_directory(tmp_path, pack):
    directory = save_images(tmp_path / "set", [f"HAM10000_images_part_{n % 2 + 1}/ISIC_{n:07d}.jpg" for n in range(6)])
    shutil.copytree(directory / "HAM10000_images_part_1", directory / "copy_of_part_1")
    (directory / "hmnist_8_8_L.csv").write_text("pixel0000,label\n172,2\n")
    rows = [f"HAM_{n // 2:07d},ISIC_{n:07d},{'mel' if n < 2 else 'nv'},,unknown,ear" for n in range(6)]
    (directory / "HAM10000_metadata.csv").write_text("\n".join(["lesion_id,image_id,dx,age,sex,localization", *rows]))
    index = pack(directory, folds=3)
    assert count_rows(index) == (6, 2, 0) and set(index.groupby("lesion_id").fold.nunique()) == {1}
    assert set(index.sex) == {""} and index.age_approx.isna().all()


def test_pack_merges_overlapping_archive_exports(tmp_path, pack):
    for export, numbers in (("a", range(4)), ("b", range(3, 6))):
        directory = save_images(tmp_path / "set" / export, [f"ISIC_{n:07d}.jpg" for n in numbers], numbers[0])
        rows = [f"ISIC_{n:07d},Malignant,{'Melanoma in situ' if n < 2 else 'Basal cell carcinoma'}" for n in numbers]
        (directory / "metadata.csv").write_text("\n".join(["isic_id,diagnosis_1,diagnosis_3", *rows]))
    assert count_rows(pack(tmp_path / "set")) == (6, 2, 0)


def test_pack_reads_class_directories_with_repeated_file_names(tmp_path, pack):
    names = [
        f"{split}/{name}/{n}.png" for split in ("train", "test") for name in ("Melanoma", "nevus") for n in range(2)
    ]
    index = pack(save_images(tmp_path / "set", names))
    assert count_rows(index) == (4, 2, 4) and index.target["train/Melanoma/1"] == 1
    save_images(tmp_path / "set", ["train/unsure/9.png"], 50)
    with pytest.raises(tfmel.UserError, match=r"unsure/9\.png: no recognised label"):
        pack(tmp_path / "set")


def test_pack_does_not_substitute_same_name_from_another_split(tmp_path, pack):
    directory = save_images(tmp_path / "set", ["train/1.jpg", "test/1.jpg", "test/2.jpg", "train/masks/1.png"])
    (directory / "train.csv").write_text("id,target\n1,0\n2,1\n")
    with pytest.raises(tfmel.UserError, match=r"^1 error.*\n.*line 3, 2: no such image"):
        pack(directory)
    (tmp_path / "labels.csv").write_text("path,target\ntrain/1.jpg,0\ntrain/2.jpg,1\n")
    with pytest.raises(tfmel.UserError, match=r"^1 error.*\n.*train/2\.jpg: no such image"):
        pack(directory, labels=tmp_path / "labels.csv")


def write_third_party_shard(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    with tf.io.TFRecordWriter(str(path)) as writer:
        for number, features in rows:
            example, jpeg = tf.train.Example(), io.BytesIO()
            generate_image(number, 40).save(jpeg, "JPEG")
            example.features.feature["image"].bytes_list.value.append(jpeg.getvalue())
            example.features.feature["image_name"].bytes_list.value.append(f"ISIC_{number:07d}".encode())
            for name, value in features.items():
                example.features.feature[name].int64_list.value.append(value)
            writer.write(example.SerializeToString())


def write_third_party_records(directory, patient):
    for shard in range(10):
        numbers = range(4 * shard, 4 * shard + 4)
        rows = [(n, {"target": int(n % 4 == 0), "sex": n % 3 - 1} | patient(n)) for n in numbers]
        write_third_party_shard(directory / f"{'test' if shard == 9 else 'train'}{shard:02d}-4.tfrec", rows)
    write_third_party_shard(directory / "train99-2.tfrec", [(98, {}), (99, {})])
    return directory


def test_train_assigns_third_party_shards_to_folds(tmp_path, reuse_models):
    from sklearn.model_selection import KFold

    directory = write_third_party_records(tmp_path / "set", lambda n: {"patient_id": n // 2})
    index = read_image_index(directory)
    assert count_rows(index) == (40, 10, 2)  # by the target feature, whatever the file is called
    assert list(index.sex.sort_index()[:3]) == ["", "male", "female"]
    shard_by_name = {f"ISIC_{n:07d}": (n // 4 + 1) % 10 for n in range(40)}  # `test09` sorts first
    for fold, (_, shards) in enumerate(KFold(5, shuffle=True, random_state=42).split(range(10))):
        assert {shard_by_name[name] for name in index.index[(index.fold == fold).fillna(False)]} == set(shards)
    tfmel.train(directory, tmp_path / "run", config="demo", fold=0, epochs=1, size=32, batch_size=16)
    submission = pd.read_csv(tmp_path / "run/submission.csv")
    pd.testing.assert_frame_equal(tfmel.predict(tmp_path / "run", directory), submission, check_dtype=False, atol=1e-5)


def test_pack_ignores_shard_folds_that_split_patients(tmp_path, pack, capsys):
    directory = write_third_party_records(tmp_path / "set/tfrecords", lambda n: {})
    table = pd.DataFrame(
        {"image_name": [f"ISIC_{n:07d}" for n in range(50)], "patient_id": [f"P{n % 13}" for n in range(50)]}
    )
    table.to_csv(tmp_path / "set/train.csv", index=False)
    for index in (read_image_index(directory), pack(tmp_path / "set")):
        assert count_rows(index) == (40, 10, 2) and set(index.groupby("patient_id").fold.nunique().drop("")) == {1}
    assert capsys.readouterr().out.count("splits 13 patients") == 2


@pytest.mark.parametrize("damage", [lambda b: b[:-9], lambda b: b[:500] + b"xx" + b[502:], lambda b: b""])
def test_open_records_names_damaged_third_party_shard(tmp_path, damage):
    shard = write_third_party_records(tmp_path, lambda n: {}) / "train03-4.tfrec"
    shard.write_bytes(damage(shard.read_bytes()))
    with pytest.raises(tfmel.UserError, match=r"train03-4\.tfrec is (damaged|truncated)"):
        open_records(tmp_path)


def test_pack_preserves_folds_and_metadata_of_packed_records(records, pack):
    pd.testing.assert_frame_equal(pack(records), read_image_index(records))
