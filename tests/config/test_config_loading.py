"""Locating and parsing config files."""

import tracemalloc
from pathlib import Path

import pytest

import tfmel
from tfmel.cli import main
from tfmel.config.loading import load_config

ALIAS_EXPANSION = "a0: &a0 [x, x, x, x, x, x, x, x, x]\n" + "".join(
    f"a{level}: &a{level} [{', '.join([f'*a{level - 1}'] * 9)}]\n" for level in range(1, 7)
)
INVALID_CONFIGS = {
    "flow": "lr: " + "[" * 10**4 + "]" * 10**4,
    "block": "".join(" " * depth + "a:\n" for depth in range(600)),
    "aliases": ALIAS_EXPANSION + "size: *a6",
    "merges": "a: &a {x: 1}\nb: &b {<<: [*a, *a]}",
    "recursive": "&a {size: *a}",
    "date": "seed: 2020-13-45",
}


@pytest.mark.parametrize("name", INVALID_CONFIGS)
def test_load_config_rejects_nested_yaml_in_bounded_memory(name, tmp_path):
    (tmp_path / "config.yaml").write_text(INVALID_CONFIGS[name])
    tracemalloc.start()
    try:
        with pytest.raises(tfmel.UserError, match="not a valid YAML config") as raised:
            load_config(tmp_path / "config.yaml")
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes < 4 * 2**20 and len(str(raised.value).splitlines()) == 1


def test_load_config_accepts_scalar_aliases_and_lists(tmp_path):
    (path := tmp_path / "config.yaml").write_text(
        "lr: &lr 0.5\nfreeze_lr: *lr\nmetadata: true\nmetadata_extras: [file_size]"
    )
    assert (load_config(path).freeze_lr, load_config(path).metadata_extras) == (0.5, ("file_size",))


def test_load_config_limits_the_extends_chain(tmp_path):
    for index in range(40):
        (tmp_path / f"{index}.yaml").write_text(f"extends: {index + 1}.yaml")
    with pytest.raises(tfmel.UserError, match="more than 32 files"):
        load_config(tmp_path / "0.yaml")


def test_load_config_distinguishes_a_path_from_a_builtin_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(tfmel.UserError, match=r"No config '\./fast'"):
        load_config("./fast")
    Path("fast").write_text("extends: fast\nseed: 7")
    assert [load_config(source).seed for source in ("./fast", Path("fast"), "fast")] == [7, 7, 42]


@pytest.mark.parametrize("command", ["train", "tune", "preview", "tabular x"])
def test_command_reads_a_local_file_named_like_a_builtin_config(command, records, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("fast").write_text("local_key: 1")
    with pytest.raises(SystemExit):
        main([*command.split(), "--config", "./fast", *([] if "tabular" in command else ["--records", str(records)])])
    assert "local_key" in capsys.readouterr().err
