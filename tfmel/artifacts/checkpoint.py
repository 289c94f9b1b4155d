"""A fold's training state, stored in one file so that it is replaced atomically."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from tfmel.utils.arrays import Arrays, read_arrays, write_arrays

ARRAY_GROUPS = ("weights", "best", "optimizer", "average", "half0", "half1")
NO_SCORE = -1e9  # below every value of a metric; JSON has no infinity


@dataclass
class TrainingProgress:
    """The counters of training. The data order is derived from the seed, `epoch` and `step`."""

    epoch: int = 0  # completed epochs
    step: int = 0  # completed steps of the current epoch
    sums: dict[str, float] = field(default_factory=dict)  # of loss and seconds over those steps
    # The fields named after AUC hold the config's `metric`.
    best_auc: float = NO_SCORE
    best_epoch: int = -1
    plateau_auc: float = NO_SCORE
    plateau_wait: int = 0
    rate_drops: int = 0
    learning_rate_scale: float = 1.0  # set by callbacks
    stopped_early: bool = False
    averaged_to: int = 0  # the epoch at which the average last replaced the best weights
    # For each half of the validation fold. Empty in a fold whose first epoch ran without cross-selection.
    half_best_aucs: list[float] = field(default_factory=list)
    half_best_epochs: list[int] = field(default_factory=list)
    logit_moments: dict[str, list[Any]] = field(default_factory=dict)  # of validation scores, by epoch
    history: list[dict[str, Any]] = field(default_factory=list)

    def add(self, **amounts: float) -> None:
        """Add `amounts` to the current epoch's `sums`."""
        for name, amount in amounts.items():
            self.sums[name] = self.sums.get(name, 0.0) + amount


@dataclass
class Checkpoint:
    """The current, best and averaged weights, the optimizer state and the counters."""

    weights: Arrays
    best: Arrays = field(default_factory=dict)
    optimizer: Arrays = field(default_factory=dict)
    average: Arrays = field(default_factory=dict)
    progress: TrainingProgress = field(default_factory=TrainingProgress)
    # The weights that each half of the validation fold selects, or empty where they are `best`.
    half_best: tuple[Arrays, Arrays] = field(default_factory=lambda: ({}, {}))

    def get_array_groups(self) -> dict[str, Arrays]:
        """Return each group of arrays under its stored prefix."""
        groups = self.weights, self.best, self.optimizer, self.average, *self.half_best
        return dict(zip(ARRAY_GROUPS, groups, strict=True))


def write_checkpoint(path: Path, checkpoint: Checkpoint) -> None:
    """Write `checkpoint` to `path` atomically."""
    groups = checkpoint.get_array_groups()
    arrays = {f"{prefix}/{name}": array for prefix, group in groups.items() for name, array in group.items()}
    write_arrays(path, arrays, asdict(checkpoint.progress))


def read_checkpoint(path: Path, progress_only: bool = False) -> Checkpoint:
    """Read the checkpoint at `path`. With `progress_only`, its arrays are left empty."""
    arrays, progress = read_arrays(path, progress_only)
    checkpoint = Checkpoint({}, progress=TrainingProgress(**progress))
    groups = checkpoint.get_array_groups()
    for key, array in arrays.items():
        group, _, name = key.partition("/")
        groups[group][name] = array
    return checkpoint
