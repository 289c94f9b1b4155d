"""What a model learns: the classes, and how their targets and scores are stored."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, get_args

import numpy as np

from tfmel.utils.errors import UserError, format_list

if TYPE_CHECKING:
    import pandas as pd

TaskName = Literal["melanoma", "malignancy", "binary", "multiclass"]
TASK_NAMES: tuple[TaskName, ...] = get_args(TaskName)
POSITIVE = 1  # the index of the scored class of a two-class task
SCORE_PREFIX = "pred_"


@dataclass(frozen=True)
class Task:
    """A classification task. A two-class task lists its negative class first.

    In memory a target is an index into `classes`. The scores of n images have shape (n,) for a two-class task, the
    probability of its positive class, and (n, len(classes)) for `multiclass`.
    """

    name: TaskName = "melanoma"
    classes: tuple[str, ...] = ("not melanoma", "melanoma")

    @classmethod
    def from_stored(cls, parent: Mapping[str, Any]) -> "Task":
        """Return the task under the key `task` of `parent`. Format 1 lacks that key, and is always melanoma."""
        return cls(parent["task"]["name"], tuple(parent["task"]["classes"])) if "task" in parent else cls()

    def to_stored(self) -> dict[str, Any]:
        """Return the entry that `from_stored` reads, to merge into its parent."""
        return {"task": {"name": self.name, "classes": list(self.classes)}}

    @property
    def is_multiclass(self) -> bool:
        return self.name == "multiclass"

    @property
    def positive_class(self) -> str:
        return self.classes[POSITIVE]

    @property
    def score_shape(self) -> tuple[int, ...]:
        """The shape of one image's score."""
        return (len(self.classes),) if self.is_multiclass else ()

    def describe(self) -> str:
        """Return the task and its classes, for a message."""
        separator = ", " if self.is_multiclass else " against "
        return f"{self.name} ({separator.join(self.classes if self.is_multiclass else self.classes[::-1])})"

    def describe_counts(self, targets: np.ndarray) -> str:
        """Return the number of `targets` in each class, for a message."""
        counts = np.bincount(targets, minlength=len(self.classes))
        return ", ".join(f"{count:,} {name}" for name, count in zip(self.classes, counts, strict=True))

    def decode_targets(self, targets: "pd.Series") -> "pd.Series":
        """Return the class indices `targets` as files store them: names for multiclass, else 0 and 1."""
        return targets.astype(object).map(dict(enumerate(self.classes))) if self.is_multiclass else targets

    def encode_targets(self, stored: "pd.Series") -> "pd.Series":
        """Invert `decode_targets`, as nullable integers. A multiclass column must have been read as text."""
        if not self.is_multiclass:
            return stored.astype("Int64")
        if unknown := sorted(set(stored.dropna()) - {"", *self.classes}):
            raise UserError(f"The class {format_list(unknown)} is not one of the task {self.describe()}")
        return stored.map({name: index for index, name in enumerate(self.classes)}).astype("Int64")

    def list_score_columns(self, column: str = "pred") -> list[str]:
        """Return the columns with probabilities. `column` is `pred` in `oof.csv`, and `target` in a submission."""
        return [SCORE_PREFIX + name for name in self.classes] if self.is_multiclass else [column]

    def format_scores(self, scores: np.ndarray, column: str = "pred") -> dict[str, np.ndarray]:
        """Return the table columns of `scores`. For multiclass, `column` holds the name of the likeliest class."""
        if not self.is_multiclass:
            return {column: scores}
        likeliest = np.array(self.classes, object)[scores.argmax(axis=1)]
        return {column: likeliest, **dict(zip(self.list_score_columns(), scores.T, strict=True))}

    def read_scores(self, table: "pd.DataFrame", column: str = "pred") -> np.ndarray:
        """Invert `format_scores`."""
        return table[self.list_score_columns(column)].to_numpy(float).reshape(len(table), *self.score_shape)

    def list_text_columns(self, column: str = "pred") -> list[str]:
        """Return the columns of names, which a CSV reader must not parse as numbers. `column` holds the prediction."""
        return ["image_name", *(dict.fromkeys(("target", column)) if self.is_multiclass else ())]


MELANOMA_TASK = Task()
MALIGNANCY_TASK = Task("malignancy", ("not malignant", "malignant"))
