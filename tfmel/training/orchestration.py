"""From a pool of images to a run: splitting, resuming and cross-validating."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from tfmel.artifacts.aggregation import publish_results
from tfmel.artifacts.fold import FoldManifest
from tfmel.artifacts.run import RunDirectory
from tfmel.config.schema import MAX_IMAGE_SIZE, MIN_IMAGE_SIZE
from tfmel.distribute.devices import DeviceSelection
from tfmel.distribute.hosts import HostGroup
from tfmel.splits.folds import normalize_folds
from tfmel.splits.pool import FoldSplit, ImagePool
from tfmel.training.resume_plan import plan_resume
from tfmel.training.teachers import Teacher
from tfmel.utils.errors import UserError
from tfmel.utils.files import to_paths
from tfmel.utils.interruption import StopController, StopRequested
from tfmel.utils.logs import logger


def run_training(
    run: RunDirectory,
    pool: ImagePool,
    fold: int | Sequence[int] | None,
    selection: DeviceSelection,
    stop_controller: StopController,
    resume_from: Sequence[Path] = (),
    callbacks: Sequence[Any] = (),
) -> tuple[dict[str, Any], bool]:
    """Train the unfinished folds of `run`. Return its summary, and whether it was stopped.

    Args:
        run: The output directory.
        pool: The images and the config.
        fold: The folds to train; all if None.
        selection: The devices, which are opened only if there is work.
        stop_controller: Signals a time limit or an interrupt.
        resume_from: Other copies of the run to import folds from.
        callbacks: Keras callbacks, called for each fold.
    """
    config, hosts = pool.config, selection.hosts
    folds = normalize_folds(fold) or pool.folds
    teacher = Teacher(to_paths(config.pseudo_labels)[0], "pseudo_labels") if config.pseudo_labels else None
    splits = [build_split(pool, fold_index, teacher, hosts) for fold_index in folds]

    size = config.size or min(max(pool.main.size, config.least_size, MIN_IMAGE_SIZE), MAX_IMAGE_SIZE)
    data = pool.describe_data() | {"pseudo_labels": hosts.run_on_leader(teacher.compute_identity) if teacher else None}
    requested = FoldManifest(-1, config.model_dump() | {"size": size}, data)
    requested.config.check()
    if hosts.reduce_any(hosts.run_on_leader(lambda: requested) != requested):
        raise UserError(
            "The hosts have different records or configs. Give each the same arguments, except --process-id"
        )
    # Added after that comparison, since each host may have its own path. The report reads the table from there.
    requested = replace(requested, data=data | {"records": str(pool.main.directory.resolve())})
    resume_plan = hosts.run_on_leader(lambda: plan_resume(run, requested, pool, folds, list(resume_from)))

    stopped = False
    if splits := [split for split in splits if split.fold in resume_plan.pending_folds]:
        strategy = selection.strategy
        logger.info(strategy.describe(config.precision))
        logger.info(f"Training {config.model} at {size} px with weights={config.weights}, into {run.path}")
        # Imported late, since Keras fixes its backend at import.
        from tfmel.training.cross_validator import CrossValidator

        with stop_controller.handle_signals():
            try:
                CrossValidator(
                    run, pool, splits, strategy, resume_plan, stop_controller.is_stop_requested, callbacks
                ).train_folds()
            except StopRequested:
                stopped = True
    else:
        logger.info(f"Nothing to train: fold {', '.join(map(str, folds))} of {run.path} already finished")
    return hosts.run_on_leader(lambda: publish_results(run)) or {
        "state": "unfinished",
        "auc": None,
        "folds_held": [],
    }, stopped


def build_split(pool: ImagePool, fold: int, teacher: Teacher | None, hosts: HostGroup) -> FoldSplit:
    """Return the split of `fold`, with pseudo-labels from `teacher` if there is one."""
    if teacher is None:
        return pool.create_split(fold)
    directory = hosts.run_on_leader(lambda: teacher.find_leak_free_fold(fold, pool.get_excluded_provenance(fold)))
    scores = hosts.run_on_leader(
        lambda: teacher.read_test_scores(directory, list(pool.table.image_name.iloc[pool.test]), pool.task)
    )
    return pool.create_split(fold, scores, directory.path)
