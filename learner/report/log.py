"""The run's one log: `metrics.jsonl`, and the same records for TensorBoard."""

import json
import math
import os
from pathlib import Path
from typing import Any

from learner.report import tensorboard
from paramserver.core.formats import files
from paramserver.core.formats.files import METRICS
from paramserver.core.formats.migrations import VERSIONS

_EVENTS = "events"


def strict_json(value: Any, **options: Any) -> bytes:
    return json.dumps(_finite(value), allow_nan=False, **options).encode() + b"\n"


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value


class Log:
    def __init__(self, folder: Path, size: int, resumed_at: int | None) -> None:
        """Whatever came after the checkpoint, at which the log had this `size`, is cut off."""
        paths = {METRICS: folder / METRICS, _EVENTS: tensorboard.new_file(folder)}
        # A copy by hard links shares the file with its original.
        if (log := paths[METRICS]).exists() and log.stat().st_nlink > 1:
            files.replace(log, log.read_bytes())
        self._files = {name: path.open("ab", buffering=0) for name, path in paths.items()}
        self.was_cut = self._files[METRICS].tell() < size
        if self.was_cut:  # It may end inside a record.
            size = paths[METRICS].read_bytes().rfind(b"\n") + 1
        self.sizes = {METRICS: self._files[METRICS].truncate(size), _EVENTS: 0}
        self._append(_EVENTS, tensorboard.header(resumed_at))

    def write(self, record: dict[str, Any]) -> None:
        record = {**record, "format_version": VERSIONS["metrics"]}
        self._append(METRICS, strict_json(record))
        self._append(_EVENTS, tensorboard.event(record))

    def _append(self, name: str, data: bytes) -> None:
        file, left = self._files[name], data
        try:
            while left:
                left = left[file.write(left) :]
        except OSError as error:
            file.truncate(self.sizes[name])
            raise OSError(error.errno, error.strerror, str(file.name)) from None
        self.sizes[name] += len(data)

    def sync(self) -> None:
        for file in self._files.values():
            os.fsync(file.fileno())

    def close(self) -> None:
        for file in self._files.values():
            file.close()
