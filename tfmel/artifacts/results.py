"""The result files common to the runs of `train`, `tabular`, `blend` and `evaluate`."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from tfmel.artifacts.aggregation import aggregate_folds
from tfmel.artifacts.checksums import CHECKSUMS_KEY, compute_checksums, matches_checksum
from tfmel.artifacts.fold import FORMAT, VALIDATED_FILE, VALIDATION_STEM, FoldDirectory
from tfmel.artifacts.run import CONFIG_FILE, OUTPUT_FILES, REPORT_FILE, SUMMARY_FILE, RunDirectory, is_generated_report
from tfmel.artifacts.top_losses import TOP_LOSSES_FILE
from tfmel.config.task import Task
from tfmel.metrics.auc import compute_auc, compute_auc_if_defined
from tfmel.records.layout import ATTRIBUTE_COLUMNS, ATTRIBUTE_TEXT_COLUMNS
from tfmel.utils.errors import UserError
from tfmel.utils.files import (
    lock_directory,
    read_csv,
    read_json,
    write_bytes,
    write_csv,
    write_json,
)
from tfmel.utils.logs import logger
from tfmel.utils.outputs import check_outputs
from tfmel.utils.version import __version__

REFERENCE_FILE, TREES_FILE = "reference.safetensors", "trees.json"
MEMBERS_DIRECTORY = "members"
# Numbers that tell apart the patients and the lesions within a `group`, by the ids that they replace.
UNIT_COLUMNS = {"patient_index": "patient_id", "lesion_index": "lesion_id"}
UNKNOWN_UNIT = -1
OOF_COLUMNS = ("image_name", "target", "pred", "fold")
# The checksummed files of a tabular run, a blend or an evaluation. A blend's members have their own checksums.
CHECKSUMMED_PATTERNS = {
    "tabular": (f"fold*/{TREES_FILE}", "trained.csv", "trained.safetensors"),
    "blend": (REFERENCE_FILE,),
    "evaluation": (),
}


@dataclass(frozen=True)
class RunResults:
    """The summary and predictions of a run of any kind."""

    path: Path
    summary: dict[str, Any]
    # Has `target` as a class index, `fold`, the task's score columns, ATTRIBUTE_COLUMNS, UNIT_COLUMNS, and `main`:
    # whether the image is in the main records.
    oof: pd.DataFrame | None
    submission: pd.DataFrame | None

    @property
    def kind(self) -> str:
        return self.summary["kind"]

    @property
    def task(self) -> Task:
        return Task.from_stored(self.summary["data"])

    def get_oof(self) -> pd.DataFrame:
        """Return the out-of-fold predictions. Raises `UserError` if there are none."""
        if self.oof is None:
            cause = "was trained with all_data" if self.summary["folds_held"] else "has finished no fold"
            raise UserError(f"{self.path} {cause}, so it has no out-of-fold scores")
        return self.oof

    def get_main_oof(self) -> pd.DataFrame:
        """Return the out-of-fold predictions, excluding those of external records."""
        return self.get_oof()[self.get_oof().main].reset_index(drop=True)


def read_run_kind(path: Path) -> str:
    """Return the kind of the run at `path`: `images`, `tabular`, `blend` or `evaluation`."""
    if not (path / SUMMARY_FILE).is_file():
        return "images"
    summary = read_json(path / SUMMARY_FILE)
    if not isinstance(summary, dict) or not isinstance(summary.get("format", FORMAT), int):
        raise UserError(f"{path / SUMMARY_FILE} is not a run's summary. Restore it from a copy")
    if summary.get("format", FORMAT) > FORMAT:
        raise UserError(f"{path} was made by a later tfmel ({summary.get('tfmel')}). Upgrade tfmel")
    return summary.get("kind", "images")


def open_results(path: Path) -> RunResults:
    """Read the results of the run at `path`."""
    if read_run_kind(path) == "images":
        if (aggregated := aggregate_folds(RunDirectory(path))) is None:
            raise UserError(f"{path} holds no trained fold. Name the --out directory of `train`, `tabular` or `blend`")
        directories = [RunDirectory(path).get_fold(fold).path for fold in aggregated.summary["folds_held"]]
        for directory in directories:
            FoldDirectory(directory).verify_files([VALIDATED_FILE])
        oof = join_attributes(aggregated.oof, directories, Task.from_stored(aggregated.summary["data"]))
        return RunResults(path, aggregated.summary, oof, aggregated.submission)
    summary = read_json(path / SUMMARY_FILE)
    if summary.get("state") != "finished":
        raise UserError(f"The {summary['kind']} in {path} did not finish. Run its command again")
    for name, checksum in summary.get(CHECKSUMS_KEY, {}).items():
        if not matches_checksum(path / name, checksum):
            raise UserError(
                f"{path / name} is missing, or differs from its checksum. Restore it, or run its command again"
            )
    task = Task.from_stored(summary["data"])
    oof, submission = read_csv(path / "oof.csv", task.list_text_columns()), None
    if (path / "submission.csv").exists():
        submission = read_csv(path / "submission.csv", task.list_text_columns("target"))
    # Runs without checksums still reveal truncation.
    for name, table, count_key in (("oof.csv", oof, "images"), ("submission.csv", submission, "test")):
        if table is not None and len(table) != (expected_count := summary["data"].get(count_key, len(table))):
            raise UserError(f"{path / name} should have {expected_count:,} rows. Restore it, or run its command again")
    oof["target"] = task.encode_targets(oof.target)
    return RunResults(path, summary, join_attributes(oof, [path], task), submission)


def add_unit_indices(rows: pd.DataFrame) -> pd.DataFrame:
    """Return `rows` with the UNIT_COLUMNS that it lacks, numbered from its ids, or else UNKNOWN_UNIT."""
    for column, id_column in UNIT_COLUMNS.items():
        if column not in rows:
            ids = rows[id_column] if id_column in rows else pd.Series("", rows.index)
            rows = rows.assign(**{column: pd.factorize(ids.where(ids != ""))[0]})
    return rows


def read_attributes(directory: Path) -> pd.DataFrame:
    """Return the `validated.csv` of `directory` with UNIT_COLUMNS, for which a fold has the ids in its provenance."""
    attributes = read_csv(directory / VALIDATED_FILE, ATTRIBUTE_TEXT_COLUMNS)
    if (path := directory / f"{VALIDATION_STEM}.csv").exists() and "patient_index" not in attributes:
        provenance = read_csv(path, ["image_name", *UNIT_COLUMNS.values()])
        if provenance.image_name.equals(attributes.image_name):
            return attributes.join(add_unit_indices(provenance)[list(UNIT_COLUMNS)])
    return add_unit_indices(attributes)


def join_attributes(oof: pd.DataFrame | None, directories: list[Path], task: Task) -> pd.DataFrame | None:
    """Join `oof` to the concatenated `validated.csv` files of `directories`, which have the same row order."""
    if oof is None:
        return None
    attributes = pd.concat(map(read_attributes, directories), ignore_index=True)
    if list(attributes.image_name) != list(oof.image_name):
        raise UserError(
            f"oof.csv and {VALIDATED_FILE} in {directories[0]} list different images. Restore them from a copy"
        )
    return attributes.assign(
        target=oof.target.to_numpy(int),
        fold=oof.fold,
        main=oof.get("source", "main") == "main",
        **task.format_scores(task.read_scores(oof)),
    )


def read_identity(path: Path) -> str | None:
    """Return the hash of the inputs of the tabular run, blend or evaluation in `path`, or None if there is none."""
    try:
        summary = read_json(path / SUMMARY_FILE)
    except (UserError, OSError):
        return None
    return summary.get("identity") if isinstance(summary, dict) and "format" in summary else None


def check_result_outputs(path: Path, kind: str, inputs: Iterable[Path] = ()) -> None:
    """Raise `UserError` if a run of `kind` in `path` would replace one of `inputs`, or a file that it did not write."""
    is_resumable = read_identity(path) is not None
    if RunDirectory(path).read_manifests() or (
        not is_resumable and kind == "blend" and (path / MEMBERS_DIRECTORY).exists()
    ):
        raise UserError(f"{path} holds a different run. Give --out a new directory")
    paths = [path / name for name in (*OUTPUT_FILES, VALIDATED_FILE, TOP_LOSSES_FILE)]
    paths += [match for pattern in CHECKSUMMED_PATTERNS[kind] for match in path.glob(pattern)]
    check_outputs(paths, inputs, lambda file: is_resumable and (file.name != REPORT_FILE or is_generated_report(file)))


@contextmanager
def begin_results(path: Path, kind: str, identity: str, inputs: Iterable[Path] = ()) -> Iterator[None]:
    """Lock `path` for a run of `kind`, and mark it unfinished until `finish_results`.

    Raises `UserError` if `path` contains a run whose hash of inputs is not `identity`, or if the run would replace one
    of `inputs` or a file that it did not write.
    """
    check_result_outputs(path, kind, inputs)
    with lock_directory(path, f"Another process is writing {path}. Wait for it, or give --out another directory"):
        if (previous_identity := read_identity(path)) != identity:
            # An attempt that failed before writing any result may be replaced.
            if previous_identity is not None and {entry.name for entry in path.glob("[!.]*")} != {SUMMARY_FILE}:
                raise UserError(f"{path} holds a different run. Give --out a new directory")
            write_json(
                path / SUMMARY_FILE, {"format": FORMAT, "kind": kind, "identity": identity, "state": "unfinished"}
            )
        yield


def finish_results(
    path: Path, config_yaml: str, oof: pd.DataFrame, submission: pd.DataFrame | None, extra_fields: Mapping[str, Any]
) -> dict[str, Any]:
    """Write the results to `path`, then write and return a summary with `extra_fields`.

    Args:
        path: The directory of `begin_results`.
        config_yaml: The content of `config.yaml`.
        oof: Has `target` as a class index, `fold`, `task.format_scores(scores)` and ATTRIBUTE_COLUMNS. Its patient and
            lesion ids are stored as numbers, and of its other columns only `is_ood`.
        submission: Has `image_name` and `task.format_scores(scores, "target")`.
        extra_fields: Its `data` entry has the count `images`, and `task.to_stored()`.
    """
    task = Task.from_stored(extra_fields["data"])
    targets, scores = oof.target.to_numpy(int), task.read_scores(oof)
    table = oof[["image_name"]].assign(
        target=task.decode_targets(oof.target), **task.format_scores(scores), fold=oof.fold
    )
    write_bytes(path / CONFIG_FILE, config_yaml.encode())
    write_csv(path / "oof.csv", table[list(dict.fromkeys([*OOF_COLUMNS, *table]))], verbatim_names=True)
    attribute_columns = [*ATTRIBUTE_COLUMNS, *UNIT_COLUMNS, *["is_ood"] * ("is_ood" in oof)]
    write_csv(path / VALIDATED_FILE, add_unit_indices(oof)[attribute_columns])
    if submission is not None:
        write_csv(path / "submission.csv", submission, verbatim_names=True)
    folds = {
        str(fold): {"auc": compute_auc_if_defined(targets[rows], scores[rows])}
        for fold, rows in sorted(oof.groupby("fold").indices.items())
    }
    result = {"auc": compute_auc(targets, scores), "folds_held": list(map(int, folds)), "folds": folds}
    summary = read_json(path / SUMMARY_FILE) | {"tfmel": __version__, "state": "finished"} | result | dict(extra_fields)
    names = ["oof.csv", VALIDATED_FILE, *([] if submission is None else ["submission.csv"])]
    summary[CHECKSUMS_KEY] = compute_checksums(path, [*names, *CHECKSUMMED_PATTERNS[summary["kind"]]])
    write_json(path / SUMMARY_FILE, summary)
    return summary


def log_result_files(path: Path) -> None:
    """Log the result files that exist in `path`."""
    names = ("oof.csv", "submission.csv", "metrics.json", REPORT_FILE)
    if paths := [str(path / name) for name in names if (path / name).exists()]:
        logger.info(f"Results: {', '.join(paths)}")


def log_summary(run: RunDirectory, summary: dict[str, Any]) -> None:
    """Log the AUCs in `summary` and the result files of `run`."""
    if summary["auc"] is not None:
        scored_folds, missing_folds = (", ".join(map(str, summary[key])) for key in ("folds_held", "folds_missing"))
        prefix = "macro " if Task.from_stored(summary["data"]).is_multiclass else ""
        logger.info(
            f"Out-of-fold {prefix}AUC {summary['auc']:.4f} over fold {scored_folds}"
            + (f" (not yet fold {missing_folds})" if missing_folds else "")
        )
    for source, score in summary.get("auc_by_source", {}).items():
        logger.info(f"  {source}: " + ("one class only" if score is None else f"{score:.4f}"))
    log_result_files(run.path)
