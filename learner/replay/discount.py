"""The discount and `n_step`: the user's, or ones that grow with the run and its episodes.

A horizon of h steps is a discount of 1 - 1 / h. A short one learns the first skills soonest, and
some tasks are solved only with a long one.
"""

import numpy as np

from paramserver.core.spaces.actions import FEW_ENTRIES

_FIRST_HORIZON = 50
# The last horizon is this share of the longest episode so far, within these bounds.
_SHARE, _SHORTEST, _LONGEST = 0.4, 100, 400
# The share of the run over which it grows.
_GROWTH = 0.6
_MOST_SUMMED = 5


def discount(gamma: float | str, progress: float, longest_episode: int, entries: int) -> float:
    """`entries` is the size of an action. With many, a long horizon drowns what each one does."""
    if not isinstance(gamma, str):
        return gamma
    longest = _LONGEST if entries <= FEW_ENTRIES else _SHORTEST
    last = min(max(_SHARE * longest_episode, _SHORTEST), longest)
    horizon = _FIRST_HORIZON * (last / _FIRST_HORIZON) ** min(progress / _GROWTH, 1)
    return float(np.float32(1 - 1 / horizon))  # As the batches hold it.


def summed_steps(n_step: int | str, gamma: float) -> int:
    """Enough that a reward crosses any horizon in about as many backups as the first."""
    if not isinstance(n_step, str):
        return n_step
    return max(round(1 / max(_FIRST_HORIZON * (1 - gamma), 1 / _MOST_SUMMED)), 1)
