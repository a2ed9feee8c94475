"""Holds back the last transition of an agent that has left, since the env may still pay it."""

from typing import Any

import numpy as np

from paramserver.core.arrays import Columns, Rows, take
from workers.chunk_builder import ChunkBuilder
from workers.envs.batch import StepResult

# The arguments of `ChunkBuilder.add`.
_Rows = tuple[Columns, Columns, Columns, list[Any]]


class LastRows:
    """A held transition gets all later rewards, until its agent is back or the episode ends."""

    def __init__(self, envs: int, agents: int) -> None:
        self._agents, self._streams = agents, np.arange(envs * agents)
        self._held: dict[int, _Rows] = {}

    def add(
        self,
        chunk: ChunkBuilder,
        before: Columns,
        after: Columns,
        rows: Columns,
        step: StepResult,
        acting: Rows,
    ) -> None:
        """As `chunk.add`, for the transitions of one step. The streams `acting` act next."""
        for stream, reward in step.late_rewards:
            if stream in self._held:
                own = self._held[stream][2]
                own["reward"] = own["reward"] + reward
                own["terminated"] = np.ones(1, bool)  # The reward stands for all that follows.
        over, streams = {*step.ended, *step.failed}, self._streams[step.streams].tolist()
        back = set(self._streams[acting].tolist()) if self._held else ()
        for stream in list(self._held):
            if stream // self._agents in over or stream in back:
                chunk.add(*self._held.pop(stream))
        ends = zip(streams, step.terminated, step.truncated, strict=True)
        has_left = [any(flags) and stream // self._agents not in over for stream, *flags in ends]
        if not any(has_left):
            chunk.add(before, after, rows, step.info)
            return
        rows = {name: np.asarray(column) for name, column in rows.items()}

        def part(places: Any) -> _Rows:
            infos = [step.info[place] for place in places]
            return take(before, places), take(after, places), take(rows, places), infos

        chunk.add(*part(np.flatnonzero(np.logical_not(has_left))))
        for place in np.flatnonzero(has_left):
            self._held[streams[place]] = part(np.array([place]))
