"""`jax_only_job.py SOURCE DIRECTORY SETTINGS_JSON` runs the whole job without TensorFlow, and writes counts.json."""

import json
import sys
from collections import Counter
from itertools import count
from pathlib import Path

sys.modules["tensorflow"] = None

import jax  # noqa: E402

import tfmel  # noqa: E402
from tfmel.pipeline import decoding  # noqa: E402
from tfmel.utils.interruption import StopController  # noqa: E402
from tfmel.utils.jax_program import Program  # noqa: E402

source, directory, settings = Path(sys.argv[1]), Path(sys.argv[2]), json.loads(sys.argv[3])
counts = {name: Counter() for name in ("compilations", "dispatches", "calls")}


def count_calls(owner, name, counter, get_key):
    original = getattr(owner, name)

    def wrapper(*arguments, **keywords):
        counter[get_key(*arguments)] += 1
        return original(*arguments, **keywords)

    setattr(owner, name, wrapper)


def count_compilation(event, _, fun_name="", **__):
    if event.endswith("backend_compile_duration"):
        counts["compilations"][fun_name] += 1


jax.monitoring.register_event_duration_secs_listener(count_compilation)
count_calls(Program, "__call__", counts["dispatches"], lambda program, *_: program.jitted.__name__)
count_calls(decoding, "decode_image", counts["calls"], lambda *_: "decode_image")
count_calls(jax, "device_get", counts["calls"], lambda *_: "device_get")

records = tfmel.pack(source, directory / "records", size=32, folds=3)
options = {"config": "demo", "fold": [0, 1], "set": settings}
tfmel.train(records, directory / "run", **options)
(directory / "counts.json").write_text(json.dumps(counts))
tfmel.predict(directory / "run", source / "jpeg/test", directory / "predicted.csv", backend="jax")
tfmel.report(directory / "run")

# Stop in the middle of the second epoch, and resume with the streaming pipeline.
options["fold"], polls = 0, count()
StopController.is_stop_requested = lambda _: next(polls) >= 4
tfmel.train(records, directory / "stopped", **options)
StopController.is_stop_requested = lambda _: False
tfmel.train(records, directory / "resumed", resume_from=directory / "stopped", resident=False, **options)
