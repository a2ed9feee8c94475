"""Records as TensorBoard events. A file that is being watched must never shrink."""

import io
import time
from pathlib import Path
from typing import Any

# Not tensorboardX, which imports PyTorch wherever that is installed. That takes seconds.
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.summary.writer.record_writer import RecordWriter

_FILE = "events.out.tfevents.paramserver"


def new_file(folder: Path) -> Path:
    """Each job has its own. TensorBoard reads them in the order of their names."""
    taken = [path.suffix[1:] for path in folder.glob(f"{_FILE}*")]
    number = max((int(text) for text in taken if text.isdecimal()), default=1) + 1
    return folder / (f"{_FILE}.{number:06d}" if taken else _FILE)


def header(resumed_at: int | None) -> bytes:
    """In a resumed run, it tells TensorBoard to drop what earlier jobs logged past that step."""
    events = [Event(wall_time=time.time(), file_version="brain.Event:2")]
    if resumed_at is not None:
        start = SessionLog(status=SessionLog.START)
        # TensorBoard takes the first start that it sees for the run's own.
        events += [Event(wall_time=time.time(), step=resumed_at + 1, session_log=start)] * 2
    return b"".join(map(_framed, events))


def event(record: dict[str, Any]) -> bytes:
    message = Event(wall_time=time.time(), step=record["env_steps"])
    for name, value in record.items():
        if isinstance(value, int | float) and name not in ("env_steps", "format_version"):
            tag = name if "/" in name else f"{record['kind']}/{name}"
            message.summary.value.add(tag=tag.encode(errors="replace"), simple_value=value)
    return _framed(message)


def _framed(message: Any) -> bytes:
    framed = io.BytesIO()
    RecordWriter(framed).write(message.SerializeToString())
    return framed.getvalue()
