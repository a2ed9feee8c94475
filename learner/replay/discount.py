"""The discount and `n_step`: the user's, or ones that grow with the run and its episodes.

A horizon of h steps is a discount of 1 - 1 / h. A short one learns the first skills soonest, and
some tasks are solved only with a long one.
"""

from typing import NamedTuple

import numpy as np

from paramserver.core.spaces.actions import FEW_ENTRIES

# The last horizon is this share of the longest episode so far.
_SHARE = 0.4
# The share of the run over which it grows.
_GROWTH = 0.6
_BACKUPS, _MOST_SUMMED = 50, 5


class Horizons(NamedTuple):
    """The first, and the bounds of the last."""

    first: float
    shortest: float
    longest: float


def horizons(action_entries: int, hindsight: bool, has_skill_to_lose: bool = False) -> Horizons:
    if hindsight:  # Its goals are near.
        return Horizons(25, 25, 100)
    # A short horizon would trade a controller's balance for the next few rewards.
    if has_skill_to_lose:
        return Horizons(200, 200, 200)
    # Where an action has many entries, a long horizon drowns what each of them does.
    return Horizons(50, 100, 400 if action_entries <= FEW_ENTRIES else 100)


def discount(gamma: float | str, bounds: Horizons, progress: float, longest_episode: int) -> float:
    if not isinstance(gamma, str):
        return gamma
    last = min(max(_SHARE * longest_episode, bounds.shortest), bounds.longest)
    horizon = bounds.first * (last / bounds.first) ** min(progress / _GROWTH, 1)
    return float(np.float32(1 - 1 / horizon))  # As the batches hold it.


def summed_steps(n_step: int | str, gamma: float) -> int:
    """Enough that a reward crosses the horizon in about the same number of backups."""
    if not isinstance(n_step, str):
        return n_step
    return max(round(1 / max(_BACKUPS * (1 - gamma), 1 / _MOST_SUMMED)), 1)
