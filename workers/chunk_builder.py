"""Gathers steps until they leave as one chunk."""

from typing import Any

import numpy as np

from paramserver.core.arrays import Columns, concatenate
from paramserver.core.comm.messages import ROW, Chunk, info_names
from paramserver.core.formats import codec
from workers.envs import infos
from workers.envs.batch import Episode

# Keys are reported so that a misspelt `log_info` can be pointed out.
_MOST_KEYS = 100
# Success is -1 where the env does not say. `returns` has each agent's, and `total` their mean.
# `info` has the `info_names`, or NaN. `shortfall` is 0 without a controller.
_EPISODE = {
    "env": np.int32,
    "total": np.float64,
    "length": np.int64,
    "success": np.int8,
    "returns": np.float64,
    "info": np.float64,
    "shortfall": np.float64,
}
# In the column `env`, for rows that are not to be learnt from.
DROPPED = -1


class ChunkBuilder:
    def __init__(
        self, keep_info: bool = False, log_info: tuple[str, ...] = (), costs: tuple[str, ...] = ()
    ) -> None:
        self._keep_info, self._log_info, self._cost_keys = keep_info, log_info, costs
        self._info_names = info_names(log_info)
        self._known_keys: set[Any] = set()
        self._clear()

    def _clear(self) -> None:
        # The envs' steps so far.
        self.steps = 0
        self._parts: list[tuple[Columns, Columns, dict[str, Any]]] = []
        self._episodes: list[tuple[Any, ...]] = []
        self._infos: list[bytes] = []
        self._costs: dict[str, list[float]] = {key: [] for key in self._cost_keys}
        self._new_keys: list[str] = []
        self._sums: dict[str, list[float]] = {}

    def add(self, before: Columns, after: Columns, others: dict[str, Any], info: Any) -> None:
        """Transitions, with an info for each if those are read."""
        self._parts.append((before, after, others))
        if self._keep_info or self._log_info:
            for stream, one in zip(others["env"], info, strict=True):
                if stream != DROPPED:
                    self._read(one)

    def add_episode(
        self, env: int, episode: Episode, info: dict[str, float], shortfall: float
    ) -> None:
        success = -1 if episode.success is None else episode.success
        values = [info.get(name, np.nan) for name in self._info_names]
        self._episodes.append(
            (env, episode.total, episode.length, success, episode.returns, values, shortfall)
        )

    def _read(self, info: dict[str, Any]) -> None:
        if self._keep_info:
            self._infos.append(codec.encode(infos.plain(info)))
        if self._log_info and len(self._known_keys) < _MOST_KEYS and info.keys() - self._known_keys:
            self._new_keys += map(str, info.keys() - self._known_keys)
            self._known_keys.update(info)
        for key, costs in self._costs.items():
            costs.append(info.get(key) or 0.0)
        for name in self._log_info:
            if (value := infos.number(info.get(name))) is not None:
                total, count = self._sums.get(name, (0.0, 0.0))
                self._sums[name] = [total + value, count + 1]

    def take(self, version: int, oldest: int, seconds: float) -> Chunk:
        befores, afters, others = zip(*self._parts, strict=True)
        rows = concatenate(befores) | _joined(others)
        rows |= {f"next_{name}": column for name, column in concatenate(afters).items()}
        if not (kept := rows["env"] != DROPPED).all():
            rows = {name: column[kept] for name, column in rows.items()}
        if self._keep_info:
            rows["info"] = codec.blobs(self._infos)
        rows |= {f"cost/{key}": np.array(costs, np.float32) for key, costs in self._costs.items()}
        columns = zip(_EPISODE.items(), zip(*self._episodes, strict=True), strict=False)
        episodes = {name: np.array(values, dtype) for (name, dtype), values in columns}
        counts = self.steps, version, oldest, seconds
        chunk = Chunk(rows, episodes, *counts, self._sums, self._new_keys)
        self._clear()
        return chunk


def _joined(parts: tuple[dict[str, Any], ...]) -> Columns:
    return {
        name: np.concatenate([part[name] for part in parts], dtype=ROW.get(name), casting="unsafe")
        for name in parts[0]
    }
