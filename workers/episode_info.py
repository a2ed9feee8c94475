"""Each episode's sum and last value of the keys in `log_info`."""

import statistics
from collections import defaultdict

import numpy as np

from paramserver.core.arrays import Array
from workers.envs import infos
from workers.envs.batch import EnvBatch, StepResult


class EpisodeInfo:
    def __init__(self, envs: EnvBatch, keys: tuple[str, ...]) -> None:
        self._keys, self._agents = keys, envs.description.streams_per_env
        self._streams = np.arange(envs.size * self._agents)
        self._totals: dict[int, dict[str, float]] = defaultdict(dict)

    def add(self, result: StepResult) -> None:
        if not self._keys:
            return
        for stream, info in zip(self._streams[result.streams].tolist(), result.info, strict=True):
            totals = self._totals[stream]
            for key in self._keys:
                if (value := infos.number(info.get(key))) is not None:
                    totals[f"{key}/sum"] = totals.get(f"{key}/sum", 0.0) + value
                    totals[f"{key}/last"] = value

    def pop(self, env: int, scored: Array | None = None) -> dict[str, float]:
        """Ends the env's episode. As with returns, it gives the mean over the `scored` agents."""
        found = defaultdict(list)
        for place in range(self._agents if self._keys else 0):
            totals = self._totals.pop(env * self._agents + place, {})
            for name, value in totals.items() if scored is None or scored[place] else ():
                found[name].append(value)
        return {name: statistics.fmean(values) for name, values in found.items()}
