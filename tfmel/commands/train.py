"""`tfmel train`: train a run from records, or resume it."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tfmel.artifacts.results import log_summary
from tfmel.artifacts.run import RunDirectory
from tfmel.config.loading import load_config
from tfmel.distribute.devices import select_devices
from tfmel.distribute.hosts import HostGroup
from tfmel.records.locking import lock_for_reading
from tfmel.reporting.page import write_report_if_missing
from tfmel.splits.indexing import open_records
from tfmel.splits.pool import ImagePool
from tfmel.training.ood_fitting import write_statistics_if_missing
from tfmel.training.orchestration import run_training
from tfmel.utils import default_paths
from tfmel.utils.files import PathLike, to_paths
from tfmel.utils.interruption import StopController
from tfmel.utils.logs import logger


def train(
    records: PathLike | None = None,
    out: PathLike | None = None,
    *,
    config: PathLike = "published",
    fold: int | Sequence[int] | None = None,
    set: Mapping[str, Any] | None = None,
    external: PathLike | Sequence[PathLike] = (),
    device: str = "auto",
    backend: str = "auto",
    time_limit: str | float | None = None,
    resume_from: PathLike | Sequence[PathLike] = (),
    callbacks: Sequence[Any] = (),
    coordinator: str | None = None,
    num_processes: int = 1,
    process_id: int = 0,
    **settings: Any,
) -> dict[str, Any]:
    """Train the folds that are not finished.

    Args:
        records: The records directory. Defaults to that of `pack`, else the attached data set.
        out: The run directory. Defaults to `runs/CONFIG`.
        config: The name of a built-in config, or a YAML file.
        fold: The folds to train. Defaults to all.
        set: Config overrides.
        external: More records to train on.
        device: `auto`, `tpu`, `gpu` or `cpu`.
        backend: `auto`, `tensorflow` or `jax`.
        time_limit: Seconds, or a duration such as `8h30m`, before which to save and stop.
        resume_from: Copies of this run to import folds from.
        callbacks: Keras callbacks. Each fold is one training to them.
        coordinator: With several hosts, the `HOST:PORT` of process 0.
        num_processes: The number of hosts.
        process_id: The index of this host.
        **settings: More config overrides, such as `epochs=10`.

    Returns:
        The contents of `summary.json`.

    Example:
        >>> tfmel.train("records", "runs/b0", config="fast", fold=0, epochs=6)["auc"]
    """
    stop_controller = StopController(time_limit)
    train_config = load_config(config, {**(set or {}), **settings})
    hosts = HostGroup(coordinator, num_processes, process_id)
    devices = select_devices(device, backend, hosts)
    if devices.hardware == "tpu" or hosts.count > 1:
        _ = devices.strategy  # must come before third-party records import TensorFlow, and before hosts communicate
    run = RunDirectory(to_paths(out or default_paths.get_working_directory() / "runs" / Path(config).stem)[0])
    record_paths = to_paths(records or default_paths.find_records())[:1] + to_paths(external)
    with lock_for_reading(record_paths):
        main_records, *external_records = map(open_records, record_paths)
        pool = ImagePool(main_records, external_records, train_config)
        summary, stopped = run_training(run, pool, fold, devices, stop_controller, to_paths(resume_from), callbacks)
        hosts.run_on_leader(lambda: write_statistics_if_missing(run, pool))
    if summary["auc"] is not None and not stopped:
        hosts.run_on_leader(lambda: write_report_if_missing(run))
    log_summary(run, summary)
    if stopped:
        logger.info(stop_controller.describe_stop())
    stop_controller.reraise_signal()
    return summary
