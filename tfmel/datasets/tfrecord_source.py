"""Reading third-party TFRecord shards: each record's features and image location."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from tfmel.config.categories import SEXES, SITE, SITES
from tfmel.records.example_proto import parse_example
from tfmel.records.framing import FRAME_FOOTER_SIZE, FRAME_HEADER_SIZE, find_image, read_records
from tfmel.records.locations import ImageLocations
from tfmel.utils.errors import UserError

# The feature names that third-party records use for each role.
FEATURE_ALIASES = {
    "image": ("image", "image_raw", "image/encoded", "img"),
    "name": ("image_name", "image_id", "isic_id", "id", "name", "filename"),
    "target": ("target", "label"),
    "patient": ("patient_id",),
    "lesion": ("lesion_id",),
    "sex": ("sex",),
    "age": ("age_approx", "age"),
    "site": (SITE, "anatom_site_general", "anatom_site", "site"),
    "diagnosis": ("diagnosis",),
    "width": ("width",),
    "height": ("height",),
}


def iterate_examples(path: Path) -> Iterator[tuple[int, bytes, dict[str, Any]]]:
    """Yield the offset, bytes and features of each record in `path`, verifying checksums."""
    position = count = 0
    try:
        for record in read_records(path):
            yield position + FRAME_HEADER_SIZE, record, parse_example(record)
            position, count = position + FRAME_HEADER_SIZE + len(record) + FRAME_FOOTER_SIZE, count + 1
    except (OSError, ValueError) as error:
        raise UserError(
            f"{path} is damaged or compressed at record {count + 1}. Use a complete, uncompressed file"
        ) from error
    expected_count = re.search(r"^[a-z]+\d+-([1-9]\d*)$", path.stem)
    if position != path.stat().st_size or (expected_count and count < int(expected_count[1])):
        raise UserError(f"{path} is truncated: it ends after {count:,} records. Download it again")


def get_first_value(features: dict[str, Any], role: str) -> Any:
    """Return the value in `features` under the first alias of `role`, or None."""
    return next((features[name] for name in FEATURE_ALIASES[role] if name in features), None)


def convert_to_cells(features: dict[str, Any]) -> dict[str, str]:
    """Return a record's `features` as table cells, by role."""
    values = {role: get_first_value(features, role) for role in FEATURE_ALIASES if role != "image"}
    # Chris Deotte's codes for diagnoses, and for the sites of 2019 (patient -1), are not published.
    categories = {"sex": SEXES, "site": () if values["patient"] == -1 else SITES, "diagnosis": ()}
    cells = {}
    for role, value in values.items():
        if isinstance(value, bytes):
            cells[role] = value.decode(errors="replace")
        elif role in categories:
            cells[role] = dict(enumerate(categories[role])).get(value, "")
        else:
            cells[role] = "" if value is None or value == -1 else str(value)
    return cells


def scan_shards(paths: Sequence[Path]) -> tuple[pd.DataFrame, ImageLocations]:
    """Return the features of every record in `paths` as text (`tfrecord` is the shard index), and image locations."""
    cells, spans = [], []
    for shard_index, path in enumerate(paths):
        for index, (offset, record, features) in enumerate(iterate_examples(path)):
            image = get_first_value(features, "image")
            if not isinstance(image, bytes):
                raise UserError(f"{path} has no feature called 'image', only {', '.join(sorted(features))}")
            row = convert_to_cells(features)
            cells.append(row | {"name": row["name"] or f"{path.stem}_{index}", "tfrecord": str(shard_index)})
            spans.append((shard_index, offset + find_image(record, image), len(image), offset - FRAME_HEADER_SIZE))
    if not cells:
        raise UserError(f"{paths[0]} holds no records")
    return pd.DataFrame(cells, dtype=object), ImageLocations.from_spans(paths, spans)
