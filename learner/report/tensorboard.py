"""Records as TensorBoard events. The log owns the file, since a resumed run cuts it back."""

import struct
import time
from typing import Any

from tensorboardX.proto.event_pb2 import Event
from tensorboardX.record_writer import masked_crc32c

FILE = "events.out.tfevents.paramserver"


def header() -> bytes:
    return _framed(Event(wall_time=time.time(), file_version="brain.Event:2"))


def event(record: dict[str, Any]) -> bytes:
    message = Event(wall_time=time.time(), step=record["env_steps"])
    for name, value in record.items():
        if isinstance(value, int | float) and name not in ("env_steps", "format_version"):
            tag = name if "/" in name else f"{record['kind']}/{name}"
            message.summary.value.add(tag=tag, simple_value=value)
    return _framed(message)


def _framed(message: Any) -> bytes:
    data = message.SerializeToString()
    parts = struct.pack("<Q", len(data)), data
    return b"".join(part + struct.pack("<I", masked_crc32c(part)) for part in parts)
