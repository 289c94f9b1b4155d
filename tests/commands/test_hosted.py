"""`pytest -m hosted`: whole commands on every core. CI runs these with only what Kaggle's TPU image has."""

import json
import shutil

import pytest
from helpers import (
    ALL_TECHNIQUES,
    KILL_SCRIPT,
    ROOT,
    assert_same_scores,
    build_train_flags,
    read_scores,
    run_command,
    start_python,
    wait_for_output,
)

from tfmel.datasets.synthetic import generate_dataset

pytestmark = pytest.mark.hosted


def test_demo_trains_on_eight_jax_devices(tmp_path):
    output = run_command(
        "demo", "--out", tmp_path, "--backend", "jax", XLA_FLAGS="--xla_force_host_platform_device_count=8"
    )
    assert "8 x CPU, backend jax" in output
    assert json.loads((tmp_path / "run/summary.json").read_text())["auc"] > 0.8


def test_device_augmentation_equals_host_augmentation(records, tmp_path):
    for augment_on in ("host", "device"):
        flags = build_train_flags(
            records, tmp_path / augment_on, 0, epochs=1, tta=1, augment="uniform", augment_on=augment_on
        )
        run_command("train", *flags, "--backend", "jax", TFMEL_CPU_DEVICES=4)
    assert_same_scores(tmp_path / "host", tmp_path / "device")


def test_resume_is_exact_with_inter_op_parallelism(records, tmp_path, all_cores):
    """The default suite's workers may have one core each, and so run one op at a time."""
    uninterrupted, interrupted = (
        build_train_flags(records, tmp_path / name, 0, **ALL_TECHNIQUES) for name in ("uninterrupted", "interrupted")
    )
    assert "backend tensorflow" in run_command("train", *uninterrupted)
    wait_for_output(start_python(KILL_SCRIPT, "mid-epoch", "SIGKILL", "train", *interrupted), -9)
    assert "resuming after epoch 1" in run_command("train", *interrupted)
    assert_same_scores(tmp_path / "uninterrupted", tmp_path / "interrupted")


def execute_notebook(name, directory, version, **parameters):
    """Run a notebook as one Kaggle version: a fresh working directory, and the clone among the inputs."""
    (working_directory := directory / version).mkdir()
    parameters = {"CONFIG": "demo", "SIZE": 32, "DEVICE": "auto", "NAME": "mine"} | parameters
    notebook, result = ROOT / f"notebooks/{name}.ipynb", directory / f"{version}.ipynb"
    variables = {"TFMEL_INPUT": directory / "input", "TFMEL_WORKING": working_directory, "PYTHONPATH": ""}
    wait_for_output(
        start_python(
            "-m", "papermill", notebook, result, "-y", json.dumps(parameters), cwd=working_directory, **variables
        )
    )
    return working_directory, result.read_text()


@pytest.mark.parametrize("name", ["kaggle-tpu", "kaggle-gpu", "colab"])
def test_notebook_trains_and_displays_the_report(name, tmp_path):
    pytest.importorskip("papermill")
    generate_dataset(tmp_path / "input/competitions/melanoma", 160, 10)
    clone = tmp_path / "input/datasets/me/tfmel"
    for part in ("tfmel", "configs"):
        shutil.copytree(ROOT / part, clone / part)
    shutil.copy(ROOT / "run_tpu.py", clone)

    working_directory, output = execute_notebook(name, tmp_path, "first", FOLDS=[0], SETTINGS={"epochs": 2})
    assert "State: partial" in output and "<iframe srcdoc" in output and "img/s" in output
    assert len(read_scores(working_directory / ("runs/mine" if name == "colab" else "") / "submission.csv")) == 10
    if name == "kaggle-tpu":
        shutil.move(working_directory, tmp_path / "input/last-output")
        _, output = execute_notebook(name, tmp_path, "second", SETTINGS={"epochs": 2})
        assert "Took fold 0 from" in output and "Packed" not in output and "State: finished" in output
