"""The training loop of one fold. It can stop after any dispatch, and resume from there with the same result."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import count, islice
from typing import Any

import numpy as np

from tfmel.artifacts.checkpoint import Checkpoint
from tfmel.inference.image_scorer import ImageScorer
from tfmel.metrics.auc import compute_auc_if_defined
from tfmel.models.network import Weights
from tfmel.training.callbacks import FoldCallbacks
from tfmel.training.cross_selection import CrossSelector
from tfmel.training.epoch_policy import EpochPolicy
from tfmel.training.epoch_sampler import EpochSampler
from tfmel.training.optimizer import SCHEDULES
from tfmel.training.trainer import Trainer
from tfmel.training.weight_average import select_ema_weights
from tfmel.utils.interruption import StopRequested
from tfmel.utils.logs import logger
from tfmel.utils.progress import format_duration, track_progress

# An epoch with more input wait than both of these is reported as input-bound.
MAX_INPUT_WAIT_FRACTION, MAX_INPUT_WAIT_SECONDS = 0.2, 5
# With a batch-norm momentum of 0.1, 0.2% of the old statistics remain after this many steps.
BATCH_NORM_UPDATE_STEPS = 60
CALLBACK_LOGS = ("loss", "val_auc", "val_metric")


@dataclass
class FoldLoop:
    """Trains the fold of `sampler` from `checkpoint`, which it updates and passes to `save` after each epoch."""

    trainer: Trainer
    sampler: EpochSampler
    scorer: ImageScorer
    selector: CrossSelector
    checkpoint: Checkpoint
    save: Callable[[Checkpoint], object]
    should_stop: Callable[[], bool]
    user_callbacks: Sequence[Any] = ()

    def __post_init__(self) -> None:
        self.config, self.progress = self.trainer.config, self.checkpoint.progress
        self.policy, self.label = EpochPolicy(self.config), f"Fold {self.sampler.split.fold}"
        self.is_loaded, self.callbacks = False, None  # `is_loaded`: whether the trainer has the checkpoint's state
        if self.user_callbacks:
            params = {"epochs": self.config.epochs, "steps": self.sampler.step_count, "fold": self.sampler.split.fold}
            self.callbacks = FoldCallbacks(self.user_callbacks, self.trainer.model, self.checkpoint, **params)

    def call_hook(self, hook: str, *arguments: Any) -> None:
        """Call the users' callbacks with the current weights, or at `on_train_end` the best, and keep their changes."""
        if self.callbacks is None:
            return
        checkpoint, is_end = self.checkpoint, hook == "on_train_end"
        previous = checkpoint.best if is_end else checkpoint.weights
        weights = self.callbacks.call_hook(hook, self.policy.get_learning_rate(self.progress), previous, *arguments)
        if not is_end:
            checkpoint.weights, self.is_loaded = weights, False
        elif not all(np.array_equal(value, previous[key]) for key, value in weights.items()):
            checkpoint.best, checkpoint.half_best = weights, ({}, {})  # the callback's choice scores every image

    def run_epochs(self) -> None:
        """Train to the end, leaving the selected weights in `checkpoint.best`; or save and raise `StopRequested`."""
        checkpoint, progress, policy, step_count = self.checkpoint, self.progress, self.policy, self.sampler.step_count
        self.call_hook("on_train_begin")
        while not policy.is_finished(progress):
            if self.trainer.strategy.hosts.reduce_any(self.should_stop()):
                raise StopRequested
            if policy.should_unfreeze(progress):
                checkpoint.weights, checkpoint.optimizer, self.is_loaded = checkpoint.best, {}, False
            if progress.step == 0:
                self.call_hook("on_epoch_begin", progress.epoch)
            if not self.is_loaded:
                self.trainer.load_state(policy.is_frozen(progress), checkpoint.weights, checkpoint.optimizer)
                self.is_loaded = True
            if progress.step < step_count:
                self.train_epoch()
            should_validate = policy.should_validate(progress)
            scores = self.score_validation() if should_validate and progress.step >= step_count else None
            if progress.step < step_count or (should_validate and scores is None):
                self.save(checkpoint)
                raise StopRequested
            self.end_epoch(scores)
        if checkpoint.average and progress.averaged_to != progress.epoch:
            self.select_averaged_weights()
        self.call_hook("on_train_end")

    def train_epoch(self) -> None:
        """Train the remaining steps of the current epoch, or until `should_stop`."""
        progress, start_time = self.progress, time.perf_counter()
        plan = self.sampler.plan_epoch(progress.epoch)
        first_epoch, epoch_count = self.policy.get_schedule_epochs(progress)
        label, batch_size = f"{self.label} epoch {progress.epoch + 1}", plan.batch_size
        step_indices = count(progress.step)

        def record_steps(step_count: int) -> None:
            advance(step_count * batch_size)
            if self.callbacks is not None:
                self.callbacks.record_steps(islice(step_indices, step_count))

        with track_progress(label, plan.step_count * batch_size, progress.step * batch_size) as advance:
            result = self.trainer.fit(
                self.scorer.pipeline.build_batches(plan.select_steps(progress.step)),
                self.policy.get_learning_rate(progress),
                (first_epoch * plan.step_count, epoch_count * plan.step_count),
                self.should_stop,
                record_steps,
            )
        self.checkpoint.weights, self.checkpoint.optimizer = self.trainer.read_state()
        progress.step += result.step_count
        seconds = time.perf_counter() - start_time
        progress.add(loss=result.loss * result.step_count, train=seconds, input_wait=result.input_wait_seconds)

    def get_evaluation_weights(self) -> Weights:
        """Return the current weights, or with `ema_decay` their moving average."""
        return select_ema_weights(self.checkpoint.weights, self.checkpoint.optimizer)

    def score_validation(self) -> np.ndarray | None:
        """Return the scores of the validation images without test-time augmentation, or None if stopped."""
        rows, start_time = self.sampler.split.validation, time.perf_counter()
        self.scorer.predictor.load_weights(self.get_evaluation_weights())
        with track_progress(f"{self.label} validation", len(rows)) as advance:
            scores = self.scorer.score_images(rows, None, advance, self.should_stop)
        self.progress.add(validation=time.perf_counter() - start_time)
        return None if np.isnan(scores).any() else scores

    def end_epoch(self, scores: np.ndarray | None) -> None:
        """Record the epoch, update the averaged and the best weights, and save."""
        checkpoint, progress, policy = self.checkpoint, self.progress, self.policy
        auc = None if scores is None else compute_auc_if_defined(self.selector.targets, scores)
        scores = None if auc is None else scores  # a clinic with one class selects nothing
        is_auc = self.config.metric in ("auto", "auc")
        metric_value = auc if is_auc or scores is None else self.selector.metric(self.selector.targets, scores)
        row = {
            "epoch": progress.epoch + 1,
            "phase": "frozen" if policy.is_frozen(progress) else "unfrozen",
            "lr": self.compute_mid_epoch_learning_rate(),
            "loss": progress.sums["loss"] / progress.step,
            "val_auc": auc,
            **({} if is_auc else {"val_metric": metric_value}),
            **{
                f"{name}_seconds": round(progress.sums.get(name, 0), 2)
                for name in ("train", "validation", "input_wait")
            },
        }
        progress.history.append(row)
        progress.step, progress.sums = 0, {}
        self.call_hook(
            "on_epoch_end", progress.epoch, {key: row[key] for key in CALLBACK_LOGS if row.get(key) is not None}
        )
        if policy.should_average(progress):
            mean, epoch_count = checkpoint.average or checkpoint.weights, progress.epoch + 2 - self.config.average_from
            checkpoint.average = {
                key: mean[key] + (value - mean[key]) / epoch_count for key, value in checkpoint.weights.items()
            }
        previous_best, selecting_scores = checkpoint.best, scores if policy.selects_by_metric(progress) else None
        if policy.end_epoch(progress, metric_value):
            checkpoint.best = self.get_evaluation_weights()
        progress.stopped_early |= self.callbacks is not None and self.callbacks.model.stop_training
        self.selector.update_checkpoint(checkpoint, self.get_evaluation_weights(), previous_best, selecting_scores)
        self.save(checkpoint)
        self.log_epoch()

    def compute_mid_epoch_learning_rate(self) -> float:
        first_epoch, epoch_count = self.policy.get_schedule_epochs(self.progress)
        elapsed_epochs = self.progress.epoch - self.config.freeze_epochs - first_epoch + 0.5
        factor = float(SCHEDULES[self.config.schedule](elapsed_epochs / epoch_count)) if epoch_count else 1
        return self.policy.get_learning_rate(self.progress) * factor

    def log_epoch(self) -> None:
        progress, row, strategy = self.progress, self.progress.history[-1], self.trainer.strategy
        auc_text = "" if row["val_auc"] is None else f", AUC {row['val_auc']:.4f}"
        stop_text = f"; stopping early, best was epoch {progress.best_epoch + 1}" if progress.stopped_early else ""
        duration = format_duration(row["train_seconds"] + row["validation_seconds"])
        logger.info(
            f"{self.label} epoch {row['epoch']}/{self.config.epochs} ({row['phase']}, lr {row['lr']:.1e}): loss "
            f"{row['loss']:.4f}{auc_text}, {duration}{stop_text}"
        )
        if row["input_wait_seconds"] > max(MAX_INPUT_WAIT_FRACTION * row["train_seconds"], MAX_INPUT_WAIT_SECONDS):
            can_use_jax = strategy.hardware != "cpu" and strategy.backend != "jax"
            logger.warning(
                f"The input pipeline is the bottleneck: {row['input_wait_seconds'] / row['train_seconds']:.0%} of that "
                f"epoch was input wait. {'Try --backend jax' if can_use_jax else 'See docs/speed.md'}"
            )

    def select_averaged_weights(self) -> None:
        """Make the averaged weights the best, with new batch-norm statistics: the averaged ones do not match them."""
        checkpoint, progress, remaining_steps = self.checkpoint, self.progress, BATCH_NORM_UPDATE_STEPS
        self.trainer.load_state(True, checkpoint.average, {})
        for epoch in count(progress.epoch):
            plan = self.sampler.plan_epoch(epoch).select_steps(0, remaining_steps)
            batches = self.scorer.pipeline.build_batches(plan)
            if self.trainer.fit(batches, 0.0, should_stop=self.should_stop).step_count < plan.step_count:
                raise StopRequested
            if not (remaining_steps := remaining_steps - plan.step_count):
                break
        checkpoint.best = self.trainer.read_state()[0]
        progress.best_epoch, progress.averaged_to = progress.epoch - 1, progress.epoch
        self.save(checkpoint)
        logger.info(f"{self.label}: averaged the weights of epochs {self.config.average_from} to {progress.epoch}")
