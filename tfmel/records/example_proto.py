"""Serialising and parsing `tf.train.Example` in protobuf's wire format, with neither TensorFlow nor protobuf."""

import struct
from collections.abc import Iterator, Mapping
from functools import lru_cache

# The field numbers in TensorFlow's example.proto and feature.proto.
FEATURES, ENTRY, KEY, VALUE, ITEMS = 1, 1, 1, 2, 1
BYTES_LIST, FLOAT_LIST, INT64_LIST = 1, 2, 3
# Protobuf's wire types.
VARINT, FIXED64, LENGTH_DELIMITED, FIXED32 = 0, 1, 2, 5
FIXED_SIZES = {FIXED64: 8, FIXED32: 4}
MAX_VARINT_SIZE = 10

FeatureValue = bytes | float | int


def _encode_varint(number: int) -> bytes:
    number %= 2**64
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _encode_varint(number >> 7)


def _encode_header(number: int, length: int) -> bytes:
    return _encode_varint(number << 3 | LENGTH_DELIMITED) + _encode_varint(length)


# The two caches below hit on nearly every feature, since records repeat their numbers and their lengths.
@lru_cache(2**15)
def _encode_entry_prefix(name: str, kind: int, length: int) -> bytes:
    """Return all of a map entry that precedes its one item of `length` bytes."""
    prefix, key = b"", name.encode()
    for number in (ITEMS, kind, VALUE):
        prefix = _encode_header(number, len(prefix) + length) + prefix
    prefix = _encode_header(KEY, len(key)) + key + prefix
    return _encode_header(ENTRY, len(prefix) + length) + prefix


@lru_cache(2**14)
def _encode_int64_entry(name: str, value: int) -> bytes:
    item = _encode_varint(int(value))
    return _encode_entry_prefix(name, INT64_LIST, len(item)) + item


def serialize_example(features: Mapping[str, bytes | int]) -> bytes:
    """Return the bytes of `SerializeToString(deterministic=True)` for an Example with one value a feature."""
    parts: list[bytes] = []
    # Protobuf's deterministic order. A run identifies its records by checksum, so the bytes must never change.
    for name in sorted(features, key=lambda name: name + "~"):
        if isinstance(value := features[name], bytes):
            parts += _encode_entry_prefix(name, BYTES_LIST, len(value)), value
        else:
            parts.append(_encode_int64_entry(name, value))
    return b"".join([_encode_header(FEATURES, sum(map(len, parts))), *parts])


def _decode_varint(data: memoryview, position: int) -> tuple[int, int]:
    """Return the number at `position`, and the position after it."""
    if position < len(data) and data[position] < 128:
        return data[position], position + 1
    number = 0
    for index, byte in enumerate(data[position : position + MAX_VARINT_SIZE]):
        number |= (byte & 127) << 7 * index
        if byte < 128:
            return number, position + index + 1
    raise ValueError(f"unterminated varint at byte {position}")


def _iterate_fields(message: memoryview) -> Iterator[tuple[int, int, memoryview]]:
    """Yield each field's number, wire type and payload."""
    end = 0
    while end < len(message):
        tag, start = _decode_varint(message, end)
        number, wire_type = tag >> 3, tag & 7
        if wire_type == LENGTH_DELIMITED:
            length, start = _decode_varint(message, start)
            end = start + length
        elif wire_type == VARINT:
            end = _decode_varint(message, start)[1]
        elif wire_type in FIXED_SIZES:
            end = start + FIXED_SIZES[wire_type]
        else:
            raise ValueError(f"unsupported wire type {wire_type}")
        if not number or end > len(message):
            raise ValueError(f"field {number} ends at byte {end} of {len(message)}")
        yield number, wire_type, message[start:end]


def _parse_first_item(kind: int, items: memoryview) -> FeatureValue | None:
    # A packed list starts with the same bytes as the payload of an unpacked item.
    for number, wire_type, payload in _iterate_fields(items):
        if number != ITEMS:
            continue
        if kind == BYTES_LIST and wire_type == LENGTH_DELIMITED:
            return bytes(payload)
        if kind == FLOAT_LIST and wire_type in (FIXED32, LENGTH_DELIMITED) and len(payload) >= 4:
            return struct.unpack_from("<f", payload)[0]
        if kind == INT64_LIST and wire_type in (VARINT, LENGTH_DELIMITED) and len(payload):
            return (_decode_varint(payload, 0)[0] + 2**63) % 2**64 - 2**63
    return None


def _iterate_submessages(message: memoryview) -> Iterator[tuple[int, memoryview]]:
    return ((number, payload) for number, kind, payload in _iterate_fields(message) if kind == LENGTH_DELIMITED)


def parse_example(record: bytes) -> dict[str, FeatureValue | None]:
    """Return each feature's first value, or None if its list is empty. Features that have no list are left out.

    Raises:
        ValueError: `record` is not a protobuf message.
    """
    values = {}
    feature_maps = (payload for number, payload in _iterate_submessages(memoryview(record)) if number == FEATURES)
    for entry in (
        payload
        for feature_map in feature_maps
        for number, payload in _iterate_submessages(feature_map)
        if number == ENTRY
    ):
        fields = dict(_iterate_submessages(entry))
        name = str(fields.get(KEY, b""), "utf-8")
        for kind, items in _iterate_submessages(fields.get(VALUE, memoryview(b""))):
            if kind in (BYTES_LIST, FLOAT_LIST, INT64_LIST):
                values[name] = _parse_first_item(kind, items)
    return values
