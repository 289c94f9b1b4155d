"""Configs stored before `metadata_extras` existed, when `metadata=true` always used both extras."""

from collections.abc import Mapping
from typing import Any

from tfmel.config.schema import METADATA_EXTRAS

EXTRAS_KEY = "metadata_extras"
# A stored config has every key of its version, and no written one sets all of these.
STORED_CONFIG_KEYS = {
    "epoch_length",
    "cycle_epochs",
    "plateau_factor",
    "pseudo_share",
    "tta_views",
    "predict_precision",
}


def get_implied_extras(values: Mapping[str, Any]) -> tuple[str, ...]:
    """Return the `metadata_extras` that stored `values` have if they lack that key."""
    return METADATA_EXTRAS if values.get("metadata") is True else ()


def migrate_stored_values(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return the stored config `values` with `metadata_extras` present."""
    return {EXTRAS_KEY: get_implied_extras(values), **values}


def is_stored_without_extras(values: Mapping[str, Any]) -> bool:
    """Return whether the YAML `values` are a run's `config.yaml` from before `metadata_extras`."""
    return EXTRAS_KEY not in values and values.keys() >= STORED_CONFIG_KEYS
