"""Cross-validating the tabular model into a run."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import yaml

from tfmel.artifacts.probe import FoldProbe, select_probe_rows
from tfmel.artifacts.results import TREES_FILE, begin_results, compute_auc_if_defined, finish_results
from tfmel.config.tabular import TabularConfig
from tfmel.config.task import MELANOMA_TASK, Task
from tfmel.datasets.labelling import NO_LABELS, Labelling
from tfmel.datasets.metadata import add_patient_image_counts, fit_metadata_encoder
from tfmel.datasets.metadata_encoder import MetadataEncoder
from tfmel.datasets.standalone_tables import ingest_table, read_metadata_rows
from tfmel.datasets.table_files import TABLE_SUFFIXES, TableSource, get_table_path, list_table_paths
from tfmel.ensembling.members import copy_member_runs, describe_counts, describe_member, hash_scores, open_members
from tfmel.ensembling.stacking import select_oof_scores, select_test_scores
from tfmel.ensembling.tree_inputs import expand_features
from tfmel.ensembling.trees import fit_trees, import_xgboost, predict_trees
from tfmel.imaging.perceptual_hash import HASH_LENGTH
from tfmel.records.columns import list_table_columns
from tfmel.records.layout import LOCKED
from tfmel.splits.folds import SplitOptions, assign_folds
from tfmel.splits.indexing import describe_study, open_records
from tfmel.splits.leakage import LeakageFilter
from tfmel.splits.provenance import TrainingProvenance
from tfmel.utils.errors import UserError
from tfmel.utils.files import compute_digest, write_bytes
from tfmel.utils.logs import logger


@dataclass(frozen=True)
class TabularSource:
    """The rows of a table or of records, with their folds."""

    path: Path
    index: pd.DataFrame
    perceptual_hashes: np.ndarray  # empty for a table
    task: Task
    study: dict[str, Any]  # its entries in the `data` of the run's summary


def read_tabular_source(
    source: TableSource, overrides: Mapping[str, str], labelling: Labelling, seed: int
) -> TabularSource:
    """Read the records or the table `source`. A table is read as by `pack`, with the other arguments."""
    path = get_table_path(source)
    location = {"records": str(path.resolve())} if source is path else {}
    if source is path and path.suffix.lower() not in TABLE_SUFFIXES:
        if overrides or not labelling.is_default:
            raise UserError(f"{path} holds records, whose task and columns `pack` has set. Give those flags to `pack`")
        records = open_records(path)
        index = add_patient_image_counts(records.index)
        return TabularSource(path, index, records.perceptual_hashes, records.task, records.describe_study() | location)
    dataset, options = ingest_table(source, overrides, labelling), SplitOptions(None, seed, overrides.get("fold"))
    empty_hashes = np.zeros((len(dataset.table), HASH_LENGTH), "int8")
    assignment = assign_folds(dataset.table, empty_hashes, options, dataset.task)
    index = add_patient_image_counts(assignment.table.reset_index(drop=True))
    study = dataset.task.to_stored() | describe_study(dataset, assignment, options) | location
    return TabularSource(path, index, empty_hashes[: len(index)], dataset.task, study)


def has_feature(rows: pd.DataFrame, name: str) -> bool:
    """Return whether any of `rows` has a value of the standard feature `name`."""
    return not np.isnan(MetadataEncoder(expand_features([name])).encode_features(rows)).all()


def check_tabular_rows(source: TabularSource, rows: pd.DataFrame, config: TabularConfig) -> None:
    """Raise a UserError unless the training `rows` of `source` have a feature, and each fold can be trained."""
    if rows.empty:
        raise UserError(f"{source.path} has no labelled rows. Give the training table, and the test table with --test")
    missing = [name for name in config.features if not has_feature(rows, name)]
    if len(missing) == len(config.features) and not config.metadata_columns:
        cause = f"{source.path} has none of {', '.join(missing)}" if missing else "The setting features is empty"
        raise UserError(f"{cause}. Name other columns with --set metadata_columns=COLUMN,COLUMN")
    if missing:
        logger.warning(f"{source.path} has no {' or '.join(missing)}, so the model does not use it")
    for fold, targets in rows.groupby("fold").target:
        # A clinic may have only one class. In any other fold, that shows too few patients.
        is_scorable = targets.nunique() > 1 or source.study["fold_names"]
        if not is_scorable or rows.target[rows.fold != fold].nunique() < 2:
            raise UserError(
                f"Fold {fold} of {source.path} has only one class to validate or to train on. Add more patients"
            )


def check_test_rows(
    rows: pd.DataFrame, test_rows: pd.DataFrame, config: TabularConfig, encoder: MetadataEncoder
) -> None:
    """Raise a UserError if `test_rows` lack a column of `encoder`, and warn of values that the model cannot use."""
    if missing := encoder.list_missing_columns(test_rows):
        raise UserError(f"The test table has no column {missing[0]!r}, which is one of metadata_columns. Add it")
    encoder.warn_about_unknown_categories(test_rows)
    for name in config.features:
        if not has_feature(test_rows, name) and has_feature(rows, name):
            logger.warning(f"No test image has a {name}, so the model scores them all with it missing")


def cross_validate_trees(
    rows: pd.DataFrame,
    member_scores: Sequence[np.ndarray],
    leakage_filter: LeakageFilter,
    encoder: MetadataEncoder,
    task: Task,
    config: TabularConfig,
    output_directory: Path,
) -> tuple[np.ndarray, list[bytes]]:
    """Fit and store a model for each fold of `rows`. Return the out-of-fold scores and the models."""

    def select_inputs(indices: np.ndarray) -> tuple[pd.DataFrame, list[np.ndarray]]:
        return rows.iloc[indices], [part[indices] for part in member_scores]

    targets, scores, models = rows.target.to_numpy(), np.empty((len(rows), *task.score_shape)), []
    for fold, validation in sorted(rows.groupby("fold").indices.items()):
        training, _ = leakage_filter.filter_rows(np.flatnonzero(rows.fold != fold), validation)
        models.append(model := fit_trees(*select_inputs(training), encoder, task, config))
        write_bytes((directory := output_directory / f"fold{fold}") / TREES_FILE, model)
        scores[validation] = predict_trees(model, *select_inputs(validation))
        if len(probe_rows := select_probe_rows(targets, training)):
            FoldProbe(probe_rows, targets[probe_rows], predict_trees(model, *select_inputs(probe_rows))).write(
                directory
            )
    return scores, models


def write_tabular_run(
    source: TabularSource,
    test_table: TableSource | None,
    stacked: Sequence[TableSource],
    config: TabularConfig,
    config_path: Path,
    output_directory: Path,
) -> dict[str, Any]:
    """Cross-validate the tabular model and return the summary of its run.

    Args:
        source: The rows to learn from. Its locked test set is not read.
        test_table: A table of test rows, which replaces the test rows of `source`.
        stacked: Runs or out-of-fold tables whose scores the trees correct.
        config: The features and hyperparameters.
        config_path: The file that `config` was read from, which must not be overwritten.
        output_directory: The run directory to write.
    """
    start_time, xgboost_version = time.perf_counter(), import_xgboost().__version__
    index, task, is_training = source.index, source.task, (source.index.split == "train").to_numpy()
    rows, test_rows = index[is_training].astype({"target": int, "fold": int}), index[index.split == "test"]
    if test_table is not None:
        test_rows = add_patient_image_counts(read_metadata_rows(test_table, labelling=NO_LABELS))
    check_tabular_rows(source, rows, config)
    encoder = fit_metadata_encoder(rows, expand_features(config.features), config.metadata_columns, task)
    if len(test_rows):
        check_test_rows(rows, test_rows, config, encoder)
    members, member_paths = open_members(stacked)
    oof_scores = [select_oof_scores(member, rows, index[index.split == LOCKED], task) for member in members]
    test_scores = select_test_scores(members, test_rows, task)

    # Records from an earlier version may have linked images in different folds.
    leakage_filter = LeakageFilter(rows, source.perceptual_hashes[is_training], np.zeros(len(rows), int))
    input_paths = [source.path, config_path, *member_paths, *list_table_paths([test_table])]
    fixed_columns = list(index.columns.drop(list_table_columns(index)))
    data_digest = compute_digest(table.filter(fixed_columns).to_csv() for table in (rows, test_rows))
    inputs = [encoder.encode_features(rows), encoder.encode_features(test_rows), *oof_scores, *(test_scores or ())]
    # The fixed columns and settings identify a plain melanoma run, which therefore keeps its identity of format 1.
    is_plain = task == MELANOMA_TASK and not config.metadata_columns and not member_paths
    settings = yaml.safe_dump(config.model_dump(mode="json", exclude={"metadata_columns"}), sort_keys=False)
    extras = [] if is_plain else [*config.metadata_columns, task.describe(), *map(hash_scores, inputs)]
    identity = compute_digest([data_digest, settings, *extras])
    with begin_results(output_directory, "tabular", identity, input_paths):
        scores, models = cross_validate_trees(rows, oof_scores, leakage_filter, encoder, task, config, output_directory)
        trained_rows = rows.assign(source=data_digest + "/" + rows.source)
        TrainingProvenance(trained_rows, source.perceptual_hashes[is_training]).write(output_directory)
        submission = None
        if test_scores is not None:
            mean_scores = np.mean([predict_trees(model, test_rows, test_scores) for model in models], axis=0)
            submission = test_rows[["image_name"]].assign(**task.format_scores(mean_scores, "target"))
        targets = rows.target.to_numpy()
        fold_aucs = (
            compute_auc_if_defined(targets[fold], scores[fold]) for fold in rows.groupby("fold").indices.values()
        )
        defined_aucs = [auc for auc in fold_aucs if auc is not None]
        counts = describe_counts(targets, 0 if submission is None else len(submission), task)
        summary = {
            "mean_fold_auc": float(np.mean(defined_aucs)) if defined_aucs else None,
            "members": [
                describe_member(member, targets, part) for member, part in zip(members, oof_scores, strict=True)
            ],
            "predicts": copy_member_runs(members, output_directory),
            "seconds": {"training": round(time.perf_counter() - start_time, 2)},
            "versions": {"xgboost": xgboost_version},
            "data": {"fingerprint": data_digest} | counts | source.study | encoder.to_stored(),
        }
        oof = rows.assign(**task.format_scores(scores))
        return finish_results(output_directory, config.to_yaml(), oof, submission, summary)
