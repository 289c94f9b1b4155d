"""latency.py [MODEL[:FOLDSxVIEWS,...]]...: one image with `tfmel.load` and `tfmel predict`, beside timm, at 128 px.

Both sides read the same JPEG and run the same architecture, folds and dihedral views, with random weights.
"""

import statistics
import sys
import tempfile
from pathlib import Path

import numpy as np
from common import TORCH_PYTHON, Measurement, measure_command, measure_tfmel, measure_torch_peer

from tfmel.artifacts.checksums import compute_checksums
from tfmel.artifacts.fold import WEIGHTS_FILE, FoldManifest
from tfmel.artifacts.run import RunDirectory
from tfmel.config.loading import load_config
from tfmel.config.registries import BACKBONES
from tfmel.datasets.schema import DEFAULT_SCHEMA
from tfmel.datasets.synthetic import generate_lesion
from tfmel.distribute.devices import select_devices
from tfmel.imaging.preprocessing import preprocess_image
from tfmel.inference.ood import compute_image_features
from tfmel.training.ood_fitting import fit_feature_statistics
from tfmel.utils.arrays import write_arrays

SIZE, CALL_COUNT, START_COUNT = 128, 30, 3
DEFAULT_CASES = ["efficientnet-b0:1x1,1x4,5x4"]  # five folds of four views are the default of `fast`
SAVE_TIMM_WEIGHTS = """import sys, timm, safetensors.torch
name, size, path = sys.argv[1:]
options = {"img_size": int(size)} if "vit" in name else {}
safetensors.torch.save_file(timm.create_model(name, num_classes=2, **options).state_dict(), path)"""
TIME_WARM_CALLS = """import statistics, sys, timeit, tfmel
predictor = tfmel.load(sys.argv[1], device="cpu")
seconds = timeit.repeat(lambda: predictor.predict(sys.argv[2]), number=1, repeat=int(sys.argv[3]) + 3)
print(1000 * statistics.median(seconds[3:]))"""


def write_run(path: Path, model: str, fold_count: int, view_count: int) -> None:
    """Write a run of `model` as training leaves it, with its feature statistics."""
    strategy, rng = select_devices("cpu").strategy, np.random.default_rng(0)
    from tfmel.models.factory import create_model

    config = load_config("fast", {"model": model, "size": SIZE, "batch_size": 32, "tta": view_count, "members": 1})
    weights = create_model(config, strategy, DEFAULT_SCHEMA).sample_initial_weights(rng)
    data = {"fingerprint": "", "images": 0, "test": 0, "size": SIZE, "remove_hair": None, "external": []}
    data |= {"folds": list(range(fold_count)), "pseudo_labels": None}
    result = {"epochs": config.epochs, "stopped_early": False, "seconds": {}}
    run = RunDirectory(path)
    for fold in range(fold_count):
        directory = run.get_fold(fold)
        write_arrays(directory.path / WEIGHTS_FILE, weights)
        result["checksums"] = compute_checksums(directory.path, [WEIGHTS_FILE])
        directory.write_manifest(FoldManifest(fold, config.model_dump(mode="json"), data, result=result))
    jpegs = [preprocess_image(generate_lesion(rng, False, SIZE), SIZE).jpeg for _ in range(200)]
    run.write_feature_statistics(fit_feature_statistics(compute_image_features(jpegs), np.arange(200)).to_arrays())


def measure_case(directory: Path, model: str, fold_count: int, view_count: int) -> str:
    """Return the table row of one case."""
    run, image, weights = directory / f"{model}-{fold_count}-{view_count}", directory / "a.jpg", directory / model
    architecture = BACKBONES[model].architecture
    write_run(run, model, fold_count, view_count)
    if not weights.exists():
        measure_command(TORCH_PYTHON, "-c", SAVE_TIMM_WEIGHTS, architecture, SIZE, weights)

    def run_timm(call_count: int) -> Measurement:
        arguments = architecture, SIZE, view_count, call_count, image, *[weights] * fold_count
        return measure_torch_peer("timm_predict.py", *arguments)

    warm_ms = float(measure_command(sys.executable, "-c", TIME_WARM_CALLS, run, image, CALL_COUNT).output.split()[-1])
    timm_columns = [f"{ms:.1f} | {warm_ms / ms:.2f}" for ms in map(float, run_timm(CALL_COUNT).output.split()[1:])]
    arguments = "predict", run, image, "--out", directory / "scores.csv", "--device", "cpu"
    starts = [(measure_tfmel(*arguments).seconds, run_timm(0).seconds) for _ in range(START_COUNT)]
    seconds, timm_seconds = map(statistics.median, zip(*starts, strict=True))
    return (
        f"| {model} | {fold_count} x {view_count} | {warm_ms:.1f} | {' | '.join(timm_columns)} "
        f"| {seconds:.2f} | {timm_seconds:.2f} | {seconds / timm_seconds:.2f} |"
    )


print("| Model | Folds x views | Warm, ms | timm | Ratio | channels_last | Ratio | From start, s | timm | Ratio |")
print("|---" * 10 + "|")
with tempfile.TemporaryDirectory() as work_directory:
    generate_lesion(np.random.default_rng(0), True, 256).save(Path(work_directory, "a.jpg"), quality=95)
    for model, _, counts in (case.partition(":") for case in sys.argv[1:] or DEFAULT_CASES):
        for fold_count, view_count in (map(int, pair.split("x")) for pair in (counts or "1x1").split(",")):
            print(measure_case(Path(work_directory), model, fold_count, view_count), flush=True)
