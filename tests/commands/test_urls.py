"""A URL in place of a path is refused before anything is read or written."""

from pathlib import Path

import pytest

import tfmel
from tfmel.cli import main
from tfmel.utils.files import to_paths


@pytest.mark.parametrize(
    "line",
    [
        "train --records {records} --config demo --out gs://bucket/run",
        "train --records gs://bucket/run --config demo",
        "train --records {records} --config demo --resume-from gs://bucket/run",
        "pack {source} --out gs://bucket/run",
        "demo --out gs://bucket/run",
        "tabular {records} --out gs://bucket/run",
        "preview {records} --out gs://bucket/run",
        "weights --out gs://bucket/run",
        "export gs://bucket/run",
    ],
)
def test_commands_refuse_urls(line, source, records, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    capsys.readouterr()
    with pytest.raises(SystemExit) as raised:
        main(line.format(source=source, records=records).split())
    error = capsys.readouterr().err
    assert raised.value.code == 2 and error.count("\n") == 1
    assert "gs://bucket/run is a URL" in error and "local directory" in error
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("url", ["s3://bucket/run", Path("gs://bucket/run"), "https://host.invalid/a", "file:///a"])
def test_to_paths_refuses_any_scheme(url):
    with pytest.raises(tfmel.UserError, match="is a URL"):
        to_paths(["local", url])


def test_to_paths_accepts_colons_in_local_paths():
    paths = ["runs/12:30/a", "/data/gs:/a", "lr:0.1"]
    assert to_paths(paths) == list(map(Path, paths))


def test_default_output_directory_refuses_a_url(source, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TFMEL_WORKING", "gs://bucket")
    with pytest.raises(tfmel.UserError, match="gs://bucket is a URL"):
        tfmel.pack(source)
