"""Where each env stands, so that a resumed run neither repeats an episode's seed nor loses one."""

import numpy as np

from paramserver.core.arrays import Columns
from paramserver.core.comm.messages import OpenEpisode
from paramserver.core.spaces import observations
from paramserver.core.spaces.observations import ObservationLayout

# An exact run remembers the actions of an open episode up to this length.
MAX_REPLAYED = 100_000


class OpenEpisodes:
    """`clock` counts each env's steps in an exact run."""

    def __init__(
        self,
        envs: int,
        layout: ObservationLayout,
        deterministic: bool,
        saved: list[OpenEpisode],
        agents: int = 0,
    ) -> None:
        """The rows of several `agents` lack the actions that are still open, so none replays."""
        self._layout, self._streams = layout, agents or 1
        self._exact = exact = deterministic and not agents
        replayable = exact and len(saved) >= envs and all(e.at is not None for e in saved[:envs])
        replayable = replayable and all(episode.at is None for episode in saved[envs:])
        self._open = [episode if replayable else closed(episode) for episode in saved]
        self._open += [OpenEpisode(0)] * (envs - len(saved))
        self._next = np.array([closed(episode).number for episode in self._open])
        self._envs = envs
        self.clock = max((e.at + _length(e) for e in self._open if e.at is not None), default=0)
        self.inexact = deterministic and bool(self._next.any()) and not replayable

    def add(self, rows: Columns) -> None:
        np.maximum.at(self._next, rows["env"] // self._streams, rows["episode"].astype(int) + 1)
        if self._exact:
            quota = len(rows["env"]) // self._envs
            self.clock += quota
            for env in range(self._envs):
                self._open[env] = self._after(self._open[env], rows, (env + 1) * quota, quota)

    def _after(self, before: OpenEpisode, rows: Columns, end: int, quota: int) -> OpenEpisode:
        last = end - 1
        number, length = int(rows["episode"][last]), int(rows["step"][last]) + 1
        if rows["terminated"][last] or rows["truncated"][last]:
            return OpenEpisode(number + 1, self.clock)
        if length > MAX_REPLAYED:
            return OpenEpisode(number + 1)
        actions = rows["action"][end - min(length, quota) : end]
        if length > quota and before.actions is not None:
            actions = np.concatenate([before.actions, actions])
        checksum = observations.checksum(self._layout, rows, last, "next_")
        carry = rows["next_carry"][last].copy() if "next_carry" in rows else None
        return OpenEpisode(number, self.clock - length, actions.copy(), checksum, carry)

    def current(self) -> list[OpenEpisode]:
        return list(self._open) if self._exact else [OpenEpisode(n) for n in self._next.tolist()]


def _length(episode: OpenEpisode) -> int:
    return 0 if episode.actions is None else len(episode.actions)


def closed(episode: OpenEpisode) -> OpenEpisode:
    return OpenEpisode(episode.number + bool(_length(episode)))
