"""The run's one log: `metrics.jsonl`, and the same records for TensorBoard."""

import json
import math
import os
from pathlib import Path
from typing import Any

from learner.report import tensorboard
from paramserver.core.formats.files import METRICS
from paramserver.core.formats.migrations import VERSIONS


def strict_json(value: Any, **options: Any) -> bytes:
    return json.dumps(_finite(value), allow_nan=False, **options).encode() + b"\n"


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value


class Log:
    def __init__(self, folder: Path, sizes: dict[str, int]) -> None:
        """Whatever came after the checkpoint that holds `sizes` is cut off."""
        names = (METRICS, tensorboard.FILE)
        self._files = {name: (folder / name).open("ab", buffering=0) for name in names}
        self.sizes: dict[str, int] = {}
        for name, file in self._files.items():
            size = sizes.get(name, 0)
            if file.tell() < size:  # It was deleted or cut short, and may end inside a record.
                size = (folder / name).read_bytes().rfind(b"\n") + 1 if name == METRICS else 0
            self.sizes[name] = file.truncate(size)
        if not self.sizes[tensorboard.FILE]:
            self._append(tensorboard.FILE, tensorboard.header())

    def write(self, record: dict[str, Any]) -> None:
        record = {**record, "format_version": VERSIONS["metrics"]}
        self._append(METRICS, strict_json(record))
        self._append(tensorboard.FILE, tensorboard.event(record))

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
