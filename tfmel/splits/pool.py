"""The main and external records as one pool of images, and each fold's leak-free split of it."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from tfmel.config.categories import DIAGNOSES, MELANOMA, SITE
from tfmel.config.schema import TrainConfig
from tfmel.config.task import MELANOMA_TASK, POSITIVE, Task
from tfmel.datasets.metadata import add_patient_image_counts, fit_network_encoder
from tfmel.datasets.schema import DataSchema
from tfmel.imaging.perceptual_hash import concatenate_hashes
from tfmel.records.layout import ATTRIBUTE_COLUMNS, is_records_directory
from tfmel.records.locations import ImageLocations
from tfmel.records.record_set import RecordSet
from tfmel.splits.groups import find_first_occurrences
from tfmel.splits.leakage import LeakageFilter
from tfmel.splits.provenance import TrainingProvenance
from tfmel.splits.task_settings import check_task_settings, convert_targets
from tfmel.utils.errors import UserError, format_count
from tfmel.utils.logs import logger

NOT_VALIDATED = -1


@dataclass(frozen=True)
class FoldSplit:
    """The training and validation rows of one fold."""

    fold: int
    training: np.ndarray  # rows of the pool
    targets: np.ndarray  # the task's class of each training row
    labels: np.ndarray  # the logit that each training row trains: its target, or its diagnosis
    validation: np.ndarray
    left_out: dict[str, int]
    teacher: Path | None = None  # the fold that gave its pseudo-labels


class ImagePool:
    """Rows are the labelled images of the main records, then the external ones, then the test images."""

    def __init__(self, main: RecordSet, external: Sequence[RecordSet], config: TrainConfig) -> None:
        self.main, self.external, self.config, self.task = main, external, config, main.task
        check_task_settings(config, self.task)
        parts = [(main, main.index.split == "train")]
        for records in external:
            if not (labelled := records.index.split == "train").any():
                raise UserError(
                    f"The external records {records.directory} have no labelled images. Pack them with labels"
                )
            if records.remove_hair != main.remove_hair:
                raise UserError(
                    f"{records.directory} and {main.directory} differ in --remove-hair. Pack both with the same value"
                )
            parts.append((records, labelled))
        if not parts[0][1].any():
            raise UserError(f"{main.directory} has no labelled images to train on. Pack it with --labels")
        parts.append((main, main.index.split == "test"))

        tables = [
            build_pool_table(records, self.task)[rows].assign(part=part_index)
            for part_index, (records, rows) in enumerate(parts)
        ]
        self.table = pd.concat([table for table in tables if len(table)], ignore_index=True)
        self.images = ImageLocations.concatenate([records.images[np.flatnonzero(rows)] for records, rows in parts])
        self.perceptual_hashes = concatenate_hashes([records.perceptual_hashes[rows] for records, rows in parts])
        self.test = np.flatnonzero(self.table.split == "test")
        labelled = self.table[self.table.split == "train"].astype({"target": "int64", "fold": "int64"})
        self.targets, self.is_main = labelled.target.to_numpy(), (labelled.part == 0).to_numpy()
        self.schema = DataSchema(self.task, fit_network_encoder(labelled, config, self.task))
        self.uses_diagnoses = self.schema.uses_diagnoses(config)
        self.labels = encode_diagnoses(labelled.diagnosis, self.targets) if self.uses_diagnoses else self.targets
        self.folds = sorted(set(labelled.fold[self.is_main].tolist()))
        self.leakage_filter = self.build_leakage_filter(len(self.table if config.pseudo_labels else labelled))
        self.is_linked_to_locked = self.find_locked_links()
        self.usable = self.is_main | (self.targets == POSITIVE) | (config.external_images == "all")
        self.usable &= ~self.is_linked_to_locked[: len(labelled)]
        self.validated_in = self.assign_validation_folds(labelled.fold.to_numpy())
        if config.all_data:
            self.folds, self.validated_in = [0], np.full(len(labelled), NOT_VALIDATED)
        self.held_out = np.zeros(0, int) if config.hold_out is None else self.get_validation_rows(config.hold_out)
        self.folds = [fold for fold in self.folds if fold != config.hold_out]
        if config.pseudo_labels and not len(self.test):
            raise UserError(f"pseudo_labels needs test images, and {main.directory} has none. Pack them with the rest")
        if config.metadata and labelled.age_approx.isna().all() and (labelled[["sex", SITE]] == "").all(axis=None):
            raise UserError(
                f"{main.directory} has no sex, age or site. Pack it with a table of them, or set metadata=false"
            )

    @cached_property
    def metadata(self) -> np.ndarray | None:
        return self.schema.metadata_encoder.encode(self.table) if self.config.uses_metadata else None

    def build_leakage_filter(self, row_count: int) -> LeakageFilter:
        """Return the leakage filter of the first `row_count` rows."""
        provenance = self.get_provenance(np.arange(row_count))
        parts = provenance.table.part.to_numpy()
        # In third-party records, which `pack` has not searched, each image is its own partition.
        is_packed = np.array(
            [is_records_directory(records.directory) for records in (self.main, *self.external, self.main)]
        )
        partitions = np.where(is_packed[parts], -1 - parts, np.arange(row_count))
        packed_groups = provenance.table.groupby(["part", "fold", "group"], dropna=False, sort=False).ngroup()
        return LeakageFilter(provenance.table, provenance.perceptual_hashes, partitions, packed_groups.to_numpy())

    def get_provenance(self, rows: np.ndarray) -> TrainingProvenance:
        """Return the ids and perceptual hashes of `rows`."""
        return build_provenance(self.table.iloc[rows], self.perceptual_hashes[rows])

    @cached_property
    def locked_provenance(self) -> TrainingProvenance | None:
        """The main records' locked test set, which is no part of the pool."""
        if not (is_locked := (self.main.index.split == "locked").to_numpy()).any():
            return None
        return build_provenance(
            build_pool_table(self.main, self.task)[is_locked], self.main.perceptual_hashes[is_locked]
        )

    def find_locked_links(self) -> np.ndarray:
        """Return a mask of the external and pseudo-labelled rows that are linked to a locked image.

        `pack` has separated the main records' labelled images from those.
        """
        is_linked = np.zeros(len(self.table), bool)
        is_linked[: len(self.is_main)], is_linked[self.test] = ~self.is_main, bool(self.config.pseudo_labels)
        if self.locked_provenance is None or not len(rows := np.flatnonzero(is_linked)):
            return np.zeros_like(is_linked)
        is_linked[rows[self.locked_provenance.filter_unlinked(self.get_provenance(rows))[0]]] = False
        if is_linked.any():
            logger.info(f"Excluded {format_count(is_linked.sum(), 'image')} linked to the locked test set")
        return is_linked

    def assign_validation_folds(self, packed_folds: np.ndarray) -> np.ndarray:
        """Return the fold that validates each labelled row, or NOT_VALIDATED, from its `packed_folds`."""
        if not self.config.validate_external:
            return np.where(self.is_main, packed_folds, NOT_VALIDATED)
        folds, part = (
            np.where(self.is_main, packed_folds, np.array(self.folds)[packed_folds % len(self.folds)]),
            self.table.part,
        )
        # An external image takes the fold of the first image in its group. A duplicate is not scored twice.
        representatives = self.group_representatives[: len(packed_folds)]
        is_repeat = (
            part.to_numpy()[self.leakage_filter.find_first_duplicates()[: len(packed_folds)]]
            != part.to_numpy()[: len(packed_folds)]
        )
        return np.where(
            self.is_main, packed_folds, np.where(is_repeat | ~self.usable, NOT_VALIDATED, folds[representatives])
        )

    def get_validation_rows(self, fold: int) -> np.ndarray:
        """Return the rows that `fold` validates on."""
        if fold not in self.folds:
            prefix = "With all_data there is only fold" if self.config.all_data else "There are folds"
            raise UserError(f"There is no fold {fold}. {prefix} {', '.join(map(str, self.folds))}")
        return np.flatnonzero(self.validated_in == fold)

    def get_excluded_provenance(self, fold: int) -> TrainingProvenance:
        """Return the images that `fold` must not learn from: its validation, the hold-out and the locked images."""
        provenance = self.get_provenance(np.concatenate([self.get_validation_rows(fold), self.held_out]))
        locked = self.locked_provenance
        return provenance if locked is None else TrainingProvenance.concatenate([provenance, locked])

    def create_split(self, fold: int, test_scores: np.ndarray | None = None, teacher: Path | None = None) -> FoldSplit:
        """Return the leak-free split of `fold`. `test_scores`, from the fold at `teacher`, give pseudo-labels."""
        validation, labels = self.get_validation_rows(fold), np.concatenate([self.labels, np.full(len(self.test), -1)])
        candidates = np.setdiff1d(np.flatnonzero(self.usable), validation)
        if test_scores is not None:
            pseudo_labels = self.compute_pseudo_labels(test_scores, self.compute_class_prior(candidates))
            labels[self.test] = np.where(self.is_linked_to_locked[self.test], -1, pseudo_labels)
            candidates = np.concatenate([candidates, self.test[labels[self.test] >= 0]])
        training, left_out = self.leakage_filter.filter_rows(
            self.leakage_filter.filter_rows(candidates, self.held_out)[0], validation
        )
        for purpose, rows in (("validate", validation), ("train", self.select_main_rows(training))):
            # A clinic is validated on whatever it holds, and still counts towards the pooled AUC.
            is_optional = self.config.all_data or (len(validation) > 0 and bool(self.main.study.get("fold_names")))
            if len(set(self.targets[rows])) < 2 and (purpose == "train" or not is_optional):
                raise UserError(
                    f"Fold {fold} has only one class to {purpose} on: {self.task.describe_counts(self.targets[rows])} "
                    f"(overall {self.task.describe_counts(self.targets[self.is_main])}). "
                    "Each fold needs two classes: add images of more patients, or pack with fewer --folds"
                )
        targets = labels[training] if self.task.is_multiclass else (labels[training] == POSITIVE).astype(int)
        if self.config.smote and targets.sum() < 2:
            raise UserError(
                f"smote needs two images of {self.task.positive_class}, and fold {fold} has one. Set smote=0"
            )
        return FoldSplit(fold, training, targets, labels[training], validation, left_out, teacher)

    def compute_pseudo_labels(self, scores: np.ndarray, prior: np.ndarray) -> np.ndarray:
        """Label the most confident `pseudo_share` of test `scores`, in the class ratios `prior`. The rest get -1."""
        count, labels = round(self.config.pseudo_share * len(scores)), np.full(len(scores), -1)
        if self.task.is_multiclass:
            for target in np.argsort(prior, kind="stable"):  # rare classes choose first
                order = np.argsort(-scores[:, target], kind="stable")
                labels[order[labels[order] < 0][: round(count * prior[target])]] = target
            return labels
        order, positive_count = np.argsort(scores, kind="stable"), round(count * prior[POSITIVE])
        labels[order[: count - positive_count]] = DIAGNOSES.index("unknown") if self.uses_diagnoses else 0
        labels[order[len(order) - positive_count :]] = POSITIVE
        return labels

    def select_main_rows(self, rows: np.ndarray) -> np.ndarray:
        """Return those of `rows` that are labelled images of the main records."""
        return rows[self.table.part.to_numpy()[rows] == 0]

    def compute_class_prior(self, rows: np.ndarray) -> np.ndarray:
        """Return each class's fraction of the main records' `rows`."""
        targets = self.targets[self.select_main_rows(rows)]
        return np.bincount(targets, minlength=len(self.task.classes)) / len(targets)

    def describe_data(self) -> dict[str, Any]:
        """Return the `data` entry of a fold's manifest."""
        return {
            "fingerprint": self.main.digest,
            "images": int(self.is_main.sum()),
            "class_counts": np.bincount(self.targets[self.is_main], minlength=len(self.task.classes)).tolist(),
            **({"melanomas": int(self.targets[self.is_main].sum())} if self.task == MELANOMA_TASK else {}),
            "test": len(self.test),
            "size": self.main.size,
            "remove_hair": self.main.remove_hair,
            "folds": self.folds,
            "external": [records.digest for records in self.external],
            **self.main.describe_study(),
            **self.schema.to_stored(),
        }

    def build_oof(self, split: FoldSplit, predictions: np.ndarray) -> tuple[pd.DataFrame, pd.DataFrame]:
        """Return the out-of-fold table of `predictions` for `split`, and the attributes of its rows."""
        rows = self.table.iloc[split.validation]
        oof = rows[["image_name"]].assign(
            target=self.task.decode_targets(rows.target), **self.task.format_scores(predictions), fold=split.fold
        )
        attributes = rows[ATTRIBUTE_COLUMNS].assign(
            group=self.table.group.to_numpy()[self.group_representatives[split.validation]]
        )
        if self.config.validate_external and self.external:
            oof["source"] = [f"external{part}" if part else "main" for part in rows.part]
            attributes = attributes.assign(source=(oof.source + "/" + rows.source).str.rstrip("/"))
        return oof, attributes

    @cached_property
    def group_representatives(self) -> np.ndarray:
        return find_first_occurrences(self.leakage_filter.groups)

    def build_submission(self, predictions: np.ndarray) -> pd.DataFrame:
        """Return the submission table of the test `predictions`."""
        return self.table.iloc[self.test][["image_name"]].assign(**self.task.format_scores(predictions, "target"))


def build_pool_table(records: RecordSet, task: Task) -> pd.DataFrame:
    """Return the index of `records`, with the targets of `task` and the columns that the pool derives."""
    return add_patient_image_counts(records.index).assign(target=convert_targets(records, task), records=records.digest)


def build_provenance(table: pd.DataFrame, perceptual_hashes: np.ndarray) -> TrainingProvenance:
    """Return the provenance of the rows `table` of `build_pool_table`."""
    table = table.astype({"target": float})
    return TrainingProvenance(table.assign(source=table.records + "/" + table.source), perceptual_hashes)


def encode_diagnoses(diagnoses: pd.Series, targets: np.ndarray) -> np.ndarray:
    """Return class indices in which `MELANOMA`, the scored class, holds exactly the positive `targets`.

    The two differ in every task but `melanoma`.
    """
    labels = diagnoses.map(DIAGNOSES.index).to_numpy()
    return np.where(targets == 1, MELANOMA, np.where(labels == MELANOMA, DIAGNOSES.index("unknown"), labels))
