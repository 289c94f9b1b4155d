"""TensorBoard logs, with one file per epoch so that a resumed run neither repeats nor loses an event."""

import io
import time
from pathlib import Path
from typing import Any

from tfmel.utils.files import write_bytes

SCALARS = ("loss", "val_auc", "lr")


def write_missing_events(directory: Path, history: list[dict[str, Any]]) -> None:
    """Write an event file in `directory` for each row of `history` that has none."""
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.summary.writer.record_writer import RecordWriter

    for row in history:
        path = directory / f"events.out.tfevents.{row['epoch']:05d}.tfmel"
        if not path.exists():
            event, content = Event(wall_time=time.time(), step=row["epoch"]), io.BytesIO()
            for tag in SCALARS:
                if row[tag] is not None:
                    event.summary.value.add(tag=tag, simple_value=row[tag])
            RecordWriter(content).write(event.SerializeToString())
            write_bytes(path, content.getvalue())
