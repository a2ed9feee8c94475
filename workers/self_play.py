"""Gives the other side of each game to the current policy, or to one from the pool."""

from collections.abc import Callable

import numpy as np

from paramserver.core.arrays import Array, Params
from workers.exploration import Exploration
from workers.players import Players

# In this share of the games the current policy plays itself, and both sides' transitions count.
_AGAINST_ITSELF = 0.5


class SelfPlay:
    """Player 0 is the current policy. `add_player` appends another, and returns its choices."""

    def __init__(
        self, players: Players, sides: list[int], add_player: Callable[[], Exploration]
    ) -> None:
        self._players, self._sides, self._add_player = players, np.array(sides), add_player
        self._pool: dict[int, tuple[int, Exploration]] = {}

    def use(self, place: int, weights: Params) -> None:
        if place not in self._pool:
            self._pool[place] = len(self._players.each), self._add_player()
        self._pool[place][1].use(weights)

    def begin_episode(self, streams: slice, seed: int) -> Array:
        """Chooses the players of one env's streams. Returns which of them are scored."""
        side, meets_itself, which = np.random.default_rng(seed).random(3)
        ours, opponent = self._sides == (side < 0.5), 0
        if self._pool and meets_itself >= _AGAINST_ITSELF:
            opponent, _ = list(self._pool.values())[int(which * len(self._pool))]
        self._players.mapping[streams] = np.where(ours, 0, opponent)
        return np.asarray(ours)
