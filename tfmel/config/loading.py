"""Loading configs from YAML files and overrides."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from tfmel.config.migration import EXTRAS_KEY, get_implied_extras, is_stored_without_extras
from tfmel.config.registries import AUGMENTATIONS, BACKBONES, LOSSES
from tfmel.config.schema import BaseConfig, TrainConfig
from tfmel.config.tabular import TabularConfig
from tfmel.config.yaml_reader import read_config_values
from tfmel.utils.errors import UserError, find_closest_match
from tfmel.utils.files import PathLike

PACKAGE_DIRECTORY = Path(__file__).resolve().parents[1]
BUILTIN_CONFIG_DIRECTORY = (
    PACKAGE_DIRECTORY / "configs" if (PACKAGE_DIRECTORY / "configs").is_dir() else PACKAGE_DIRECTORY.parent / "configs"
)
MAX_EXTENDS_DEPTH = 32
OPTIONAL_KEYS = (
    "size",
    "positive_share",
    "max_oversampling",
    "hold_out",
    "pseudo_labels",
    "clip_norm",
)


def get_default_weights(model: str) -> str:
    """Return the hub name that `weights=auto` selects for `model`."""
    if (weights := BACKBONES[model].weights) is None:
        raise UserError(f"The model {model!r} has no pretrained weights. Train it from scratch with --set weights=none")
    return weights


def load_config(source: PathLike, overrides: Mapping[str, Any] | None = None) -> TrainConfig:
    """Load and validate a training config.

    Args:
        source: The name of a built-in config, or the path of a YAML file.
        overrides: Values that replace the file's.
    """
    values = read_config_file(locate_config(source, Path()))
    if values.get("model") == "xgboost":
        raise UserError(f"{source} is a config for the tabular model. Use it with `tfmel tabular`")
    config = parse_config(merge_overrides(values, overrides or {}))
    if config.metadata and is_stored_without_extras(values) and EXTRAS_KEY not in (overrides or {}):
        config = config.model_copy(update={EXTRAS_KEY: get_implied_extras(values)})
    config.check()
    if config.weights.lower() == "auto":
        has_own_weights = BACKBONES[config.model].build_spec().is_keras_model
        return config.model_copy(update={"weights": "none" if has_own_weights else get_default_weights(config.model)})
    return config.model_copy(update={"weights": "none"}) if config.weights.lower() == "none" else config


def parse_list(value: Any) -> Any:
    """Split `value` at its commas if it is a string. None and `none` give an empty list."""
    if value is None or isinstance(value, str):
        names = (name.strip() for name in str(value).strip("[]").split(","))
        return [name for name in names if name.lower() not in ("", "none")]
    return value


def parse_config(values: dict[str, Any]) -> TrainConfig:
    """Validate `values` as a `TrainConfig`, accepting `none` for the optional keys."""
    if values.get("weights", "auto") is None:
        values["weights"] = "none"
    for key in OPTIONAL_KEYS:
        if str(values.get(key, "")).lower() in ("none", "null"):
            values[key] = None
    for key in values.keys() & {EXTRAS_KEY, "metadata_columns"}:
        values[key] = parse_list(values[key])
    config = validate_config(TrainConfig, values)
    registries = BACKBONES, LOSSES, AUGMENTATIONS
    return config.model_copy(update={each.key: each.check_name(getattr(config, each.key)) for each in registries})


def load_tabular_config(source: PathLike, overrides: Mapping[str, Any] | None = None) -> TabularConfig:
    """Load and validate a tabular config. The arguments are those of `load_config`."""
    values = read_config_file(locate_config(source, Path()))
    if values.get("model", "xgboost") != "xgboost":
        raise UserError(f"{source} is a config for images. `tabular` takes `tabular` or `published-tabular`")
    values |= overrides or {}
    for key in values.keys() & {"features", "metadata_columns"}:
        values[key] = parse_list(values[key])
    return validate_config(TabularConfig, values)


def check_keys(config_class: type[BaseConfig], values: Mapping[str, Any]) -> None:
    """Raise `UserError`, with the closest match, if `values` has a key that `config_class` lacks."""
    for key in values:
        if key not in config_class.model_fields:
            raise UserError(
                f"Unknown setting {key!r}. Did you mean {find_closest_match(str(key), config_class.model_fields)!r}?"
            )


def validate_config[Config: BaseConfig](config_class: type[Config], values: Mapping[str, Any]) -> Config:
    """Construct `config_class` from `values`, converting a validation error to a one-line `UserError`."""
    check_keys(config_class, values)
    try:
        return config_class(**values)
    except ValidationError as error:
        first_error = error.errors()[0]
        key, value = str(first_error["loc"][0]), first_error["input"]
        raise UserError(f"Bad setting {key}={value}: {first_error['msg'].replace('Input', 'it')}") from error


def merge_overrides(base: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Return `base` updated with `overrides`."""
    values = {**base, **{key: str(value) if isinstance(value, Path) else value for key, value in overrides.items()}}
    if "model" in overrides:
        values |= {
            key: value for key, value in select_model_values(base, overrides["model"]).items() if key not in overrides
        }
    return values


def select_model_values(base: Mapping[str, Any], model: Any) -> dict[str, Any]:
    """Return the values of `base` that change with its model: the weights, and in another family its defaults."""
    old_model, values = base.get("model", TrainConfig.model_fields["model"].default), dict[str, Any]()
    has_tag = "." in str(model)  # a timm name with a tag names weights
    if has_tag or (model != base.get("model") and base.get("weights", "none") not in ("none", None)):
        values["weights"] = "auto"
    if not BACKBONES.resolve_name(str(model)):
        return values
    backbone = BACKBONES[model]
    old_defaults = BACKBONES[old_model].defaults if BACKBONES.resolve_name(str(old_model)) else None
    if backbone.defaults != old_defaults:
        values |= backbone.defaults
    limit, fixed_stages = backbone.max_inherited_stages, base.get("fixed_stages", 0)
    is_other_family = old_defaults is None or BACKBONES[old_model].max_inherited_stages != limit
    if is_other_family and limit is not None and isinstance(fixed_stages, int):
        values.setdefault("fixed_stages", min(fixed_stages, limit))
    return values


def locate_config(source: PathLike, base_directory: Path) -> Path:
    """Return the path of `source`: a built-in config's name, or a path relative to `base_directory`."""
    builtin_paths = {path.stem: path for path in sorted(BUILTIN_CONFIG_DIRECTORY.glob("*.yaml"))}
    name, path = os.fspath(source), base_directory / Path(source).expanduser()
    # `Path("./fast")` equals `Path("fast")`, so a path object selects an existing file before a built-in config.
    if name in builtin_paths and (isinstance(source, str) or not path.is_file()):
        return builtin_paths[name]
    if not path.is_file():
        raise UserError(f"No config {name!r}. Give a YAML file or one of: {', '.join(builtin_paths)}")
    return path


def read_config_file(path: Path, descendants: tuple[Path, ...] = ()) -> dict[str, Any]:
    """Return the values in `path` merged over those of the file it extends. `descendants` detects cycles."""
    if path.resolve() in descendants:
        raise UserError(f"{path} extends itself. Remove one `extends` line")
    if len(descendants) > MAX_EXTENDS_DEPTH:
        raise UserError(f"{descendants[0]} extends more than {MAX_EXTENDS_DEPTH} files in a chain. Merge some of them")
    values = read_config_values(path)
    parent = values.pop("extends", None)
    base = read_config_file(locate_config(str(parent), path.parent), (*descendants, path.resolve())) if parent else {}
    return merge_overrides(base, values)
