"""`pytest -m oracle`: the features of every ConvNeXt, ViT and ResNet, and the optimisers."""

import json
import os
import subprocess
import sys
from importlib.util import find_spec
from itertools import product
from pathlib import Path

import numpy as np
import pytest
from optimizer_cases import DEPTHS, generate_case, run_optimizer

from tfmel.config.loading import load_config
from tfmel.config.registries import BACKBONES

pytestmark = pytest.mark.oracle
ORACLE_DIRECTORY = Path(__file__).parent
PRETRAINED = ("convnext-tiny", "dinov2-small", "dinov2-small-reg", "resnet34", "resnet50")
RANDOM = [name for name in BACKBONES if name.startswith(("convnext", "vit", "dinov2")) and name not in PRETRAINED]
GROUPS = {
    "pretrained": [BACKBONES[name].weights.removeprefix("timm/") for name in PRETRAINED],
    "small": [BACKBONES[name].architecture for name in RANDOM if "base" not in name and "large" not in name],
    **{size: [BACKBONES[name].architecture for name in RANDOM if size in name] for size in ("base", "large")},
}


def run_script(python, name, *arguments):
    command, environment = [python, ORACLE_DIRECTORY / name, *arguments], os.environ | {"HF_HUB_OFFLINE": "0"}
    process = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr[-3000:]
    return process.stdout


@pytest.fixture(scope="module")
def torch_python():
    python = os.environ.get("TFMEL_TORCH_PYTHON", sys.executable)
    if python == sys.executable and not find_spec("timm"):
        pytest.skip("timm is missing: install the `benchmark` extra, or set TFMEL_TORCH_PYTHON")
    return python


@pytest.fixture(scope="module", params=GROUPS)
def timm_outputs(request, torch_python, tmp_path_factory):
    directory = tmp_path_factory.mktemp(request.param)
    run_script(torch_python, "torch_backbones.py", directory, *GROUPS[request.param])
    yield directory, GROUPS[request.param]
    for path in directory.iterdir():  # gigabytes, which pytest would keep
        path.unlink()


@pytest.mark.parametrize("backend", ["tensorflow", "jax"])
def test_features_match_timm(timm_outputs, backend):
    directory, names = timm_outputs
    errors = json.loads(run_script(sys.executable, "compare_backbones.py", directory, backend).splitlines()[-1])
    assert sorted(errors) == sorted(names)
    for name, error in errors.items():
        print(backend, name, *(f"{key} {value:.1e}" for key, value in error.items()))
    for name, error in errors.items():
        assert error["feature_std"] > 0.005, f"{name}'s features hardly depend on the image"
        assert error["features"] < 1e-4 and error["maps"] < 1e-4 and error.get("gradients", 0) < 1e-3, name


def test_optimizers_match_pytorch(torch_python):
    configs = [
        load_config("demo", {"optimizer": name, "lr": 0.1, "weight_decay": 0.2, "layer_decay": 0.5, **extra})
        for name, extra in product(("adam", "adamw", "sgd"), ({}, {"clip_norm": 1.5, "accumulate": 2}))
    ]
    weights, gradients = generate_case()
    cases = [
        {"config": config.model_dump(), "weights": weights, "gradients": gradients, "depths": list(DEPTHS.values())}
        for config in configs
    ]
    results = json.loads(run_script(torch_python, "torch_optimizers.py", json.dumps(cases, default=np.ndarray.tolist)))
    for (config, expected), layout in product(zip(configs, results, strict=True), ("variables", "fused", "vector")):
        actual = run_optimizer(config, weights, gradients, layout)
        np.testing.assert_allclose(actual, np.concatenate([np.ravel(each) for each in expected]), atol=1e-5)
