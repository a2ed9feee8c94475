"""Gathers steps until they leave as one chunk."""

from typing import Any

import numpy as np

from paramserver.core.arrays import Array, Columns
from paramserver.core.comm.messages import ROW, Chunk
from paramserver.core.formats import codec
from workers.envs import infos

# Keys are reported so that a misspelt `log_info` can be pointed out.
_MOST_KEYS = 100
# Success is -1 where the env does not say.
_EPISODE = {"env": np.int32, "total": np.float64, "length": np.int64, "success": np.int8}


class ChunkBuilder:
    def __init__(self, keep_info: bool = False, log_info: tuple[str, ...] = ()) -> None:
        self.reads_info = keep_info or bool(log_info)
        self._keep_info, self._log_info = keep_info, log_info
        self._known_keys: set[Any] = set()
        self._clear()

    def _clear(self) -> None:
        self.steps: list[tuple[Columns, Array, Columns]] = []
        self.rows: list[tuple[float, bool, bool, int, int, int]] = []
        self.episodes: list[tuple[int, float, int, int]] = []
        self._infos: list[bytes] = []
        self._new_keys: list[str] = []
        self._sums: dict[str, list[float]] = {}

    def read(self, info: dict[str, Any]) -> None:
        if self._keep_info:
            self._infos.append(codec.encode(infos.plain(info)))
        if self._log_info and len(self._known_keys) < _MOST_KEYS and info.keys() - self._known_keys:
            self._new_keys += map(str, info.keys() - self._known_keys)
            self._known_keys.update(info)
        for name in self._log_info:
            if (value := infos.number(info.get(name))) is not None:
                total, count = self._sums.get(name, (0.0, 0.0))
                self._sums[name] = [total + value, count + 1]

    def take(self, version: int, oldest: int, seconds: float) -> Chunk:
        befores, actions, afters = zip(*self.steps, strict=True)
        rows = _columns(self.rows, ROW)
        rows["action"] = np.concatenate(actions)
        for name in befores[0]:
            rows[name] = np.concatenate([before[name] for before in befores])
            rows[f"next_{name}"] = np.concatenate([after[name] for after in afters])
        if self._keep_info:
            rows["info"] = codec.blobs(self._infos)
        episodes = _columns(self.episodes, _EPISODE) if self.episodes else {}
        chunk = Chunk(rows, episodes, version, oldest, seconds, self._sums, self._new_keys)
        self._clear()
        return chunk


def _columns(rows: list[Any], dtypes: dict[str, Any]) -> Columns:
    columns = zip(dtypes.items(), zip(*rows, strict=True), strict=True)
    return {name: np.array(values, dtype) for (name, dtype), values in columns}
