"""Before training: which folds remain, what other copies of the run supply, and the initial weights."""

from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from tfmel.artifacts.compatibility import inherit_metadata_extras, list_differences
from tfmel.artifacts.fold import FOLD_MANIFEST_FILE, FoldManifest
from tfmel.artifacts.run import RunDirectory
from tfmel.config.migration import EXTRAS_KEY
from tfmel.config.schema import TrainConfig
from tfmel.models.hub import fetch_weights
from tfmel.splits.pool import ImagePool
from tfmel.training.teachers import Teacher
from tfmel.utils import default_paths
from tfmel.utils.errors import UserError
from tfmel.utils.files import compute_checksum
from tfmel.utils.logs import logger


@dataclass(frozen=True)
class ResumePlan:
    """`manifest` is the requested one, with the values that the run has already resolved."""

    manifest: FoldManifest
    pending_folds: list[int]
    initial_weights: dict[int, Path]  # for each new fold: a weights file, or another run's fold


def resolve_initial_weights(config: TrainConfig) -> Path | Teacher | None:
    """Return the weights file or the run that `config.weights` names, or None for random weights."""
    if config.weights == "none":
        return None
    if not RunDirectory(path := Path(config.weights).expanduser()).read_manifests():
        return fetch_weights(config.weights, config.model)
    teacher = Teacher(path, "weights")
    if (model := teacher.manifests[0].config_values["model"]) != config.model:
        raise UserError(f"weights={path} is a run of {model}, not of {config.model}. Add --set model={model}")
    return teacher


def plan_resume(
    run: RunDirectory, requested: FoldManifest, pool: ImagePool, folds: list[int], resume_from: list[Path]
) -> ResumePlan:
    """Check that `run` matches `requested`, import folds from `resume_from` and attached copies, and plan `folds`."""
    config = requested.config
    for path in resume_from:
        if not RunDirectory(path).read_manifests():
            raise UserError(
                f"--resume-from: {path} holds no folds of a run. Name the directory that has fold0, fold1, ..."
            )
    # Kaggle attaches a notebook's last output as a read-only input.
    attached = {
        manifest.parent.parent
        for manifest in default_paths.find_attached_files(FOLD_MANIFEST_FILE)
        if manifest.parent.parent.name == run.path.name
    }
    other_runs = [
        RunDirectory(path) for path in (*resume_from, *sorted(attached)) if path.resolve() != run.path.resolve()
    ]
    get_weights_source = cache(lambda: resolve_initial_weights(config))

    def compute_weights_digest() -> str | None:
        source = get_weights_source()
        return (
            source.compute_identity() if isinstance(source, Teacher) else compute_checksum(source) if source else None
        )

    def resolve_manifest(reference_run: RunDirectory) -> FoldManifest:
        """Return `requested`, with the batch size and weights digest that `reference_run` resolved."""
        for manifest in reference_run.read_started_manifests()[:1]:
            config_values = requested.config_values | config.resolve_batch_size(manifest.config_values["batch_size"])
            config_values = inherit_metadata_extras(config_values, EXTRAS_KEY in pool.config.model_fields_set, manifest)
            has_moved = (
                manifest.config_values["weights"] != config.weights and manifest.config_values["model"] == config.model
            )
            weights_digest = compute_weights_digest() if has_moved else manifest.weights_sha256
            return replace(requested, config_values=config_values, weights_sha256=weights_digest)
        return requested

    run.check_outputs(folds)
    run.check_compatible(resolve_manifest(run))
    for other_run in other_runs:
        differences = [
            text
            for manifest in other_run.read_started_manifests()[:1]
            for text in list_differences(manifest, resolve_manifest(other_run))
        ]
        if differences and other_run.path not in resume_from:
            logger.info(f"Not resuming from {other_run.path}, a different run: {'; '.join(differences)}")
            continue
        other_run.check_compatible(resolve_manifest(other_run))
        if run.read_started_manifests():
            other_run.check_compatible(resolve_manifest(run))
        if imported_folds := run.import_folds(other_run):
            logger.info(f"Took fold {', '.join(map(str, imported_folds))} from {other_run.path}")

    resolved_manifest, initial_weights = resolve_manifest(run), {}
    pending_folds = [
        fold
        for fold in folds
        if not ((manifest := run.get_fold(fold).read_manifest()) and manifest.is_finished(config.epochs))
    ]
    if pending_folds:
        run.check_writable()
    if (new_folds := [fold for fold in pending_folds if not run.get_fold(fold).has_checkpoint()]) and (
        source := get_weights_source()
    ):
        resolved_manifest = replace(resolved_manifest, weights_sha256=compute_weights_digest())
        for fold in new_folds:
            validation = pool.get_excluded_provenance(fold)
            initial_weights[fold] = (
                source.find_leak_free_fold(fold, validation).path if isinstance(source, Teacher) else source
            )
    return ResumePlan(resolved_manifest, pending_folds, initial_weights)
