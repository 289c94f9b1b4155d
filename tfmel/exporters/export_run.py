"""Exporting a run of any kind as a directory that scores images without tfmel."""

import io
import shutil
import tempfile
from collections.abc import Iterable, Sequence
from contextlib import redirect_stdout
from importlib.util import find_spec
from pathlib import Path

from tfmel.artifacts.fold import WEIGHTS_FILE
from tfmel.artifacts.results import open_results
from tfmel.artifacts.run import RunDirectory
from tfmel.config.registries import AUGMENTATIONS
from tfmel.distribute.devices import count_virtual_cpus, get_active_backend, select_devices
from tfmel.exporters.model_card import MODEL_CARD_FILE, REQUIREMENTS_FILE, render_model_card, render_requirements
from tfmel.exporters.source_bundle import BUNDLE_PACKAGE, SCRIPT_FILE, write_source_bundle
from tfmel.inference.engines import read_fold_weights
from tfmel.inference.export_format import EXPORT_FILE, EXPORT_FORMAT, compute_file_checksum, write_scorer
from tfmel.inference.graphs.network import has_keras_backbone
from tfmel.inference.run_predictors import ExportPredictor, RunPredictor, open_run_predictor
from tfmel.inference.runtimes import MODEL_FILES
from tfmel.inference.scorers import NetworkScorer
from tfmel.models.plugins import list_plugin_files, load_plugins
from tfmel.utils import system
from tfmel.utils.errors import UserError
from tfmel.utils.files import handle_write_errors, lock_directory, write_json
from tfmel.utils.logs import logger
from tfmel.utils.startup import suppress_native_stderr
from tfmel.utils.subprocesses import call_in_subprocess
from tfmel.utils.version import __version__

TOLERANCE = 1e-3
MAX_FILE_BYTES = 2 * 10**9  # ONNX's protocol buffer and LiteRT's flat buffer, less the graph
REQUIRED_MODULES = {
    "keras": [],
    "savedmodel": ["tensorflow"],
    "onnx": ["onnx", "onnxruntime"],
    "litert": ["tensorflow", "ai_edge_litert"],
}
FIXED_NAMES = (*MODEL_FILES.values(), MODEL_CARD_FILE, EXPORT_FILE, SCRIPT_FILE, REQUIREMENTS_FILE, BUNDLE_PACKAGE)


def list_required_modules(predictor: RunPredictor, formats: Sequence[str]) -> list[str]:
    """Return the modules that writing and verifying the networks of `predictor` in `formats` import."""
    modules = [module for name in formats for module in REQUIRED_MODULES[name] if predictor.scorer.networks]
    configs = [predictor.manifests_by_network[network].config for network in predictor.scorer.networks]
    return modules + ["tensorflow", "tf2onnx"] * ("onnx" in formats and any(map(has_keras_backbone, configs)))


def check_exportable(predictor: RunPredictor, formats: Sequence[str]) -> None:
    """Raise `UserError` unless `predictor` can be written in `formats` with the installed packages."""
    if isinstance(predictor, ExportPredictor):
        raise UserError(f"{predictor.path} is already an export. Name the run that it was made from")
    if unknown := [name for name in formats if name not in REQUIRED_MODULES]:
        raise UserError(f"--format must be one of {', '.join(REQUIRED_MODULES)}, not {unknown[0]!r}")
    if missing := [module for module in list_required_modules(predictor, formats) if not find_spec(module)]:
        packages = " ".join(dict.fromkeys(missing)).replace("_", "-").replace("tensorflow", "tensorflow-cpu")
        raise UserError(f"Exporting {', '.join(formats)} needs more: pip install {packages}. Or choose with --format")
    for network in predictor.scorer.networks:
        if (policy := network.views.policy) and AUGMENTATIONS[policy] and policy not in AUGMENTATIONS.builtin_names:
            raise UserError(
                f"The test-time views of {network.directory} come from the plugin {policy!r}, whose code an export "
                "cannot hold. Train with tta_views=dihedral"
            )
        weights_path = RunDirectory(network.directory).get_fold(network.folds[0]).path / WEIGHTS_FILE
        if weights_path.exists():
            fold_bytes = weights_path.stat().st_size
        else:
            fold_bytes = sum(array.nbytes for array in read_fold_weights(network, network.folds[0]).values())
        if fold_bytes * len(network.folds) > MAX_FILE_BYTES and {"onnx", "litert"} & {*formats}:
            raise UserError("These folds together exceed the 2 GB that ONNX and LiteRT allow. Export fewer with --fold")


def check_destination(destination: Path, names: Iterable[str]) -> None:
    """Raise `UserError` if `destination` is a file, or holds one of `names`."""
    if destination.is_file():
        raise UserError(f"{destination} is a file. Give --out a directory")
    if existing := [name for name in names if (destination / name).exists(follow_symlinks=False)]:
        raise UserError(
            f"{destination} already holds {existing[0]}. Delete that export, or give --out another directory"
        )


def export_run(run: Path, destination: Path, formats: list[str], folds: list[int]) -> dict[str, float]:
    """Validate the arguments and call `write_export`. Empty `formats` or `folds` select all of them."""
    predictor, formats = open_run_predictor(run, folds), list(dict.fromkeys(formats or REQUIRED_MODULES))
    check_exportable(predictor, formats)
    check_destination(destination, FIXED_NAMES)
    arguments = str(run), str(destination), formats, list(map(int, folds))
    is_single_cpu = not (system.has_nvidia_driver() or system.count_tpu_chips()) and count_virtual_cpus() == 1
    if not predictor.scorer.networks or (get_active_backend() == "tensorflow" and is_single_cpu):
        return write_export(*arguments)
    # Export needs one CPU and mostly TensorFlow, and a process keeps its first backend and devices.
    plugin_files = list(map(str, list_plugin_files()))
    return call_in_subprocess(write_export, *arguments, plugin_files, environment={"TFMEL_CPU_DEVICES": "1"})


def write_network(
    predictor: RunPredictor, network: NetworkScorer, directory: Path, formats: Sequence[str]
) -> dict[str, float]:
    """Write and verify `network` in `formats`, binding this process to the CPU. Returns each format's error."""
    strategy = select_devices("cpu", "tensorflow" if find_spec("tensorflow") else "jax").strategy
    from tfmel.exporters.formats import FORMATS, NetworkWriter
    from tfmel.exporters.verification import NetworkVerifier

    writer, differences = NetworkWriter(network, predictor.manifests_by_network[network], strategy, directory), {}
    verifier = NetworkVerifier(writer, strategy)
    for name in (name for name in FORMATS if name in formats):
        with suppress_native_stderr(), redirect_stdout(io.StringIO()):
            FORMATS[name].write(writer)
            differences[name] = verifier.measure_difference(name, directory)
        if not differences[name] <= TOLERANCE:
            raise UserError(f"The {name} model differs from tfmel's by {differences[name]:.1e}. Use another --format")
        logger.info(f"{network.model}, {MODEL_FILES[name]}: within {differences[name]:.1e} of tfmel")
    return differences


def stage_export(predictor: RunPredictor, directory: Path, formats: list[str]) -> dict[str, float]:
    """Write the export of `predictor` to the empty `directory`. Returns each format's largest error."""
    scorer, rules, differences = predictor.scorer, predictor.read_decision_rules(), {}

    def write_and_record(network: NetworkScorer, network_directory: Path) -> None:
        differences[network_directory.relative_to(directory)] = write_network(
            predictor, network, network_directory, formats
        )

    write_scorer(scorer, directory, write_and_record)
    formats = formats if differences else []
    files = sorted(path for path in directory.rglob("*") if path.is_file())
    stored = {"format": EXPORT_FORMAT, "tfmel": __version__, "formats": formats, **scorer.task.to_stored()}
    stored["checksums"] = {path.relative_to(directory).as_posix(): compute_file_checksum(path) for path in files}
    write_json(directory / EXPORT_FILE, stored | {"decision_rules": None if rules is None else rules.to_stored()})
    write_source_bundle(directory)
    (directory / REQUIREMENTS_FILE).write_text(render_requirements(formats))
    card = render_model_card(open_results(predictor.path), scorer, rules, differences)
    (directory / MODEL_CARD_FILE).write_text(card, "utf-8")
    return {name: max(errors[name] for errors in differences.values()) for name in formats}


def write_export(
    run: str, output_directory: str, formats: list[str], folds: list[int], plugin_files: Sequence[str] = ()
) -> dict[str, float]:
    """Stage the export of `folds` of `run`, then move it into `output_directory`."""
    load_plugins(plugin_files)
    predictor, destination = open_run_predictor(Path(run), folds), Path(output_directory)
    with (
        lock_directory(destination),
        handle_write_errors(destination),
        tempfile.TemporaryDirectory(dir=destination, prefix=".") as staging_directory,
    ):
        differences = stage_export(predictor, Path(staging_directory), formats)
        # `EXPORT_FILE` goes last, since it marks the directory as an export.
        paths = sorted(Path(staging_directory).iterdir(), key=lambda path: path.name == EXPORT_FILE)
        check_destination(destination, (path.name for path in paths))
        for path in paths:
            shutil.move(path, destination)
    logger.info(f"Score images with `python {destination / SCRIPT_FILE} IMAGE...`. {MODEL_CARD_FILE} has the details")
    return differences
