"""Checking whether two folds belong to the same run."""

from typing import Any

from tfmel.artifacts.fold import FoldManifest
from tfmel.config.migration import EXTRAS_KEY, get_implied_extras

# These keys may change when a fold resumes.
RESUMABLE_KEYS = {"epochs", "precision", "predict_precision", "augment_on", "resident", "pseudo_labels"}
# Older manifests lack these keys, so a default value must hash like an absent one.
OPTIONAL_IDENTITY_KEYS = {
    *("members", "freeze_batch_norm", "max_oversampling", "metadata_columns", "optimizer", "weight_decay"),
    *("layer_decay", "drop_path", "ema_decay", "clip_norm", "pooling", "metric", "loss"),
}
# These follow from the records' digest, or do not affect the weights. Format 1 lacks them.
DESCRIPTIVE_DATA_KEYS = {"task", "class_counts", "labelling", "fold_names", "flow", "test_selection", "records"}
DATA_LABELS = {
    "images": "training images",
    "class_counts": "images a class",
    "test": "test images",
    "size": "px",
    "folds": "folds",
}


def get_identity_settings(manifest: FoldManifest) -> dict[str, Any]:
    """Return the config values that identify the run of `manifest`, whichever version of tfmel wrote it."""
    default_keys = OPTIONAL_IDENTITY_KEYS - manifest.config.model_dump(exclude_defaults=True).keys()
    if manifest.config.metadata_extras == get_implied_extras(manifest.config_values):
        default_keys.add(EXTRAS_KEY)
    return {key: value for key, value in manifest.config_values.items() if key not in RESUMABLE_KEYS | default_keys}


def list_differences(old: FoldManifest, new: FoldManifest) -> list[str]:
    """Describe each difference in config, weights or data that prevents `new` from resuming `old`."""
    old_values, new_values = old.config.model_dump(), new.config.model_dump()
    ignored_keys = set(RESUMABLE_KEYS)
    differences = []
    if old.weights_sha256 and new.weights_sha256:  # the same file may have another path on another machine
        if old.weights_sha256 == new.weights_sha256:
            ignored_keys.add("weights")
        elif old_values["weights"] == new_values["weights"]:
            differences.append(f"the file behind weights={new_values['weights']} has changed")
    differences += [
        f"{key} was {old_values[key]}, now {new_values[key]}"
        for key in new_values
        if key not in ignored_keys and old_values[key] != new_values[key]
    ]

    if old.task != new.task:
        differences.append(f"the task was {old.task.describe()}, now {new.task.describe()}")
    if old.data["fingerprint"] != new.data["fingerprint"]:
        changed = [
            f"{old.data[key]} {label}, now {new.data[key]}"
            for key, label in DATA_LABELS.items()
            if key in old.data and key in new.data and old.data[key] != new.data[key]
        ]
        differences.append(f"the records differ ({'; '.join(changed) or 'other images, labels or folds'})")
    elif not differences and old.data.get("metadata_encoder") != new.data.get("metadata_encoder"):
        differences.append("the values of metadata_columns differ")
    if old.data["external"] != new.data["external"]:
        differences.append(
            f"the external records differ ({len(old.data['external'])} sets, now {len(new.data['external'])})"
        )
    if old.data["pseudo_labels"] != new.data["pseudo_labels"]:
        differences.append(
            f"the run behind pseudo_labels differs ({old_values['pseudo_labels']}, now {new_values['pseudo_labels']})"
        )
    return differences


def inherit_metadata_extras(config_values: dict[str, Any], is_explicit: bool, stored: FoldManifest) -> dict[str, Any]:
    """Return the `config_values` with which to resume `stored`.

    A fold from before `metadata_extras` keeps its inputs, and its lack of that key, unless the user set other ones
    (`is_explicit`).
    """
    if EXTRAS_KEY in stored.config_values or (
        is_explicit and config_values[EXTRAS_KEY] != stored.config.metadata_extras
    ):
        return config_values
    return {key: value for key, value in config_values.items() if key != EXTRAS_KEY}
