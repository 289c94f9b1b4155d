"""Parsing the search space of `tune`: `LOW:HIGH`, `LOW:HIGH:log` or comma-separated choices."""

from collections.abc import Mapping, Sequence
from typing import Any

from optuna import Trial
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution

from tfmel.config.loading import check_keys, parse_config
from tfmel.config.schema import TrainConfig
from tfmel.utils.errors import UserError

DEFAULT_SPACE = {"lr": "1e-4:5e-3:log", "positive_share": "0.1:0.5", "augment": "crop,mild,uniform", "dropout": "0:0.5"}
RESERVED_KEYS = ("all_data", "hold_out", "always_validate")


def get_default_space(config: TrainConfig) -> dict[str, str]:
    """Return the space that is searched without `--search`. Under AdamW it has that config's regularisers."""
    if config.optimizer != "adamw":
        return DEFAULT_SPACE
    space = {"lr": f"{config.lr / 5:g}:{config.lr * 5:g}:log", "weight_decay": "1e-3:0.3:log", "layer_decay": "0.6:1"}
    return space | ({"drop_path": "0:0.3"} if config.drop_path else {}) | {"positive_share": "0.1:0.5"}


def parse_distribution(key: str, text: str) -> BaseDistribution:
    """Return the distribution that `text` specifies for the config field `key`."""
    if ":" not in text:
        return CategoricalDistribution([choice.strip() for choice in text.split(",")])
    low, high, *scale = text.split(":")
    try:
        if scale not in ([], ["log"]):
            raise ValueError(f"unknown scale {scale[0]!r}")
        if "float" in str(TrainConfig.model_fields[key].annotation):
            return FloatDistribution(float(low), float(high), log=bool(scale))
        return IntDistribution(int(low), int(high), log=bool(scale))
    except ValueError as error:
        raise UserError(f"Cannot read --search {key}={text} ({error}). Give LOW:HIGH, LOW:HIGH:log or A,B,C") from error


def suggest_value(trial: Trial, key: str, distribution: Any) -> None:
    """Sample `key` from `distribution` in `trial`. A resumed trial keeps its earlier value."""
    if isinstance(distribution, CategoricalDistribution):
        trial.suggest_categorical(key, distribution.choices)
    else:
        suggest = trial.suggest_int if isinstance(distribution, IntDistribution) else trial.suggest_float
        suggest(key, distribution.low, distribution.high, log=distribution.log)


def parse_search_space(search: Mapping[str, str | Sequence[Any]], config: TrainConfig) -> dict[str, BaseDistribution]:
    """Return the distribution of each key of `search`, or the default space of `config` if it is empty."""
    texts = {
        key: spec if isinstance(spec, str) else ",".join(map(str, spec)) for key, spec in search.items()
    } or get_default_space(config)
    check_keys(TrainConfig, texts)
    for key in texts.keys() & RESERVED_KEYS:
        raise UserError(f"`tune` sets {key} itself. Remove it from --search")
    if "metric" in texts:
        raise UserError("Trials must share their metric. Move it from --search to --set")
    space = {key: parse_distribution(key, text) for key, text in texts.items()}
    for key, distribution in space.items():  # a value that is invalid is rejected before any trial runs
        for value in getattr(distribution, "choices", None) or [getattr(distribution, end) for end in ("low", "high")]:
            parse_config({key: value})
    return space
