"""A run's limits: it follows their costs, and says what each takes off the reward."""

import copy

import numpy as np

from learner.replay.multipliers import Multiplier
from paramserver.core import limits
from paramserver.core.arrays import Array
from paramserver.core.comm.messages import Chunk, info_names
from paramserver.core.config.declarations import Settings
from paramserver.core.score import Score


class Penalties:
    def __init__(self, settings: Settings, saved: dict[str, Multiplier]) -> None:
        self._limits, self._names = settings.limits or {}, info_names(settings.info_keys)
        self.multipliers = {key: copy.copy(saved.get(key, Multiplier())) for key in self._limits}

    def stored(self, chunk: Chunk, steps: int, progress: float) -> None:
        """`steps` and `progress` include the chunk's."""
        for key, multiplier in self.multipliers.items():
            budget = steps / max(progress, 1e-9)
            multiplier.observe(chunk.rows["reward"], chunk.rows[f"cost/{key}"])
            if chunk.episodes:
                sums: Array = chunk.episodes["info"][:, self._names.index(f"{key}/sum")]
                multiplier.add_episodes(np.nan_to_num(sums).tolist(), steps, budget)
            multiplier.move(self._limits[key], chunk.steps / budget)

    def evaluated(self, score: Score) -> dict[str, float]:
        """Takes a new policy's score on the shared episodes, and returns its cautious costs."""
        return {
            key: multiplier.evaluated(limits.costs(score, key), self._limits[key])
            for key, multiplier in self.multipliers.items()
        }

    def record(self) -> dict[str, float | None]:
        """For the log."""
        record: dict[str, float | None] = {}
        for key, one in self.multipliers.items():
            record |= {f"cost/{key}": one.cost, f"limit/{key}": self._limits[key]}
            record[f"multiplier/{key}"] = one.value
        return record

    def save(self) -> dict[str, Multiplier]:
        return copy.deepcopy(self.multipliers)
