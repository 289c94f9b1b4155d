"""Training folds one after another with one trainer: from a fold's split to its saved predictions."""

import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from copy import deepcopy
from dataclasses import replace
from functools import partial
from itertools import cycle
from typing import Any

import numpy as np

from tfmel.artifacts.aggregation import publish_results, sum_phase_seconds
from tfmel.artifacts.checkpoint import Checkpoint
from tfmel.artifacts.fold import VALIDATION_STEM, FoldDirectory, FoldManifest
from tfmel.artifacts.probe import FoldProbe, select_probe_rows
from tfmel.artifacts.run import RunDirectory
from tfmel.artifacts.top_losses import TopLosses
from tfmel.datasets.metadata import fit_metadata_scaling, restore_extras_scaling
from tfmel.distribute.devices import DeviceStrategy
from tfmel.distribute.memory import MAX_AUTO_BATCH_PER_DEVICE, check_host_memory, find_batch_size, handle_memory_errors
from tfmel.distribute.pipeline_selection import create_pipeline
from tfmel.inference.image_scorer import ImageScorer
from tfmel.inference.predictor import compute_scoring_batch_size, create_predictor
from tfmel.metrics.auc import compute_auc_if_defined
from tfmel.metrics.probabilities import adjust_prevalence
from tfmel.metrics.selection import compute_metric
from tfmel.models.member_weights import merge_member_weights, split_member_weights
from tfmel.models.network import Weights
from tfmel.models.pretrained import read_pretrained
from tfmel.splits.leakage import format_link_counts
from tfmel.splits.pool import FoldSplit, ImagePool
from tfmel.splits.provenance import TrainingProvenance
from tfmel.training.batch_size import compute_scaled_batch_size
from tfmel.training.cross_selection import CrossSelector
from tfmel.training.epoch_sampler import EpochSampler
from tfmel.training.fold_loop import FoldLoop
from tfmel.training.resume_plan import ResumePlan
from tfmel.training.trainer import create_trainer
from tfmel.utils import system
from tfmel.utils.background import BackgroundWriter
from tfmel.utils.errors import InfeasibleConfigError
from tfmel.utils.interruption import StopRequested
from tfmel.utils.logs import logger
from tfmel.utils.progress import track_progress

# Test-time scores are saved after about as much work as an epoch: a view costs a third of a training image.
VIEWS_PER_TRAINING_IMAGE = 3


class CrossValidator:
    """Trains and scores `splits` with one trainer, one predictor and one input pipeline."""

    def __init__(
        self,
        run: RunDirectory,
        pool: ImagePool,
        splits: Sequence[FoldSplit],
        strategy: DeviceStrategy,
        resume_plan: ResumePlan,
        should_stop: Callable[[], bool],
        callbacks: Sequence[Any] = (),
    ) -> None:
        self.run, self.pool, self.splits, self.strategy, self.should_stop = run, pool, splits, strategy, should_stop
        self.hosts, self.initial_weights, self.callbacks = strategy.hosts, resume_plan.initial_weights, callbacks
        size, batch_size = resume_plan.manifest.config_values["size"], resume_plan.manifest.config_values["batch_size"]
        config = pool.config.model_copy(update={"size": size})
        # A CPU has no idle core to write with, and loses less to a kill by writing at once.
        self.writer = BackgroundWriter(enabled=strategy.hardware != "cpu")
        self.trainer = create_trainer(config, strategy, pool.schema)
        activation_count = self.trainer.model.networks[0].count_activations(size)
        self.activation_count = activation_count * config.members
        if batch_size == "scaled":
            batch_size = self.hosts.run_on_leader(  # the hosts' memory limits may differ
                lambda: compute_scaled_batch_size(config, strategy, len(pool.targets), self.activation_count)
            )
        largest_batch_size = config.members * (
            MAX_AUTO_BATCH_PER_DEVICE * strategy.replicas if batch_size == "auto" else batch_size
        )
        self.pipeline = create_pipeline(
            pool.images, config, strategy, size, largest_batch_size, activation_count, self.trainer.model.count_params()
        )
        if batch_size == "auto":
            batch_size = find_batch_size(strategy, size, self.activation_count, self.run_trial_step)
        self.batch_size = batch_size
        self.check_batch_size()
        self.base_manifest = replace(
            resume_plan.manifest,
            config_values=resume_plan.manifest.config_values | config.resolve_batch_size(batch_size),
        )
        self.trainer.config = self.base_manifest.config
        if not isinstance(config.batch_size, int):
            logger.info(f"batch_size={config.batch_size} chose {batch_size}, with lr={self.trainer.config.lr:.2g}")
        logger.info(self.pipeline.description)

        input_shapes = self.pipeline.precompile(self.create_sampler(splits[0], batch_size).plan_epoch(0))
        if config.epochs > config.freeze_epochs:
            self.trainer.precompile(False, input_shapes)
        if config.freeze_epochs or config.average_from:
            self.trainer.precompile(True, input_shapes)
        scoring_batch_size = compute_scoring_batch_size(strategy, batch_size, size, len(pool.table) * config.views)
        predictor = create_predictor(config, strategy, pool.schema)
        self.scorer = ImageScorer(config, predictor, self.pipeline, scoring_batch_size, pool.metadata)
        self.scorer.precompile()

    def create_sampler(self, split: FoldSplit, batch_size: int) -> EpochSampler:
        augments_per_replica = self.strategy.tf_strategy is not None and self.pool.config.augment_on == "device"
        shard_count = self.strategy.replicas if augments_per_replica else self.hosts.count
        return EpochSampler(self.pool, split, batch_size, shard_count)

    def run_trial_step(self, batch_size: int) -> None:
        self.trainer.load_state(False, merge_member_weights(self.sample_weights(np.random.default_rng(0))), {})
        plan = self.create_sampler(self.splits[0], batch_size).plan_epoch(0).select_steps(0, 1)
        self.trainer.fit(self.pipeline.build_batches(plan), learning_rate=0.0)

    def sample_weights(self, rng: np.random.Generator) -> list[Weights]:
        return [network.sample_initial_weights(rng) for network in self.trainer.model.networks]

    def check_batch_size(self) -> None:
        if self.batch_size % (replicas := self.strategy.replicas):
            raise InfeasibleConfigError(
                f"batch_size={self.batch_size} does not divide among {replicas} devices. Use a multiple of {replicas}"
            )
        for split in self.splits:
            if (step_count := self.create_sampler(split, self.batch_size).step_count) < self.pool.config.accumulate:
                raise InfeasibleConfigError(
                    f"accumulate is more than the {step_count} batches of an epoch of fold {split.fold}. Lower it"
                )

    def train_folds(self) -> None:
        """Train every split, or raise `StopRequested`. Either way, all files are written on return."""
        # The folds stay locked until the writer has finished.
        with (
            ExitStack() as locks,
            self.writer,
            handle_memory_errors(self.batch_size, self.pipeline.size, self.pipeline.is_resident),
        ):
            check_host_memory(self.strategy, self.batch_size * self.activation_count)
            for split in self.splits:
                self.train_fold(split, locks)
                self.submit_write(partial(publish_results, self.run))

    def submit_write(self, task: Callable[[], object]) -> None:
        self.hosts.run_on_leader(lambda: self.writer.submit(task))

    def train_fold(self, split: FoldSplit, locks: ExitStack) -> None:
        """Train or resume `split`, score it and write its results. Its lock is added to `locks`."""
        directory, sampler = self.run.get_fold(split.fold), self.create_sampler(split, self.batch_size)
        manifest = replace(
            self.base_manifest,
            fold=split.fold,
            odds_ratio=sampler.odds_ratio,
            images={"training": len(split.training), "validation": len(split.validation)},
            left_out=split.left_out,
            hardware=self.strategy.describe(self.pool.config.precision).partition("Using ")[2],
            versions=system.get_package_versions(),
        )
        self.hosts.run_on_leader(lambda: locks.enter_context(self.run.lock_fold(manifest)))
        checkpoint = self.hosts.run_on_leader(
            lambda: directory.read_checkpoint() or self.initialize_fold(directory, split)
        )
        log_fold_start(manifest, checkpoint, sampler.step_count)

        def save_checkpoint(checkpoint: Checkpoint) -> None:
            # Training replaces the arrays and never modifies them, so they need no copy.
            snapshot = replace(checkpoint, progress=deepcopy(checkpoint.progress))
            self.hosts.run_on_leader(
                lambda: self.writer.submit_checkpoint(partial(directory.save_checkpoint, snapshot))
            )

        def compute_validation_metric(targets: np.ndarray, scores: np.ndarray) -> float:
            return compute_metric(self.pool.config.metric, targets, adjust_prevalence(scores, manifest.odds_ratio))

        rows, targets = split.validation, self.pool.targets[split.validation]
        selector = CrossSelector.from_groups(targets, self.pool.group_representatives[rows], compute_validation_metric)
        FoldLoop(
            self.trainer, sampler, self.scorer, selector, checkpoint, save_checkpoint, self.should_stop, self.callbacks
        ).run_epochs()
        probe_rows = select_probe_rows(self.pool.targets[self.pool.is_main], split.training) if len(rows) else rows
        scores, seconds = self.score_fold(directory, split, checkpoint, selector, probe_rows)
        scores[: len(rows)] = selector.align_scores(checkpoint, scores[: len(rows)])
        boundaries = [len(rows), len(rows) + len(self.pool.test)]
        validation, test, probe_scores = np.split(adjust_prevalence(scores, manifest.odds_ratio), boundaries)
        progress = checkpoint.progress
        result = {
            "auc": compute_auc_if_defined(targets, validation),
            "epochs": progress.epoch,
            "best_epoch": progress.best_epoch + 1,
            "half_best_epochs": [epoch + 1 for epoch in progress.half_best_epochs],
            "stopped_early": progress.stopped_early,
            "seconds": sum_phase_seconds(progress) | {"prediction": round(seconds, 2)},
            "peak_memory_mb": system.get_peak_memory_bytes() // 2**20,
        }
        outputs = (
            *self.pool.build_oof(split, validation),
            self.pool.build_submission(test),
            self.collect_top_losses(split, validation),
            FoldProbe(probe_rows, self.pool.targets[probe_rows], probe_scores),
        )
        self.submit_write(partial(directory.finish, replace(manifest, result=result), checkpoint, *outputs))
        auc_text = "no validation AUC" if result["auc"] is None else f"AUC {result['auc']:.4f}"
        weights_text = "averaged weights" if checkpoint.average else f"weights of epoch {result['best_epoch']}"
        logger.info(f"Fold {split.fold} finished: {auc_text}; keeping the {weights_text}")

    def initialize_fold(self, directory: FoldDirectory, split: FoldSplit) -> Checkpoint:
        """Write the fold's provenance, which includes its teachers', and return its initial weights."""
        source, rng = self.initial_weights.get(split.fold), np.random.default_rng((self.pool.config.seed, split.fold))
        teachers = [FoldDirectory(path).read_provenance() for path in (source, split.teacher) if path and path.is_dir()]
        provenance = self.pool.get_provenance(split.training)
        self.writer.submit(lambda: TrainingProvenance.concatenate([provenance, *teachers]).write(directory.path))
        self.writer.submit(partial(self.pool.get_provenance(split.validation).write, directory.path, VALIDATION_STEM))
        metadata, extras = self.pool.metadata, self.base_manifest.config.metadata_extras
        names = self.pool.schema.metadata_encoder.feature_names
        scaling = {} if metadata is None else fit_metadata_scaling(metadata[split.training], extras, names)
        shared_weights = dict(scaling)
        if source and not source.is_dir():
            shared_weights |= read_pretrained(source, self.trainer.model.networks[0])
        members = [weights | shared_weights for weights in self.sample_weights(rng)]
        if source and source.is_dir():
            teacher_weights = cycle(self.read_teacher_weights(FoldDirectory(source)))
            members = [weights | select_compatible_weights(next(teacher_weights), weights) for weights in members]
            members = [restore_extras_scaling(weights, scaling, names) for weights in members]
        return Checkpoint(merge_member_weights(members))

    def read_teacher_weights(self, directory: FoldDirectory) -> list[Weights]:
        """Return the members in `directory`, without the layers that learnt other classes or metadata columns."""
        manifest, excluded_prefixes = directory.read_manifest(), []
        schema = manifest.schema if manifest else self.pool.schema
        if schema.metadata_encoder != self.pool.schema.metadata_encoder:
            excluded_prefixes.append("metadata.")
        if schema != self.pool.schema:
            excluded_prefixes += self.trainer.model.networks[0].head.get_named_weights()
        return [
            {key: value for key, value in weights.items() if not key.startswith(tuple(excluded_prefixes))}
            for weights in split_member_weights(directory.read_best_weights())
        ]

    def score_fold(
        self,
        directory: FoldDirectory,
        split: FoldSplit,
        checkpoint: Checkpoint,
        selector: CrossSelector,
        probe_rows: np.ndarray,
    ) -> tuple[np.ndarray, float]:
        """Score the validation, test and `probe_rows` images, saving in parts. Return the scores and the seconds taken.

        The predictor is left with `checkpoint.best`.
        """
        rows, view_count = np.concatenate([split.validation, self.pool.test, probe_rows]), self.pool.config.views
        epochs = [checkpoint.progress.best_epoch, *checkpoint.progress.half_best_epochs]
        shape = (len(rows), *self.pool.task.score_shape)
        scores, seconds = self.hosts.run_on_leader(lambda: directory.read_partial_scores(epochs, shape))
        part_size = max(self.scorer.batch_size, VIEWS_PER_TRAINING_IMAGE * len(split.training) // view_count)
        label, scored_count = f"Fold {split.fold} predicting", (~find_unscored(scores)).sum()
        with track_progress(label, len(rows) * view_count, scored_count * view_count) as advance:
            for weights, mask in selector.assign_weights(checkpoint, len(rows) - len(split.validation)):
                self.scorer.predictor.load_weights(weights)
                while len(pending := np.flatnonzero(find_unscored(scores) & mask)[:part_size]):
                    if self.hosts.reduce_any(self.should_stop()):
                        raise StopRequested
                    start_time = time.perf_counter()
                    scores[pending] = self.scorer.score_images(rows[pending], split.fold, advance, self.should_stop)
                    seconds += time.perf_counter() - start_time
                    self.submit_write(partial(directory.save_scores, epochs, scores.copy(), seconds))
        return scores, seconds

    def collect_top_losses(self, split: FoldSplit, predictions: np.ndarray) -> TopLosses | None:
        """Compute Grad-CAM of the worst errors now, so that the report needs neither the records nor a backend."""
        if not len(predictions):
            return None
        rows = split.validation
        return TopLosses.collect(
            self.pool.targets[rows],
            predictions,
            self.pool.images[rows],
            lambda indices: self.scorer.explain_images(rows[indices]),
        )


def find_unscored(scores: np.ndarray) -> np.ndarray:
    """Return a mask of the images whose `scores` are still NaN."""
    return np.isnan(scores).reshape(len(scores), -1).any(axis=1)


def select_compatible_weights(source: Weights, initial: Weights) -> Weights:
    """Return the layers of `source` whose shapes match `initial`: all, unless the classes or the metadata differ."""
    mismatched_layers = {
        key.rpartition(".")[0] for key in initial if key not in source or source[key].shape != initial[key].shape
    }
    return {key: source[key] for key in initial if key.rpartition(".")[0] not in mismatched_layers}


def log_fold_start(manifest: FoldManifest, checkpoint: Checkpoint, step_count: int) -> None:
    """Log the fold's image counts, where it resumes, and what the leakage filter excluded."""
    progress = checkpoint.progress
    resume_text = f"; resuming after epoch {progress.epoch}" if progress.epoch or progress.step else ""
    resume_text += f" and {progress.step} of {step_count} steps" if progress.step else ""
    counts = f"training on {manifest.images['training']:,} images, validating on {manifest.images['validation']:,}"
    logger.info(f"Fold {manifest.fold}: {counts}{resume_text}")
    if manifest.data["external"] or any(manifest.left_out.values()):
        image_count, reasons = sum(manifest.left_out.values()), format_link_counts(manifest.left_out)
        logger.info(f"Fold {manifest.fold}: the leakage filter excluded {image_count:,} images ({reasons})")
