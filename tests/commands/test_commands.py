"""The command line, the scripts and the configs."""

import itertools
import re

import pytest
from helpers import ROOT, read_scores, start_python, wait_for_output

import tfmel
from tfmel.cli import main
from tfmel.cli.choices import CONFIGS, MODELS
from tfmel.cli.common import cli
from tfmel.config.loading import BUILTIN_CONFIG_DIRECTORY, load_config
from tfmel.config.registries import BACKBONES


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("pack nowhere --out x", "No directory at nowhere"),
        ("pack . --out x", "No images"),
        ("pack {source} --out x --labels nowhere.csv", "No table at nowhere.csv"),
        ("pack {source} --out x --folds 1", "--folds must be from 2"),
        ("pack {source} --out x --size big", "--size"),
        ("train --records nowhere", "No records at nowhere"),
        ("train --records {source}", "tfmel pack"),
        ("train --records {records} --set epoch=3", "Did you mean 'epochs'"),
        ("train --records {records} --set epochs=none", "Bad setting epochs"),
        ("train --records {records} --set epochs", "KEY=VALUE"),
        ("train --records {records} --set model=efficientnet_b3", "Did you mean 'efficientnet-b3'"),
        ("train --records {records} --set weights=my.safetensors", "No weights file at my.safetensors"),
        ("train --records {records} --set model=tiny", "weights=none"),
        ("train --records {records} --config publish", "published-b0"),
        ("train --records {records} --fold 3", "are folds 0, 1, 2"),
        ("train --records {records} --time-limit 8", "8h30m"),
        ("train --records {records} --device tpu", "No TPU"),
        ("train --records {records} --num-processes 2", "--coordinator"),
        ("train --record x", "--records"),
        ("predict . {source} --out x.csv", "no trained fold"),
        ("runs .", "No runs"),
        ("pack {source} --out x --remove-hair wax", "blackhat or rpca"),
        ("train --records {records} --config tabular", "tfmel tabular"),
        ("tabular {records} --config fast", "config for images"),
        ("tabular {source}/test.csv", "no labelled rows"),
        ("tabular {records} --set tree=3", "Did you mean 'trees'"),
        ("blend a.csv b.csv", "No run or CSV at a.csv"),
        ("report .", "no trained fold"),
        ("export .", "no trained fold"),
        ("tune --records {records} --fold 0", "hold out"),
    ],
)
def test_main_prints_one_line_and_exits_2_on_user_error(line, expected, source, records, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    capsys.readouterr()
    with pytest.raises(SystemExit) as raised:
        main([word.format(source=source, records=records) for word in line.split()])
    error = capsys.readouterr().err
    assert raised.value.code == 2 and error.count("\n") == 1 and expected in error
    assert not list(tmp_path.iterdir())


def test_scripts_share_default_paths_and_print_no_warnings(source, tmp_path):
    pack_output = wait_for_output(
        start_python(
            ROOT / "tfrecords/create.py", source, "--size", 32, cwd=tmp_path, TFMEL_WORKING=tmp_path, PYTHONPATH=""
        )
    )
    flags = ("--fold", 1, "--config", "demo", "--set", "epochs=1")
    train_output = wait_for_output(
        start_python(ROOT / "run_gpu.py", *flags, cwd=tmp_path, TFMEL_WORKING=tmp_path, PYTHONPATH="")
    )
    assert pack_output.startswith("Packed 144") and pack_output.count("\n") == 1
    assert train_output.startswith("No GPU found. Using 1 x CPU")
    assert {line.split()[0] for line in train_output.splitlines()} == {
        "No",
        "Training",
        "Fold",
        "Images",
        "Out-of-fold",
        "Results:",
    }
    assert "Learning curves" in (tmp_path / "runs/demo/report.html").read_text()
    assert (tmp_path / "tfrecords/data/manifest.json").exists() and (tmp_path / "runs/demo/submission.csv").exists()


def test_help_and_runs_do_not_import_tensorflow(reference):
    program = "import sys; from tfmel.cli import main; main(['--help']); assert 'numpy' not in sys.modules;"
    program += "main(['runs', sys.argv[1]]); assert not {'tensorflow', 'keras'} & set(sys.modules)"
    assert "partial" in wait_for_output(start_python("-c", program, reference))


def test_doctor_returns_problems_with_hints(monkeypatch, capsys):
    monkeypatch.setattr("huggingface_hub.try_to_load_from_cache", lambda *_: None)
    monkeypatch.setattr("tfmel.utils.system.get_package_version", {"keras": "3.11.0"}.get)
    problems = tfmel.doctor()
    assert any("pip install 'keras>=3.13.2'" in text for text in problems)
    assert any("tfmel weights efficientnet-b2" in text for text in problems)
    assert "Using 1 x CPU" in capsys.readouterr().out


@pytest.mark.parametrize(
    "name", sorted(path.stem for path in BUILTIN_CONFIG_DIRECTORY.glob("*.yaml") if "tabular" not in path.stem)
)
def test_builtin_config_trains_and_predicts_at_small_scale(name, source, records, tmp_path, reuse_models):
    config = load_config(name)
    overrides = {"model": "tiny", "weights": "none", "size": 32, "batch_size": 16, "epochs": 2, "tta": 2}
    summary = tfmel.train(
        records, tmp_path, config=name, fold=0, freeze_epochs=min(1, config.freeze_epochs), **overrides
    )
    assert summary["folds_held"] == [0] and (tmp_path / "submission.csv").read_text().count("\n") == 22
    predicted = tfmel.predict(tmp_path, source / "jpeg/test").set_index("image_name").target
    assert (predicted - read_scores(tmp_path / "submission.csv")).abs().max(skipna=False) < 1e-6


def test_load_config_extends_a_file_and_resets_weights_with_the_model(tmp_path):
    (tmp_path / "base.yaml").write_text(load_config("published-b0").to_yaml())
    (tmp_path / "child.yaml").write_text("extends: base.yaml\nlr: 3e-4\nmodel: resnet18\n")
    config = load_config(tmp_path / "child.yaml", {"positive_share": "none"})
    assert (config.lr, config.batch_size, config.positive_share) == (3e-4, 32, None)
    assert config.weights == "timm/resnet18.a1_in1k"
    (tmp_path / "base.yaml").write_text("extends: child.yaml")
    with pytest.raises(tfmel.UserError, match="extends itself"):
        load_config(tmp_path / "child.yaml")


def test_help_lists_every_config_and_model_and_gives_each_command_an_example(capsys):
    def expand_braces(pattern):
        parts = (part.split(",") for part in re.split("[{}]", pattern))
        return set(map("".join, itertools.product(*parts)))

    assert set().union(*map(expand_braces, CONFIGS)) == {path.stem for path in BUILTIN_CONFIG_DIRECTORY.glob("*.yaml")}
    assert BACKBONES.has_builtins and set().union(*map(expand_braces, MODELS)) == BACKBONES.builtin_names
    for arguments in (["--help"], ["train", "--help"]):
        main(arguments)
        assert set(capsys.readouterr().out.split()) >= {*CONFIGS, *MODELS}
    for name in cli.commands:
        main([name, "--help"])
        assert f"tfmel {name}" in capsys.readouterr().out.partition("Example:")[2]
