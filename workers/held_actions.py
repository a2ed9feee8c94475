"""Random actions that are held for many steps (Dabney et al., 2021), in some early episodes.

Noise that is drawn anew at each step averages out, and never carries a car up a hill. Where the
reward itself shows the way, held actions only fill the replay with states that no policy will see.
"""

from dataclasses import dataclass, field

import numpy as np

from paramserver.core.arrays import Array, Rows
from paramserver.core.config.declarations import HELD_SHARE
from paramserver.core.config.phases import HELD_UNTIL
from paramserver.core.spaces.actions import ActionLayout

# Lengths are log-uniform up to this many steps.
_LONGEST = 100
# A reward that only prices the action has one value for each hold. A dense one has this many more.
_DENSE = 5


@dataclass
class _Episode:
    """It follows from its seed alone, so that a resumed run can replay it."""

    rng: np.random.Generator
    # It holds actions while this is below the share.
    rank: float
    draws: Array
    left: int = 0
    holds: int = 0
    rewards: set[float] = field(default_factory=set)


class HeldActions:
    def __init__(
        self, actions: ActionLayout, share: float | str, streams: int, until: float = HELD_UNTIL
    ) -> None:
        """The `share` of episodes that hold actions falls to 0 at the run's progress `until`."""
        self._until = until
        self._streams, self._only_if_sparse = np.arange(streams), share == "auto"
        share = HELD_SHARE if isinstance(share, str) else share
        self._actions, self._first_share, self._share = actions, share, share
        self._episodes: dict[int, _Episode] = {}

    def set_progress(self, progress: float) -> None:
        self._share = self._first_share * max(1 - progress / self._until, 0)

    def begin_episode(self, row: int, seed: int) -> None:
        self._episodes.pop(row, None)
        if (rank := seed % 1000 / 1000) < self._first_share:
            self._episodes[row] = _Episode(np.random.default_rng(seed), rank, np.zeros(0))

    def observe(self, streams: Rows, rewards: Array) -> None:
        """With `auto`, an episode stops holding once its rewards prove dense."""
        if not (self._only_if_sparse and self._episodes):
            return
        for row, reward in zip(self._streams[streams].tolist(), rewards, strict=True):
            if episode := self._episodes.get(row):
                episode.rewards.add(float(reward))
                if len(episode.rewards) >= episode.holds + _DENSE:
                    del self._episodes[row]

    def apply(self, rows: Rows, actions: Array, mask: Array | None) -> None:
        """Overwrites those `actions`, of the streams `rows`, that are held. Call it for each."""
        for place, row in enumerate(self._streams[rows].tolist() if self._episodes else ()):
            if (episode := self._episodes.get(row)) is None:
                continue
            if episode.left == 0:
                episode.holds += 1
                episode.left = int(_LONGEST ** episode.rng.random())
                episode.draws = episode.rng.uniform(-1, 1, (1, self._actions.width))
            episode.left -= 1
            if episode.rank < self._share:
                allowed = None if mask is None else mask[place]
                actions[place] = self._actions.decode(episode.draws, allowed)
