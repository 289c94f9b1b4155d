"""Loading and scoring a labelled set that a run was not trained on."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from tfmel.artifacts.top_losses import TopLosses
from tfmel.config.categories import SITE
from tfmel.config.task import Task
from tfmel.datasets.class_names import match_classes
from tfmel.datasets.ingestion import format_errors, ingest_dataset, ingest_label_tables
from tfmel.datasets.labelling import Labelling
from tfmel.datasets.metadata import add_patient_image_counts
from tfmel.datasets.table_files import TableSource, list_table_paths
from tfmel.inference.inputs import PredictionInputs, Preprocessing, load_record_inputs, stage_variants
from tfmel.inference.run_predictors import DeviceSelector, NetworkRunPredictor, RunPredictor
from tfmel.inference.scores import RunScores
from tfmel.records.columns import list_table_columns
from tfmel.records.layout import LOCKED, is_records_directory
from tfmel.records.record_set import RecordSet
from tfmel.splits.indexing import open_records, split_dataset
from tfmel.splits.leakage import format_link_counts
from tfmel.splits.provenance import TrainingProvenance
from tfmel.utils.errors import UserError, format_count, format_list
from tfmel.utils.logs import logger

HASH_PREPROCESSING = Preprocessing(128)


@dataclass(frozen=True)
class LabelOptions:
    """The run's labelling, and the flags of `evaluate` that say where the labels are."""

    labelling: Labelling
    tables: Sequence[TableSource]
    overrides: Mapping[str, str]  # headers by role
    skip_bad: bool
    has_positive: bool


@dataclass(frozen=True)
class LabelledSet:
    """The images to score, with what an evaluation stores about their source."""

    inputs: PredictionInputs
    perceptual_hashes: np.ndarray
    excluded_counts: dict[str, int]  # by reason
    data: dict[str, Any]  # entries of the summary's `data`

    def __getitem__(self, rows: np.ndarray) -> "LabelledSet":
        return replace(self, inputs=self.inputs[rows], perceptual_hashes=self.perceptual_hashes[rows])


def score_inputs(
    predictor: RunPredictor,
    prediction_inputs: PredictionInputs,
    device_selector: DeviceSelector,
    output_directory: Path,
) -> RunScores:
    """Return the scores of `prediction_inputs`. A network run also writes its top losses to `output_directory`."""
    if not isinstance(predictor, NetworkRunPredictor):
        return predictor.predict(prediction_inputs, device_selector)
    ensemble, targets = predictor.load(prediction_inputs, device_selector), prediction_inputs.table.target.to_numpy(int)
    result = ensemble.predict()
    TopLosses.collect(targets, result.scores, ensemble.images, ensemble.explain).write(output_directory)
    return result


def relabel_index(records: RecordSet, options: LabelOptions) -> pd.DataFrame:
    """Return the index of `records` with targets from the tables of `options` only, and any columns that they give."""
    # The split serves as a directory, so that a test table's `1` does not resolve to the training image `1`.
    names = [f"{split}/{name}" for split, name in zip(records.index.split, records.index.image_name, strict=True)]
    dataset = ingest_label_tables(records.directory, names, options.tables, options.overrides, options.labelling)
    if errors := dataset.errors:
        count = format_count(len(errors), "error")
        if not options.skip_bad:
            raise UserError(
                f"{count} in --labels. Fix them, or add --skip-bad to score the rest:{format_errors(errors)}"
            )
        logger.warning(f"Skipped {count}:{format_errors(errors)}")
    table = dataset.table.set_index("image_index").reindex(records.index.index)
    index = records.index.assign(target=table.target.astype("Int64"))
    if dropped_count := (records.index.target.notna() & index.target.isna()).sum():
        logger.warning(f"Left out {format_count(dropped_count, 'image')} that --labels gives no label")
    for column in ("diagnosis", "sex", "age_approx", SITE, *list_table_columns(table)):
        index[column] = table[column].where(table[column].notna() & (table[column] != ""), index.get(column, ""))
    # Stored ids take precedence, since the leakage filter compares them with the run's.
    for column in ("patient_id", "lesion_id"):
        index[column] = index[column].where(index[column] != "", table[column].fillna(""))
    return index


def convert_targets(records: RecordSet, task: Task) -> pd.Series:
    """Return the targets of `records` as indices into the classes of `task`, which must be their task."""
    targets, problem = records.index.target, f"the task {records.task.describe()}, and the run {task.describe()}"
    if records.task == task or targets.isna().all():
        return targets
    if records.task.is_multiclass and task.is_multiclass:
        matches = match_classes(records.task.classes, task.classes)
        if not (unknown := [name for name in records.task.classes if name not in matches]):
            indices = [task.classes.index(matches[name]) for name in records.task.classes]
            return targets.map(dict(enumerate(indices))).astype("Int64")
        problem = f"the class {format_list(unknown)}, which the run's task {task.describe()} lacks"
    raise UserError(f"{records.directory} has {problem}. Give their source instead, or a table of labels with --labels")


def select_labelled_rows(index: pd.DataFrame, source: Path) -> tuple[np.ndarray, dict[str, int], bool]:
    """Return the rows of `index` to score, the count of the others by reason, and whether they are a locked set."""
    is_locked, is_labelled = (index.split == LOCKED).to_numpy(), index.target.notna().to_numpy()
    if not is_labelled.any():
        raise UserError(f"{source} has no labels. Name their table with --labels, or use `tfmel predict`")
    is_selected = is_labelled & is_locked if (has_locked := bool((is_labelled & is_locked).any())) else is_labelled
    if has_locked:
        logger.info(f"Scoring the locked test set of {source}: {format_count(is_selected.sum(), 'image')}")
    counts = {"no label": np.sum(~is_labelled), "not in the locked test set": np.sum(is_labelled & ~is_selected)}
    return np.flatnonzero(is_selected), {reason: int(count) for reason, count in counts.items() if count}, has_locked


def load_records(
    source: Path, options: LabelOptions, preprocessings: list[Preprocessing], staging: Path
) -> LabelledSet:
    """Return the locked test set of the records at `source`, or else all their labelled images."""
    records = open_records(source)
    if options.tables:
        index = relabel_index(records, options)
    elif flags := [*(f"--{role}-column" for role in options.overrides), *["--positive"] * options.has_positive]:
        raise UserError(f"{flags[0]} describes a table. Name it with --labels")
    else:
        index = records.index.assign(target=convert_targets(records, options.labelling.task or records.task))
    rows, excluded_counts, is_locked = select_labelled_rows(index, source)
    inputs = load_record_inputs(replace(records, index=index), rows, preprocessings, staging)
    data = {"records": str(source.resolve()), "fingerprint": records.digest, "is_locked": is_locked}
    excluded_counts = (records.flow or {}).get("excluded", {}) | excluded_counts
    return LabelledSet(inputs, records.perceptual_hashes[rows], excluded_counts, data)


def load_source(source: Path, options: LabelOptions, preprocessings: list[Preprocessing], staging: Path) -> LabelledSet:
    """Return the labelled images of `source`, which is anything that `pack` takes."""
    dataset = ingest_dataset(source, options.tables, options.overrides, options.labelling)
    staged = stage_variants(
        dataset.get_image_source, len(dataset.table), preprocessings or [HASH_PREPROCESSING], staging
    )
    first = next(iter(staged.values()))
    dataset.raise_on_errors(first, options.skip_bad, "score")
    split = split_dataset(dataset, first)
    rows, excluded_counts, is_locked = select_labelled_rows(split.index, source)
    inputs = PredictionInputs(
        add_patient_image_counts(split.index).iloc[rows],
        {preprocessing: staged[preprocessing].locations[split.rows[rows]] for preprocessing in preprocessings},
    )
    data = {"records": str([*list_table_paths(options.tables), source][0].resolve()), "is_locked": is_locked}
    return LabelledSet(
        inputs, first.perceptual_hashes[split.rows[rows]], split.flow["excluded"] | excluded_counts, data
    )


def load_labelled_set(
    source: Path, options: LabelOptions, preprocessings: list[Preprocessing], staging_directory: Path
) -> LabelledSet:
    """Return the images of `source` to score, staged in `staging_directory` under each of `preprocessings`."""
    load = load_records if is_records_directory(source) else load_source
    return load(source, options, preprocessings, staging_directory)


def select_unseen_rows(
    predictor: RunPredictor, labelled: LabelledSet, source: Path
) -> tuple[np.ndarray, dict[str, int]]:
    """Return the rows of `labelled` with no link to the run's own images, and the excluded count by link type."""
    table, perceptual_hashes = labelled.inputs.table, labelled.perceptual_hashes
    # `pack` has searched a locked set for crops of the images packed with it, which the same prefix tells the filter.
    prefix = labelled.data.get("fingerprint", "evaluated") if labelled.data["is_locked"] else "evaluated"
    candidates = TrainingProvenance(table.assign(source=f"{prefix}/" + table.source), perceptual_hashes)
    provenance = predictor.get_provenance()
    rows, excluded_counts = provenance.filter_unlinked(candidates)
    # A name identifies an image only within its own data set, which links to the training images reveal.
    if (
        len(rows) < len(table)
        and (is_validated := table.image_name.isin(predictor.list_unhashed_names()).to_numpy()).any()
    ):
        validated = TrainingProvenance(candidates.table[is_validated], perceptual_hashes[is_validated])
        rows, excluded_counts = TrainingProvenance.concatenate([provenance, validated]).filter_unlinked(candidates)
    if excluded_count := sum(excluded_counts.values()):
        (logger.warning if labelled.data["is_locked"] else logger.info)(
            f"Left out {format_count(excluded_count, 'image')} linked to the run's training or validation images "
            f"({format_link_counts(excluded_counts)})"
        )
    if (targets := table.target.iloc[rows].astype(int)).nunique() < 2:
        raise UserError(
            f"{source} has {format_count(len(rows), 'labelled image')} that the run has not trained on or validated on "
            f"({predictor.task.describe_counts(targets.to_numpy())}). A score needs new images of two classes"
        )
    return rows, excluded_counts
