"""The TFRecord container and `tf.train.Example`, against TensorFlow."""

import gzip

import pytest
from helpers import start_python, wait_for_output

from tfmel.datasets.tfrecord_source import scan_shards
from tfmel.records.example_proto import parse_example, serialize_example
from tfmel.records.framing import find_image, read_records
from tfmel.utils.errors import UserError
from tfmel.utils.tensorflow_loader import tf

LIST_NAMES = {bytes: "bytes_list", float: "float_list", int: "int64_list"}


def serialize_with_tensorflow(features):
    example = tf.train.Example()
    for name, values in features.items():
        getattr(example.features.feature[name], LIST_NAMES[type(values[0])]).value.extend(values)
    return example.SerializeToString(deterministic=True)


def parse_with_tensorflow(record):
    features = tf.train.Example.FromString(record).features.feature
    kinds = {name: feature.WhichOneof("kind") for name, feature in features.items()}
    return {name: next(iter(getattr(features[name], kind).value), None) for name, kind in kinds.items() if kind}


def write_with_tensorflow(path, records):
    with tf.io.TFRecordWriter(str(path)) as writer:
        for record in records:
            writer.write(record)
    return path


@pytest.mark.parametrize("number", [-1, 0, 127, 128, 6000, 2**40])
def test_serialize_example_matches_tensorflow_byte_for_byte(number):
    features = {"width": number, "image": bytes(range(256)) * 70, "age": 5, "image_name": "é".encode()}
    assert serialize_example(features) == serialize_with_tensorflow({name: [value] for name, value in features.items()})


EXAMPLES = {
    "every type": serialize_with_tensorflow(
        {"é": [b"\xff" * 300, b"x"], "blank": [b""], "age": [0.1, 2.0], "id": [-(2**63), 1], "n": [2**63 - 1], "": [0]}
    ),
    "concatenated": serialize_with_tensorflow({"a": [1], "b": [2]}) + serialize_with_tensorflow({"a": [b"new"]}),
    "no features": b"",
    "empty list": bytes.fromhex("0a09 0a07 0a0161 1202 1a00"),
    "no list": bytes.fromhex("0a07 0a05 0a0161 1200"),
    "unpacked int64": bytes.fromhex("0a0e 0a0c 0a0161 1207 1a05 08ac02 0801"),
    "unpacked float": bytes.fromhex("0a0e 0a0c 0a0161 1207 1205 0d0000c03f"),
    "unknown fields": bytes.fromhex("10ac02 190000000000000000 220178") + serialize_with_tensorflow({"a": [7]}),
}


@pytest.mark.parametrize("record", EXAMPLES.values(), ids=EXAMPLES)
def test_parse_example_matches_tensorflow(record):
    assert parse_example(record) == parse_with_tensorflow(record)


@pytest.mark.parametrize("record", [EXAMPLES["every type"][:-1], b"\xff\xd8\xff\xe0\x00\x10JFIF", b"\x00\x00", b"\x0a"])
def test_parse_example_rejects_what_tensorflow_rejects(record):
    from google.protobuf.message import DecodeError

    with pytest.raises(DecodeError):
        parse_with_tensorflow(record)
    with pytest.raises(ValueError):
        parse_example(record)


def test_read_records_reads_what_tensorflow_wrote(tmp_path):
    records = [b"", b"a", bytes(range(256)) * 5000]
    assert list(read_records(write_with_tensorflow(tmp_path / "a.tfrec", records))) == records


def test_find_image_skips_a_feature_with_the_same_prefix():
    image = bytes(range(40))
    assert find_image(b"ab" + image, image) == 2
    assert find_image(image[:30] + image, image) == 30


def test_scan_shards_reports_same_errors_with_either_reader(tmp_path, monkeypatch):
    path = write_with_tensorflow(tmp_path / "train00-2.tfrec", [serialize_example({"image": b"jpeg"})] * 2)
    content = path.read_bytes()
    truncated = [content[:length] for length in range(len(content))]
    corrupted = [content[:index] + bytes([byte ^ 1]) + content[index + 1 :] for index, byte in enumerate(content)]

    def get_message(damaged):
        path.write_bytes(damaged)
        with pytest.raises(UserError) as error:
            scan_shards([path])
        return str(error.value)

    cases = [*truncated, *corrupted, gzip.compress(content), content + b"\n"]
    actual = list(map(get_message, cases))
    monkeypatch.setattr("tfmel.records.framing.find_spec", lambda name: None)
    assert actual == list(map(get_message, cases))
    assert "damaged or compressed at record 2" in actual[len(content) - 1] and "truncated" in actual[-1]


def test_pack_and_open_records_do_not_import_tensorflow(records, tmp_path):
    program = """
import sys, pathlib, tfmel
from tfmel.splits.indexing import open_records
shard = next(pathlib.Path(sys.argv[1]).glob("test*.tfrec"))
print(len(open_records(shard).index), len(open_records(tfmel.pack(shard, sys.argv[2], size=32)).index))
print(sorted({"tensorflow", "google.protobuf", "keras"} & set(sys.modules)))
"""
    assert wait_for_output(start_python("-c", program, records, tmp_path)).splitlines()[-2:] == ["21 21", "[]"]
