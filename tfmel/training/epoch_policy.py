"""The decisions between epochs: freezing, the learning rate, checkpoint selection and early stopping.

All their state is in `TrainingProgress`, which is saved with the weights. Keras's callbacks lose theirs on a resume.
"""

from dataclasses import dataclass

from tfmel.artifacts.checkpoint import NO_SCORE, TrainingProgress
from tfmel.config.schema import TrainConfig

# As in PyTorch's ReduceLROnPlateau, a relative gain below this is not an improvement.
PLATEAU_THRESHOLD = 1e-4
WARMUP_FACTOR = 0.1  # of `lr`


@dataclass(frozen=True)
class EpochPolicy:
    """Each method applies to the epoch that `progress` is in."""

    config: TrainConfig

    def is_frozen(self, progress: TrainingProgress) -> bool:
        return progress.epoch < self.config.freeze_epochs

    def should_unfreeze(self, progress: TrainingProgress) -> bool:
        return 0 < progress.epoch == self.config.freeze_epochs and progress.step == 0

    def is_warmup(self, progress: TrainingProgress) -> bool:
        return 0 <= progress.epoch - self.config.freeze_epochs < self.config.warmup_epochs

    def get_learning_rate(self, progress: TrainingProgress) -> float:
        """Return the epoch's constant learning rate, or the peak that the schedule scales at each step."""
        return self.get_base_learning_rate(progress) * progress.learning_rate_scale

    def get_base_learning_rate(self, progress: TrainingProgress) -> float:
        if self.is_frozen(progress):
            return self.config.freeze_lr
        if self.is_warmup(progress):
            return WARMUP_FACTOR * self.config.lr
        return self.config.lr * self.config.plateau_factor**progress.rate_drops

    def get_schedule_epochs(self, progress: TrainingProgress) -> tuple[int, int]:
        """Return the schedule's first epoch, counted from unfreezing, and its length, which is 0 if constant."""
        config = self.config
        if self.is_frozen(progress) or self.is_warmup(progress) or config.schedule == "plateau":
            return 0, 0
        remaining_epochs = config.epochs - config.freeze_epochs - config.warmup_epochs
        return config.warmup_epochs, remaining_epochs if config.schedule_depends_on_epochs else config.cycle_epochs

    def selects_by_metric(self, progress: TrainingProgress) -> bool:
        """Return whether the validation metric selects the weights. The other schedules anneal, and keep their last."""
        return not self.config.all_data and (self.config.schedule == "plateau" or self.is_frozen(progress))

    def should_validate(self, progress: TrainingProgress) -> bool:
        return self.config.always_validate or self.selects_by_metric(progress)

    def should_average(self, progress: TrainingProgress) -> bool:
        return 0 < self.config.average_from <= progress.epoch + 1

    def is_finished(self, progress: TrainingProgress) -> bool:
        return progress.stopped_early or progress.epoch >= self.config.epochs

    def end_epoch(self, progress: TrainingProgress, value: float | None) -> bool:
        """Advance `progress` past an epoch with the validation metric `value`. Return whether it is the best."""
        value = value if self.selects_by_metric(progress) else None
        is_best = value is None or value > progress.best_auc
        if is_best:
            progress.best_auc, progress.best_epoch = NO_SCORE if value is None else value, progress.epoch
        if value is not None and not self.is_frozen(progress):
            self.update_plateau(progress, value)
            epochs_since_best = progress.epoch - max(progress.best_epoch, self.config.freeze_epochs - 1)
            progress.stopped_early = 0 < self.config.early_stop <= epochs_since_best and not self.config.average_from
        progress.epoch += 1
        return is_best

    def update_plateau(self, progress: TrainingProgress, value: float) -> None:
        if value > progress.plateau_auc + abs(progress.plateau_auc) * PLATEAU_THRESHOLD:
            progress.plateau_auc, progress.plateau_wait = value, 0
        else:
            progress.plateau_wait += 1
        if progress.plateau_wait > self.config.plateau_patience:
            progress.rate_drops, progress.plateau_wait = progress.rate_drops + 1, 0
