"""The data files of an export: a `model.json` and its arrays for each model, with members in subdirectories."""

import hashlib
import json
from collections.abc import Callable
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from tfmel.config.task import Task
from tfmel.datasets.metadata_encoder import MetadataEncoder
from tfmel.ensembling.blend import Blend
from tfmel.imaging.preprocessing import Preprocessing
from tfmel.inference.host_engine import HostEngine
from tfmel.inference.model import Model
from tfmel.inference.ood import FeatureStatistics
from tfmel.inference.runtimes import MODEL_FILES, RUNTIME_MODULES, RUNTIMES, get_fold_name
from tfmel.inference.scorers import BlendScorer, NetworkScorer, Scorer, TreeScorer
from tfmel.inference.views import ViewSampler
from tfmel.metrics.decisions import DecisionRules
from tfmel.utils.errors import UserError

EXPORT_FORMAT = 1
EXPORT_FILE, MODEL_FILE, ARRAYS_FILE = "export.json", "model.json", "arrays.npz"


def get_member_directory(directory: Path, index: int) -> Path:
    return directory / "members" / str(index)


def get_trees_path(directory: Path, fold: int) -> Path:
    return directory / f"{get_fold_name(fold)}.trees.json"


def compute_file_checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def write_scorer(scorer: Scorer, directory: Path, write_network: Callable[[NetworkScorer, Path], None]) -> None:
    """Write `scorer` and its members to the new `directory`. `write_network` writes a network's model files."""
    directory.mkdir(parents=True, exist_ok=True)
    stored: dict[str, Any] = {**scorer.task.to_stored(), "member_count": len(scorer.members)}
    arrays = {}
    if isinstance(scorer, NetworkScorer):
        stored |= {
            "kind": "network",
            "model": scorer.model,
            "preprocessing": scorer.preprocessing._asdict(),
            "size": scorer.size,
            "views": vars(scorer.views),
            "odds_ratios": scorer.odds_ratios,
            "metadata": None if scorer.encoder is None else scorer.encoder.to_stored(),
        }
        arrays = {} if scorer.statistics is None else scorer.statistics.to_arrays()
        write_network(scorer, directory)
    elif isinstance(scorer, TreeScorer):
        stored |= {"kind": "trees", "folds": list(scorer.models_json)}
        for fold, model_json in scorer.models_json.items():
            get_trees_path(directory, fold).write_bytes(model_json)
    elif isinstance(scorer, BlendScorer):
        stored |= {"kind": "blend", "method": scorer.blend.method, "weights": scorer.blend.weights.tolist()}
        # Only ranks read the out-of-fold scores. Sorted, they no longer belong to particular images.
        reference = scorer.blend.reference
        arrays = {"reference": np.sort(reference, axis=0) if scorer.blend.method == "ranks" else reference[:0]}
    (directory / MODEL_FILE).write_text(json.dumps(stored, indent=2) + "\n")
    if arrays:
        np.savez(directory / ARRAYS_FILE, **arrays)  # type: ignore[arg-type]
    for index, member in enumerate(scorer.members):
        write_scorer(member, get_member_directory(directory, index), write_network)


def read_scorer(directory: Path) -> Scorer:
    """Invert `write_scorer`."""
    stored, arrays = json.loads((directory / MODEL_FILE).read_bytes()), {}
    if (directory / ARRAYS_FILE).exists():
        with np.load(directory / ARRAYS_FILE, allow_pickle=False) as file:
            arrays = dict(file)
    task = Task.from_stored(stored)
    members = [read_scorer(get_member_directory(directory, index)) for index in range(stored["member_count"])]
    if stored["kind"] == "blend":
        return BlendScorer(task, Blend(stored["method"], np.array(stored["weights"]), arrays["reference"]), members)
    if stored["kind"] == "trees":
        return TreeScorer(
            task, {fold: get_trees_path(directory, fold).read_bytes() for fold in stored["folds"]}, members
        )
    return NetworkScorer(
        directory,
        task,
        stored["model"],
        Preprocessing(**stored["preprocessing"]),
        stored["size"],
        ViewSampler(**stored["views"]),
        {int(fold): odds_ratio for fold, odds_ratio in stored["odds_ratios"].items()},
        None if stored["metadata"] is None else MetadataEncoder.from_stored(stored["metadata"]),
        FeatureStatistics.from_arrays(arrays) if arrays else None,
    )


def find_file_format(name: str) -> str | None:
    """Return the format that the file with the relative path `name` belongs to, or None if all formats share it."""
    suffixes = {Path(part).suffix or part for part in name.split("/")}
    return next((runtime for runtime, file in MODEL_FILES.items() if (Path(file).suffix or file) in suffixes), None)


def select_runtime(directory: Path, formats: list[str], runtime: str | None, allow_savedmodel: bool) -> str:
    """Return `runtime`, or else the first of the exported `formats` whose files and runtime are present."""
    formats = [name for name in MODEL_FILES if name in formats and any(directory.rglob(MODEL_FILES[name]))]
    if runtime is not None and runtime not in formats:
        raise UserError(f"{directory} has no {runtime} model. It has {', '.join(formats) or 'none'}")
    if formats == ["savedmodel"] and not allow_savedmodel:
        raise UserError(
            f"{directory} holds only a SavedModel, which is a program, and tfmel runs no code from a model. "
            "Run its predict.py, or export with --format onnx"
        )
    if not (formats := [name for name in formats if allow_savedmodel or name != "savedmodel"]):
        raise UserError(f"{directory} has no model file. Copy the whole export")
    return runtime or next((name for name in formats if find_spec(RUNTIME_MODULES[name])), formats[0])


def read_export(directory: Path, runtime: str | None = None, allow_savedmodel: bool = True) -> Model:
    """Return the model of the export in `directory`, after verifying the files that `runtime` reads."""
    try:
        stored = json.loads((directory / EXPORT_FILE).read_bytes())
        if stored["format"] > EXPORT_FORMAT:
            raise UserError(f"{directory} was exported by a later tfmel ({stored['tfmel']}). Upgrade tfmel")
        formats, checksums = stored["formats"], stored["checksums"].items()
        rules = None if stored["decision_rules"] is None else DecisionRules.from_stored(stored["decision_rules"])
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise UserError(f"{directory / EXPORT_FILE} is missing or damaged. Copy the whole export") from error
    runtime = select_runtime(directory, formats, runtime, allow_savedmodel) if formats else ""
    for name, checksum in checksums:
        path = directory / name
        if find_file_format(name) in (None, runtime) and not (
            path.is_file() and compute_file_checksum(path) == checksum
        ):
            raise UserError(f"{path} is missing, or differs from its checksum. Copy the whole export")
    get_engine = cache(lambda network: HostEngine(network, RUNTIMES[runtime](network.directory)))
    return Model(read_scorer(directory), get_engine, rules)
