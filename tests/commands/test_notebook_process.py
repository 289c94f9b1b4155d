"""Several commands in one process, as in a notebook."""

import json
import logging
import os
import sys
import time

import pytest
from helpers import ROOT, start_python, wait_for_output

import tfmel
from tfmel.models.diagnostics import check_backend
from tfmel.utils import system
from tfmel.utils.files import to_paths
from tfmel.utils.interruption import compute_remaining_seconds
from tfmel.utils.subprocesses import SubprocessCrashError, call_in_subprocess

NOTEBOOK_PROGRAM = """
import sys
import tfmel
records, run = sys.argv[1:]
tfmel.doctor()
assert not {"keras", "tensorflow", "jax"} & set(sys.modules)
tfmel.train(records, run, config="demo", fold=0, epochs=1, batch_size=16, augment="none", tta=1, backend="jax")
assert tfmel.export(run, format="keras")["keras"] < 1e-4
assert len(tfmel.predict(run, records)) == 21
tfmel.doctor()
"""


def test_doctor_and_export_leave_the_backend_to_train(records, tmp_path):
    pytest.importorskip("jax")
    output = wait_for_output(start_python("-c", NOTEBOOK_PROGRAM, records, tmp_path))
    first, last = (line for line in output.splitlines() if line.startswith("Backend:"))
    assert "backend tensorflow" in first and "backend jax" in last
    assert "model.keras: within" in output and (tmp_path / "export/model.keras").exists()


def test_export_uses_a_subprocess_when_tensorflow_may_hold_a_gpu(reference, tmp_path, monkeypatch):
    monkeypatch.setattr("tfmel.exporters.export_run.get_active_backend", lambda: "tensorflow")
    monkeypatch.setattr(system, "has_nvidia_driver", lambda: True)
    monkeypatch.setattr("tfmel.exporters.export_run.select_devices", None)  # fails if this process chooses devices
    assert tfmel.export(reference, tmp_path, format="keras", fold=1)["keras"] < 1e-5


def test_call_in_subprocess_forwards_results_output_and_errors(capsys):
    assert call_in_subprocess(os.getenv, "EXAMPLE", environment={"EXAMPLE": "1"}) == "1"
    call_in_subprocess(print, "hello")
    assert capsys.readouterr().out == "hello\n"
    with pytest.raises(tfmel.UserError, match="is a URL"):
        call_in_subprocess(to_paths, "gs://bucket")
    with pytest.raises(SubprocessCrashError, match=r"(?s)status 1.*ValueError"):
        call_in_subprocess(int, "text")


def test_doctor_reports_a_backend_that_fails_to_import(tmp_path, monkeypatch):
    (tmp_path / "tensorflow.py").write_text("raise ImportError('undefined symbol')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr("tfmel.models.diagnostics.get_active_backend", lambda: None)
    (problem,) = check_backend()
    assert "ImportError: undefined symbol" in problem


@pytest.fixture
def without_device_probe(monkeypatch):
    monkeypatch.setattr("tfmel.commands.doctor.check_backend", list)


@pytest.mark.parametrize(("version", "expected"), [("1.26.4", "numpy>=2.0.2"), ("2.0.2", None), ("2.6.0", "numpy<2.6")])
def test_doctor_checks_the_numpy_range(version, expected, without_device_probe, monkeypatch):
    monkeypatch.setattr(system, "get_package_version", {"numpy": version}.get)
    fixes = [problem.split("'")[1] for problem in tfmel.doctor() if "numpy" in problem]
    assert fixes == ([expected] if expected else [])


def test_doctor_reports_tensorflow_as_optional_with_jax(without_device_probe, monkeypatch, capsys):
    monkeypatch.setattr("tfmel.models.diagnostics.find_spec", lambda name: name != "tensorflow")
    assert not [problem for problem in tfmel.doctor() if "tensorflow" in problem.lower()]
    assert "Optional: for the TensorFlow backend, augment_on=host and export" in capsys.readouterr().out


@pytest.mark.parametrize(("name", "limit_hours"), [("kaggle-tpu", 8.5), ("kaggle-gpu", 11.5), ("colab", 11.5)])
def test_notebook_time_limit_includes_packing(name, limit_hours, tmp_path, monkeypatch):
    clock, time_limits = [1000.0], []

    def pack(**_):
        clock[0] += 3600

    monkeypatch.chdir(ROOT)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setenv("TFMEL_WORKING", str(tmp_path))
    monkeypatch.setattr(time, "monotonic", lambda: clock[0])
    monkeypatch.setitem(vars(tfmel), "doctor", list)
    monkeypatch.setitem(vars(tfmel), "pack", pack)
    monkeypatch.setitem(vars(tfmel), "train", lambda *_, time_limit, **__: time_limits.append(time_limit))
    cells, namespace = json.loads((ROOT / f"notebooks/{name}.ipynb").read_text())["cells"], {}
    for cell in cells[:-1]:  # the last one displays the report
        if cell["cell_type"] == "code":
            exec("".join(cell["source"]), namespace)
    assert time_limits == [(limit_hours - 1) * 3600]


def test_compute_remaining_seconds_handles_no_limit_and_an_expired_one():
    assert compute_remaining_seconds(None, 0) is None
    assert compute_remaining_seconds("1s", time.monotonic() - 5) == 0


def test_logger_silences_and_captures_messages(records, tmp_path, caplog, capsys):
    logger = logging.getLogger("tfmel")
    logger.addHandler(caplog.handler)
    try:
        capsys.readouterr()
        tfmel.tabular(records, tmp_path, trees=2)
        assert caplog.messages and capsys.readouterr().out.splitlines() == list(dict.fromkeys(caplog.messages))
    finally:
        logger.removeHandler(caplog.handler)
    with caplog.at_level("WARNING", "tfmel"):
        tfmel.runs(tmp_path)
    assert capsys.readouterr() == ("", "")
