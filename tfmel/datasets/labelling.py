"""How the labels of a source become the targets of a task."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast

from tfmel.config.task import TASK_NAMES, Task, TaskName
from tfmel.datasets.parsing import parse_boolean, parse_signed_number
from tfmel.records.columns import format_cell
from tfmel.utils.errors import UserError


@dataclass(frozen=True)
class Labelling:
    """The task to read labels for, and the options that define its classes."""

    task_name: TaskName = "melanoma"
    target_column: str | None = None
    positive: tuple[str, ...] = ()  # the values of the positive class of `binary`
    task: Task | None = None  # that of existing records or a run, whose classes are kept
    min_class_size: int = 1  # in images
    is_default: bool = False  # no task was named, so the source may imply another
    reads_labels: bool = True

    @classmethod
    def from_options(
        cls,
        task: str | None,
        target_column: str | None = None,
        positive: object = (),
        min_class_size: int | None = None,
    ) -> "Labelling":
        """Validate the flags of the same names. `positive` is one value or a sequence of them."""
        values = parse_positive_values(positive)
        name = task or ("binary" if values else "melanoma")
        if name not in TASK_NAMES:
            raise UserError(f"--task must be one of {', '.join(TASK_NAMES)}, not {task!r}")
        if values and name != "binary":
            raise UserError(f"--positive defines a class of --task binary, and not of {name}. Remove one of the two")
        if min_class_size is not None and (name != "multiclass" or min_class_size < 1):
            raise UserError("--min-class-size takes a positive number of images, and needs --task multiclass")
        is_default = task is None and not values
        return cls(cast(TaskName, name), target_column, values, None, min_class_size or 1, is_default)

    @classmethod
    def from_stored(cls, parent: Mapping[str, Any], positive: object = ()) -> "Labelling":
        """Return the labelling of a records' manifest, or of a summary's `data`. `positive` replaces its values."""
        task, stored, values = Task.from_stored(parent), parent.get("labelling", {}), parse_positive_values(positive)
        if values and task.name != "binary":
            raise UserError(f"--positive applies to the task binary, and not to {task.describe()}. Remove it")
        return cls(task.name, stored.get("target_column"), values or tuple(stored.get("positive", ())), task)

    def to_stored(self) -> dict[str, Any]:
        """Return the entry that `from_stored` reads beside the task's."""
        return {"labelling": {"target_column": self.target_column, "positive": list(self.positive)}}

    @property
    def reads_class_names(self) -> bool:
        """Whether a label is the text of one column, as opposed to what the ontology derives from all of them."""
        return self.task_name in ("binary", "multiclass")

    @property
    def has_coded_positives(self) -> bool:
        """Whether the positive values of `binary` are numbers or booleans, which mean nothing without their column."""
        return self.task_name == "binary" and all(
            parse_boolean(value) >= 0 or not math.isnan(parse_signed_number(value)) for value in self.positive
        )

    @property
    def requires_target_column(self) -> bool:
        """Whether only `target_column` gives classes. For an existing task, a source may name them in another way."""
        return self.target_column is not None and (self.task is None or self.has_coded_positives)


def parse_positive_values(positive: object) -> tuple[str, ...]:
    """Return `positive`, one value or a sequence of them, as distinct texts."""
    values = positive if isinstance(positive, Sequence | set) and not isinstance(positive, str) else [positive]
    return tuple(dict.fromkeys(format_cell(value).strip() for value in values if value is not None))


MELANOMA_LABELLING = Labelling()
NO_LABELS = Labelling(reads_labels=False)
