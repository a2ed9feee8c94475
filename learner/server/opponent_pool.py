"""The earlier policies that self-play trains against."""

from learner.thinning import most_crowded
from paramserver.core.arrays import Params
from paramserver.core.comm.messages import Opponent
from paramserver.core.formats import codec

MAX_OPPONENTS, _MAX_BYTES = 16, 128 * 2**20
# The policy joins the pool whenever the run's steps have grown by this share and this number.
_GROWTH, _LEAST_STEPS = 0.05, 2000


class OpponentPool:
    """A full pool drops the policy that is closest to its neighbours, so it spans the whole run."""

    def __init__(self, self_play: bool, saved: list[Opponent]) -> None:
        self._self_play = self_play
        # In order of age.
        self._pool: list[Opponent] = list(saved)
        self._unsent = list(self._pool)

    def news(self, steps: int, weights: Params) -> list[Opponent]:
        """What every explorer must be sent."""
        if not self._self_play:
            return []
        if not self._pool or steps >= self._pool[-1].steps * (1 + _GROWTH) + _LEAST_STEPS:
            packed, place = codec.encode(weights), len(self._pool)
            if place >= max(min(MAX_OPPONENTS, _MAX_BYTES // len(packed)), 2):
                ages = [*(opponent.steps for opponent in self._pool), steps]
                place = self._pool.pop(most_crowded(ages)).place
            self._pool.append(Opponent(place, steps, packed))
            self._unsent.append(self._pool[-1])
        news, self._unsent = self._unsent, []
        return news

    def save(self) -> list[Opponent]:
        return list(self._pool)
