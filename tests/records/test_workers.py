"""Preparing images in worker processes."""

import os
import subprocess
from pathlib import Path

import pytest
from helpers import generate_image

import tfmel
from tfmel.records.staging import stage_images
from tfmel.records.workers import start_workers


@pytest.fixture
def processes(monkeypatch):
    """Make `stage_images` use two worker processes for any count, and collect them."""
    started, popen = [], subprocess.Popen

    def start_process(*arguments, **options):
        started.append(popen(*arguments, **options))
        return started[-1]

    monkeypatch.setattr("tfmel.records.staging.MIN_COUNT_FOR_PROCESSES", 1)
    monkeypatch.setattr("tfmel.records.staging.count_cores", lambda: 2)
    monkeypatch.setattr("tfmel.records.workers.subprocess.Popen", start_process)
    return started


def test_pack_writes_the_same_files_with_processes_as_with_threads(source, records, tmp_path, processes):
    tfmel.pack(source, tmp_path, size=32, folds=3)
    assert (tmp_path / "manifest.json").read_text() == (records / "manifest.json").read_text()
    assert len(processes) == 2 and all(process.returncode is not None for process in processes)


def test_stage_images_reports_worker_error_at_its_index(tmp_path, processes):
    generate_image(0).save(path := tmp_path / "a.jpg")
    result = stage_images([path, b"text", path.read_bytes()].__getitem__, 3, 32, tmp_path / "staged", "blackhat")
    assert result.errors == {1: "not a JPEG, PNG, TIFF, WebP, BMP, GIF, AVIF, HEIC or DICOM image"}
    assert result.locations.read(0) == result.locations.read(2) != b"" and processes


def test_worker_propagates_exception_and_reports_exit(tmp_path, processes):
    generate_image(0).save(path := tmp_path / "a.jpg")
    with start_workers(1) as preprocess_chunk:
        with pytest.raises(KeyError, match="razor"):
            preprocess_chunk([path], 32, "razor")
        processes[0].kill()
        with pytest.raises(tfmel.UserError, match="worker process exited with status"):
            preprocess_chunk([path], 32, None)


def test_worker_exits_when_parent_closes_pipe(processes):
    with start_workers(1), Path(os.devnull).open("wb") as null:
        os.dup2(null.fileno(), processes[0].stdin.fileno())
        assert processes[0].wait(timeout=60) == 0
