import os
import shutil
from functools import cache
from pathlib import Path

import pytest
from helpers import ALL_TECHNIQUES, SMALL_CONFIG

import tfmel
from tfmel.config.loading import load_config
from tfmel.config.schema import TrainConfig
from tfmel.datasets.schema import DEFAULT_SCHEMA
from tfmel.datasets.synthetic import generate_dataset
from tfmel.distribute.devices import select_devices

PREDICTOR_SETTINGS = {"model", "target", "metadata", "members", "predict_precision"}
PREDICTOR_SETTINGS |= {"metadata_columns", "pooling"}
TRAINER_SETTINGS = PREDICTOR_SETTINGS | {"dropout", "dropout_samples", "fixed_stages", "freeze_batch_norm"}
TRAINER_SETTINGS |= {"optimizer", "weight_decay", "layer_decay", "drop_path", "ema_decay", "clip_norm", "loss"}
TRAINER_SETTINGS |= {"schedule", "accumulate", "focal_gamma", "precision"}
SLOW_FILES = {f"test_{name}" for name in ("commands", "devices", "report", "resume", "teachers", "techniques")}
SLOW_FILES |= {f"test_{name}" for name in ("formats", "jax_only", "leaks", "mirrored_strategy", "training", "tutorial")}


def pytest_collection_modifyitems(items):
    """The slow files go first, so that neither worker is left with one at the end."""
    items.sort(key=lambda item: item.path.stem not in SLOW_FILES)


def pytest_configure(config):
    """Each worker keeps to its own cores. TensorFlow's threads spin, so sharing would slow both severalfold."""
    config.option.loadscopereorder = False  # xdist would put the files with the most tests first
    if hasattr(config, "workerinput") and hasattr(os, "sched_setaffinity"):
        cores, worker = sorted(os.sched_getaffinity(0)), int(config.workerinput["workerid"].removeprefix("gw"))
        os.sched_setaffinity(0, cores[worker :: config.workerinput["workercount"]] or cores)


@pytest.fixture
def all_cores():
    """Undo the worker's restriction for one test and its subprocesses."""
    worker_cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, os.sched_getaffinity(os.getppid()))
    yield
    os.sched_setaffinity(0, worker_cores)


@pytest.fixture(scope="session", autouse=True)
def isolate_environment(tmp_path_factory):
    """No test sees this machine's accelerators or attached data, or reaches the hub."""
    empty = tmp_path_factory.mktemp("empty")
    with pytest.MonkeyPatch.context() as patch:
        for name in ("TFMEL_INPUT", "TFMEL_SYSTEM_ROOT"):
            patch.setenv(name, str(empty))
        patch.setenv("HF_HUB_OFFLINE", "1")
        patch.delenv("TFMEL_WEIGHTS", raising=False)
        # A report takes a second, and a hundred runs are trained. Commands in their own process still write theirs.
        patch.setattr("tfmel.commands.train.write_report_if_missing", lambda run: None)
        yield


@pytest.fixture(scope="session")
def data():
    directory = os.environ.get("TFMEL_TEST_DATA")
    if not directory or not Path(directory).is_dir():
        pytest.skip("TFMEL_TEST_DATA does not name the directory of real test data")
    return Path(directory)


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    if not (program := next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)):
        pytest.skip("no Chromium on the PATH")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=program)


@pytest.fixture(scope="session")
def source(tmp_path_factory):
    return generate_dataset(tmp_path_factory.mktemp("source"), 144, 21, size=48, melanoma_share=0.25)


@pytest.fixture(scope="session")
def records(source, tmp_path_factory):
    return tfmel.pack(source, tmp_path_factory.mktemp("records"), size=32, folds=3)


@pytest.fixture(scope="session")
def reference(records, tmp_path_factory):
    """An uninterrupted run of two of the three folds, through both phases."""
    run = tmp_path_factory.mktemp("reference") / "run"
    tfmel.train(records, run, config="demo", fold=[0, 1], set=SMALL_CONFIG)
    return run


@pytest.fixture(scope="session")
def all_techniques_run(records, tmp_path_factory, shared_models):
    """One fold with every technique on."""
    run = tmp_path_factory.mktemp("all_techniques_run") / "run"
    with pytest.MonkeyPatch.context() as patch:
        patch_model_factories(shared_models, patch)
        tfmel.train(records, run, config="demo", fold=0, set=ALL_TECHNIQUES)
    return run


@pytest.fixture
def run(reference, tmp_path):
    return Path(shutil.copytree(reference, tmp_path / "run"))


@pytest.fixture(scope="session")
def shared_models():
    """`create_trainer` and `create_predictor`, returning one object for all configs that trace the same graph."""
    _ = select_devices().strategy
    from tfmel.inference.predictor import create_predictor
    from tfmel.training.trainer import create_trainer

    trainers, predictors = cache(create_trainer), cache(create_predictor)

    def get_trainer(config, strategy, schema=DEFAULT_SCHEMA):
        trainer = trainers(TrainConfig(**config.model_dump(include=TRAINER_SETTINGS)), strategy, schema)
        trainer.config = config
        return trainer

    def get_predictor(config, strategy, schema=DEFAULT_SCHEMA):
        return predictors(TrainConfig(**config.model_dump(include=PREDICTOR_SETTINGS)), strategy, schema)

    return get_trainer, get_predictor


@pytest.fixture
def get_trainer(shared_models):
    return lambda **settings: shared_models[0](load_config("demo", settings), select_devices().strategy)


@pytest.fixture
def get_predictor(shared_models):
    return lambda **settings: shared_models[1](load_config("demo", settings), select_devices().strategy)


def patch_model_factories(shared_models, patch):
    patch.setattr("tfmel.training.cross_validator.create_trainer", shared_models[0])
    for module in ("training.cross_validator", "inference.fold_ensemble"):
        patch.setattr(f"tfmel.{module}.create_predictor", shared_models[1])


@pytest.fixture
def reuse_models(shared_models, monkeypatch):
    """Commands with one config share their steps, which saves seconds of tracing each. For 32 px only."""
    patch_model_factories(shared_models, monkeypatch)
