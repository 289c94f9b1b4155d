"""`tfmel tune`: Bayesian hyperparameter search, scored on a held-out fold."""

from collections.abc import Mapping, Sequence
from typing import Any

from tfmel.config.loading import load_config
from tfmel.config.schema import TrainConfig
from tfmel.distribute.devices import select_devices
from tfmel.records.locking import lock_for_reading
from tfmel.splits.indexing import open_records
from tfmel.utils import default_paths
from tfmel.utils.errors import UserError, import_optional
from tfmel.utils.files import PathLike, to_paths
from tfmel.utils.interruption import StopController


def tune(
    records: PathLike | None = None,
    out: PathLike = "tuning",
    *,
    config: PathLike = "fast",
    search: Mapping[str, str | Sequence[Any]] | None = None,
    set: Mapping[str, Any] | None = None,
    trials: int = 20,
    fold: int | Sequence[int] | None = None,
    hold_out: int | None = None,
    external: PathLike | Sequence[PathLike] = (),
    time_limit: str | float | None = None,
    device: str = "auto",
    backend: str = "auto",
) -> dict[str, Any]:
    """Run or resume a search, write the best config to `out/best.yaml`, and score it on the held-out fold.

    Args:
        records: The records directory. Defaults to that of `pack`, else the attached data set.
        out: The output directory.
        config: The name of a built-in config, or a YAML file.
        search: For each key, `LOW:HIGH`, `LOW:HIGH:log` or a list of choices.
        set: Config overrides for all trials.
        trials: The number of trials.
        fold: The folds that trials validate on. Defaults to the first that is not held out.
        hold_out: The fold that no trial sees. Defaults to the first.
        external: More records to train on.
        time_limit: As in `train`.
        device: `auto`, `tpu`, `gpu` or `cpu`.
        backend: `auto`, `tensorflow` or `jax`.

    Returns:
        The number of completed `trials`, the best `settings`, `search_auc` and `held_out_auc`; and the config's
        `metric`, which the search optimises, with its `search_score` and `held_out_score`.

    Example:
        >>> tfmel.tune("records", search={"lr": "1e-4:5e-3:log"}, trials=10)
    """
    stop_controller, (out,) = StopController(time_limit), to_paths(out)
    import_optional("optuna", "Tuning")
    from tfmel.tuning.search_space import parse_search_space
    from tfmel.tuning.tuner import Tuner

    def create_config(overrides: Mapping[str, Any]) -> TrainConfig:
        return load_config(config, {**(set or {}), **overrides})

    space, devices = parse_search_space(search or {}, create_config({})), select_devices(device, backend)
    if trials < 1:
        raise UserError(f"--trials must be at least 1, not {trials}")
    record_paths = to_paths(records or default_paths.find_records()) + to_paths(external)
    with lock_for_reading(record_paths):
        record_sets = list(map(open_records, record_paths))
        tuner = Tuner(out, record_sets, create_config, fold, hold_out, devices, stop_controller)
        result = tuner.run_search(space, trials)
    stop_controller.reraise_signal()
    return result
