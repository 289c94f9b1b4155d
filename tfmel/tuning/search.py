"""The Optuna study of `tune`: storage, pruning and the loop over trials."""

import sqlite3
import time
from collections.abc import Callable, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

import optuna
import pandas as pd

from tfmel.artifacts.fold import STATE_FILE
from tfmel.config.migration import migrate_stored_values
from tfmel.config.schema import TrainConfig
from tfmel.tuning.search_space import suggest_value
from tfmel.utils.errors import InfeasibleConfigError, UserError
from tfmel.utils.files import handle_write_errors
from tfmel.utils.interruption import StopController
from tfmel.utils.logs import logger

STUDY_FILE = "study.db"
STARTUP_TRIALS = 4  # sampled at random and never pruned
LAST_RUN_MARGIN = 1.5  # the held-out fold's run has more images than a trial, and is not pruned


def format_trial_name(trial: Any) -> str:
    """Return the name of the run directory of `trial`."""
    return f"trial{trial.number:03d}"


def format_settings(values: Mapping[str, Any]) -> str:
    """Format `values` as `key=value` pairs."""
    return ", ".join(
        f"{key}={value:.3g}" if isinstance(value, float) else f"{key}={value}" for key, value in values.items()
    )


def has_study(output_directory: Path) -> bool:
    """Return whether `output_directory` has a study of `tune`. Optuna itself would add tables to any other database."""
    uri = f"{(output_directory / STUDY_FILE).resolve().as_uri()}?mode=rw"
    try:
        with closing(sqlite3.connect(uri, uri=True)) as connection:
            return connection.execute("SELECT 1 FROM studies WHERE study_name = 'tfmel'").fetchone() is not None
    except sqlite3.Error:
        return False


def open_study(output_directory: Path, identity: dict[str, Any]) -> Any:
    """Create or load the study in `output_directory`. Raises `UserError` if it has another `identity`."""
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    pruner = optuna.pruners.MedianPruner(n_startup_trials=STARTUP_TRIALS)
    storage = f"sqlite:///{(output_directory / STUDY_FILE).resolve()}"
    study = optuna.create_study(
        storage=storage, study_name="tfmel", direction="maximize", pruner=pruner, load_if_exists=True
    )
    stored = study.user_attrs.get("about", identity)
    stored_values = TrainConfig(**migrate_stored_values(stored["recipe"])).model_dump()  # with defaults for newer keys
    changed_keys = [key for key in identity if key != "recipe" and stored[key] != identity[key]]
    changed_keys += [f"{key} (was {value})" for key, value in stored_values.items() if value != identity["recipe"][key]]
    if changed_keys:
        raise UserError(
            f"{output_directory} holds a different search: its {' and '.join(changed_keys)} differ. "
            "Give --out a new directory"
        )
    study.set_user_attr("about", identity)
    return study


def build_pruning_check(trial: Any, history_path: Path, config: TrainConfig) -> Callable[[], bool]:
    """Return a predicate that is true once `trial` is below the median at a quartile of `config.epochs`.

    It reads the validation values of `config.metric` from `history_path`.
    """
    last_mtime, is_pruned = 0, False

    def should_prune() -> bool:
        nonlocal last_mtime, is_pruned
        if history_path.exists() and (mtime := history_path.stat().st_mtime_ns) != last_mtime:
            last_mtime, history = mtime, pd.read_csv(history_path)
            scores = history.get("val_metric", history.val_auc)  # higher is better in both
            quarter = 4 * len(scores) // config.epochs
            if 0 < quarter < 4 and quarter > 4 * (len(scores) - 1) // config.epochs:
                trial.report(scores.max(), quarter)
                is_pruned = trial.should_prune()
        return is_pruned

    return should_prune


def resume_trial(study: Any, frozen_trial: Any) -> Any:
    """Return a live trial for the running `frozen_trial` of `study`. Optuna has no public API for its id."""
    return optuna.Trial(study, frozen_trial._trial_id)


def run_trials(
    study: Any,
    space: Mapping[str, Any],
    trial_count: int,
    seed: int,
    objective: Callable[[Any], float | None],
    stop_controller: StopController,
    output_directory: Path,
    fold_count: int,
) -> None:
    """Run trials until `study` has `trial_count` of them or time runs out.

    Args:
        study: The Optuna study.
        space: The distribution of each searched key.
        trial_count: The total, including trials of earlier calls.
        seed: The sampler's seed.
        objective: Returns a trial's score, which is maximised, or None if it was pruned or stopped.
        stop_controller: Gives the time limit and signals.
        output_directory: Contains the trials' runs.
        fold_count: The number of folds that each trial trains.
    """
    states, longest_seconds = optuna.trial.TrialState, 0.0
    # Time is reserved for the held-out fold, so that a search that runs out of it still ends with a score.
    while (
        stop_controller.get_remaining_seconds() > longest_seconds * (1 + LAST_RUN_MARGIN / fold_count)
        and not stop_controller.is_stop_requested()
    ):
        interrupted = study.get_trials(states=[states.RUNNING])
        if not interrupted and len(study.trials) >= trial_count:
            return
        # Seeded by the trial's number, so that a resumed search samples what an uninterrupted one would.
        study.sampler = optuna.samplers.TPESampler(
            n_startup_trials=STARTUP_TRIALS, seed=(seed + len(study.trials) - len(interrupted)) % 2**32
        )
        trial = resume_trial(study, interrupted[0]) if interrupted else study.ask()
        for key, distribution in space.items():
            suggest_value(trial, key, distribution)
        logger.info(f"Trial {trial.number}: {format_settings(trial.params)}")
        start_time = time.monotonic()
        try:
            score = objective(trial)
        except InfeasibleConfigError as error:
            logger.warning(f"Trial {trial.number} failed: {error}")
            study.tell(trial, state=states.FAIL)
            continue
        if score is None and stop_controller.is_stop_requested():
            return
        longest_seconds = max(longest_seconds, time.monotonic() - start_time)
        study.tell(trial, score, states.PRUNED if score is None else states.COMPLETE)
        logger.info(f"Trial {trial.number}: " + ("pruned" if score is None else trial.user_attrs["description"]))
        with handle_write_errors(output_directory):  # checkpoints are most of a trial's size, and it never resumes
            for checkpoint_path in (output_directory / format_trial_name(trial)).glob(f"fold*/{STATE_FILE}"):
                checkpoint_path.unlink()
