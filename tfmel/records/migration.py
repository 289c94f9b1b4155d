"""Bringing the manifest of older records up to the current format, in memory."""

from typing import Any

from tfmel.config.task import MELANOMA_TASK
from tfmel.records.layout import INDEX


def migrate_manifest(manifest: dict[str, Any]) -> dict[str, Any]:
    """Return `manifest` with the keys of the current format."""
    if manifest["format"] > 1:
        return manifest
    # Format 1 has one task, no locked images, and only the fixed columns. It did not count the excluded images.
    study: dict[str, Any] = {"labelling": {}, "fold_names": {}, "test_selection": None, "flow": None}
    return manifest | MELANOMA_TASK.to_stored() | study | {"fixed_columns_checksum": manifest["files"][INDEX]}
