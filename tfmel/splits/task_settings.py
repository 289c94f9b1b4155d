"""Whether a config and external records suit the task of the main records."""

import pandas as pd

from tfmel.config.schema import TrainConfig
from tfmel.config.task import Task
from tfmel.datasets.class_names import match_classes
from tfmel.records.record_set import RecordSet
from tfmel.utils.errors import InfeasibleConfigError, UserError


def check_task_settings(config: TrainConfig, task: Task) -> None:
    """Raise `InfeasibleConfigError` if `config` has a setting that needs a positive class, and `task` has none."""
    is_set = {
        "smote=0": config.smote > 0,
        "external_images=all": config.external_images != "all",
        "positive_weight=1 or positive_weight=balanced": config.positive_weight not in (1, "balanced"),
    }
    for fix, applies in is_set.items():
        if applies and task.is_multiclass:
            raise InfeasibleConfigError(f"The task {task.describe()} has no positive class. Set {fix}")


def convert_targets(records: RecordSet, task: Task) -> pd.Series:
    """Return the targets of `records` as class indices of `task`. Raises `UserError` if they mean something else."""
    if records.task.classes == task.classes and records.task.is_multiclass == task.is_multiclass:
        return records.index.target
    if task.is_multiclass and records.task.is_multiclass:
        matches = match_classes(records.task.classes, task.classes)
        if len(matches) == len(records.task.classes):
            return task.encode_targets(records.task.decode_targets(records.index.target).map(matches))
    raise UserError(
        f"{records.directory} has the task {records.task.describe()}, and the main records {task.describe()}. "
        "Pack both with the same --task and classes"
    )
