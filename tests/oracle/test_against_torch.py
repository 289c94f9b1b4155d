"""`pytest -m oracle`, with timm in this Python or in `TFMEL_TORCH_PYTHON`. Needs `efficientnet` here."""

import json
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from tfmel.artifacts.checkpoint import TrainingProgress
from tfmel.config.loading import load_config
from tfmel.training.epoch_policy import EpochPolicy

pytestmark = pytest.mark.oracle
ORACLE_DIRECTORY = Path(__file__).parent


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    python = os.environ.get("TFMEL_TORCH_PYTHON", sys.executable)
    if python == sys.executable and not find_spec("timm"):
        pytest.skip("timm is missing: install the `benchmark` extra, or set TFMEL_TORCH_PYTHON")
    directory = tmp_path_factory.mktemp("reference")
    subprocess.run(
        [python, ORACLE_DIRECTORY / "torch_reference.py", directory],
        check=True,
        env=os.environ | {"HF_HUB_OFFLINE": "0"},
    )
    subprocess.run([sys.executable, ORACLE_DIRECTORY / "keras_reference.py", directory], check=True)
    return directory


@pytest.mark.parametrize("backend", ["tensorflow", "jax"])
def test_networks_match_the_reference_implementations(reference, backend, monkeypatch):
    for name in ("TORCH_HOME", "HOME"):
        monkeypatch.setenv(name, str(reference))
    process = subprocess.run(
        [sys.executable, ORACLE_DIRECTORY / "compare.py", reference, backend], capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr
    errors = json.loads(process.stdout.splitlines()[-1])
    print(backend, json.dumps(errors, indent=1))
    assert len(errors) == 20
    for model, error in errors.items():
        assert error["logit_std"] > 0.005, (
            f"{model}'s logits hardly depend on the image, so agreement would mean nothing"
        )
        assert error["logits"] < 1e-4 and error.get("export", 0) < 1e-4, model
    # Rounding can flip one ReLU, which changes every gradient before it. A bug would affect all batches.
    for batches in (["efficientnet-b0"], ["resnet18", "resnet18@2", "resnet18@3"]):
        assert min(errors[batch]["gradients"] for batch in batches) < 5e-3, batches
        assert max(errors[batch]["statistics"] for batch in batches) < 1e-4, batches


def test_plateau_schedule_matches_pytorch(reference):
    policy = EpochPolicy(load_config("published", {"freeze_epochs": 0, "early_stop": 0, "lr": 0.1}))
    for case in json.loads((reference / "plateaus.json").read_text()):
        progress, rates = TrainingProgress(), []
        for score in case["scores"]:
            rates.append(policy.get_learning_rate(progress))
            policy.end_epoch(progress, score)
        assert rates == pytest.approx(case["rates"])
