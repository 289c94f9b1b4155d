"""Running a search over configs, then scoring the best one on a held-out fold."""

import gc
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import optuna
import pandas as pd

from tfmel.artifacts.results import open_results
from tfmel.artifacts.run import RunDirectory
from tfmel.config.schema import TrainConfig
from tfmel.distribute.devices import DeviceSelection
from tfmel.metrics.selection import compute_metric_value, get_metric_sign
from tfmel.records.record_set import RecordSet
from tfmel.splits.folds import normalize_folds
from tfmel.splits.pool import ImagePool
from tfmel.training.orchestration import run_training
from tfmel.tuning.search import (
    STUDY_FILE,
    build_pruning_check,
    format_settings,
    format_trial_name,
    has_study,
    open_study,
    run_trials,
)
from tfmel.utils.errors import UserError, format_count
from tfmel.utils.files import lock_directory, write_bytes, write_csv, write_json
from tfmel.utils.interruption import StopController
from tfmel.utils.logs import logger
from tfmel.utils.outputs import check_outputs

OUTPUT_FILES = (STUDY_FILE, "trials.csv", "best.yaml", "tuning.json")


class Tuner:
    """A hyperparameter search in `output_directory`.

    Args:
        output_directory: Receives the study, a run per trial and the results.
        record_sets: The main records, then any external ones.
        create_config: Returns the base config with the given overrides.
        fold: The folds that trials validate on. None selects the first that is not held out.
        hold_out: The fold that no trial sees. None selects the first.
        devices: The devices to train on.
        stop_controller: Gives the time limit and signals.
    """

    def __init__(
        self,
        output_directory: Path,
        record_sets: Sequence[RecordSet],
        create_config: Callable[[Mapping[str, Any]], TrainConfig],
        fold: int | Sequence[int] | None,
        hold_out: int | None,
        devices: DeviceSelection,
        stop_controller: StopController,
    ) -> None:
        self.output_directory, self.record_sets, self.create_config = output_directory, record_sets, create_config
        self.devices, self.stop_controller, self.base_config = devices, stop_controller, create_config({})
        self.metric = "auc" if self.base_config.metric == "auto" else self.base_config.metric
        if self.base_config.all_data:
            raise UserError("`tune` needs validation folds. Set all_data=false")
        all_folds = self.create_pool(self.base_config).folds
        self.hold_out = all_folds[0] if hold_out is None else hold_out
        search_pool = self.create_pool(self.base_config.model_copy(update={"hold_out": self.hold_out}))
        self.folds = normalize_folds(fold) or search_pool.folds[:1]
        if self.hold_out in self.folds or len(all_folds) < 3:
            raise UserError("`tune` needs one fold to hold out, another to search on and a third to train on")
        for search_fold in self.folds:
            search_pool.create_split(search_fold)  # raises for an invalid fold before anything is written

    def create_pool(self, config: TrainConfig) -> ImagePool:
        """Return the images of all record sets under `config`."""
        return ImagePool(self.record_sets[0], list(self.record_sets[1:]), config)

    def train_run(self, name: str, config: TrainConfig, folds: list[int]) -> tuple[dict[str, Any], bool]:
        """Train `folds` with `config` in the subdirectory `name`. Returns the summary, and whether it was stopped."""
        gc.collect()  # frees the previous trial's network and traced functions
        run = RunDirectory(self.output_directory / name)
        return run_training(run, self.create_pool(config), folds, self.devices, self.stop_controller)

    def compute_score(self, name: str) -> float:
        """Return the config's metric of the finished run in the subdirectory `name`."""
        results = open_results(self.output_directory / name)
        oof = results.get_main_oof()
        return compute_metric_value(self.metric, oof.target, results.task.read_scores(oof))

    def format_score(self, score: float) -> str:
        return f"{'AUC' if self.metric == 'auc' else self.metric} {score:.4f}"

    def read_trial_scores(self, trial: Any) -> dict[str, float | None]:
        """Return the AUC and the metric of `trial`. A pruned trial's are those at which it was pruned, or None."""
        score = None if trial.value is None else get_metric_sign(self.metric) * trial.value
        return {"auc": trial.user_attrs.get("auc")} | {self.metric: score}

    def evaluate_trial(self, trial: Any) -> float | None:
        """Return the metric of `trial`, signed so that higher is better, or None if it was pruned or stopped."""
        config = self.create_config(trial.params | {"hold_out": self.hold_out, "always_validate": True})
        name = format_trial_name(trial)
        history_path = RunDirectory(self.output_directory / name).get_fold(self.folds[0]).path / "history.csv"
        self.stop_controller.extra_condition = build_pruning_check(trial, history_path, config)
        try:
            summary, stopped = self.train_run(name, config, self.folds)
        finally:
            self.stop_controller.extra_condition = None
        if stopped:
            return None
        if summary["auc"] is None:
            raise UserError("The validation images of the search have one class. Choose another --fold")
        score = self.compute_score(name)
        trial.set_user_attr("auc", summary["auc"])
        trial.set_user_attr("description", self.format_score(score))
        return get_metric_sign(self.metric) * score

    def evaluate_best_trial(self, trial: Any) -> dict[str, Any]:
        """Write the config of `trial` to `best.yaml`, and score it on the held-out fold."""
        config, path = self.create_config(trial.params), self.output_directory / "best.yaml"
        write_bytes(path, config.to_yaml().encode())
        logger.info(f"Best: trial {trial.number} with {format_settings(trial.params)}, written to {path}")
        summary, _ = self.train_run(name := f"held-out-{format_trial_name(trial)}", config, [self.hold_out])
        scores = self.read_trial_scores(trial)
        return {
            "settings": trial.params,
            "search_auc": scores["auc"],
            "held_out_auc": summary["auc"],
            "search_score": scores[self.metric],
            "held_out_score": None if summary["auc"] is None else self.compute_score(name),
        }

    def run_search(self, space: Mapping[str, Any], trial_count: int) -> dict[str, Any]:
        """Run or resume `trial_count` trials over `space`, and return the best values and their scores."""
        directory, fold_fields = self.output_directory, {"folds": self.folds, "hold_out": self.hold_out}
        identity = {"recipe": self.base_config.model_dump(), "space": repr(space), **fold_fields}
        identity["records"] = [records.digest for records in self.record_sets]
        check_outputs([directory / name for name in OUTPUT_FILES], is_own=lambda _: has_study(directory))
        busy_message = f"Another process is tuning in {directory}. Wait for it, or give --out another directory"
        with lock_directory(directory, busy_message):
            study, seed = open_study(directory, identity), self.base_config.seed
            run_trials(
                study, space, trial_count, seed, self.evaluate_trial, self.stop_controller, directory, len(self.folds)
            )
            rows = [
                {
                    "trial": trial.number,
                    "state": trial.state.name.lower(),
                    **self.read_trial_scores(trial),
                    **trial.params,
                }
                for trial in study.trials
            ]
            write_csv(directory / "trials.csv", pd.DataFrame(rows))
            completed = study.get_trials(states=[optuna.trial.TrialState.COMPLETE])
            result: dict[str, Any] = {"trials": len(completed), "settings": None, "metric": self.metric}
            result |= dict.fromkeys(("search_auc", "held_out_auc", "search_score", "held_out_score"))
            if completed:
                result |= self.evaluate_best_trial(study.best_trial)
            write_json(directory / "tuning.json", result | fold_fields)
        if result["held_out_auc"] is not None:
            logger.info(
                f"{self.format_score(result['held_out_score'])} on fold {self.hold_out}, which the search never saw"
            )
        elif self.stop_controller.is_stop_requested():
            logger.info(self.stop_controller.describe_stop())
        else:
            raise UserError(f"None of {format_count(len(rows), 'trial')} succeeded (see above). Change --search")
        return result
