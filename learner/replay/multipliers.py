"""Lagrange multipliers: what a unit of each limited cost takes off the reward.

The replay holds the costs beside the rewards, so a new multiplier applies to all its rows at once.
A multiplier moves by factors, and errors are shares of the limit, so units do not matter.
"""

import math
import statistics
from dataclasses import dataclass, field

import numpy as np

from learner.replay.cost_estimate import cautious_cost
from paramserver.core.arrays import Array
from paramserver.core.limits import standard_error

# How far its logarithm would move over a whole run at an error of 1. The policy follows it late, so
# the gain is halved whenever the error has swung from one side of a band to the other.
_FIRST_GAIN, _BAND = 12.0, 0.15
# A rare cost is 0 in most windows, so a multiplier that fell quicker would let it pass its limit.
_LOWEST_RISING_GAIN, _LOWEST_FALLING_GAIN = 10.0, 4.0
# How far its logarithm moves at once.
_PROPORTIONAL_GAIN = 0.2
_LOWEST_ERROR, _HIGHEST_ERROR = -1.0, 2.0
# Its first value and its bounds, where 1 makes a usual cost as large as the rewards' spread.
_FIRST, _LOWEST, _HIGHEST = 0.3, 0.01, 100.0
# The cost is that of the episodes in this last share of the run.
_WINDOW, _FEWEST_EPISODES, _MOST_EPISODES = 0.02, 4, 500
# An evaluation is set beside those of this share.
_WINDOW_OF_EVALUATION = 0.1
_OFFSET_RATE, _WIDEST_GAP = 0.4, 0.25
# It aims this far below the limit, so that most of the policies around its aim keep it.
_MARGIN = 0.025


@dataclass
class Multiplier:
    """For one limit. Its fields are stored in checkpoints."""

    # It is 0 until the limit has first been passed.
    integral: float = 0.0
    value: float = 0.0
    gain: float = _FIRST_GAIN
    # The latest error outside the band.
    swing: float = 0.0
    # The latest episodes: the run's steps at the end of each, and its cost.
    ends: list[int] = field(default_factory=list)
    costs: list[float] = field(default_factory=list)
    # How many of them lie in the shorter window.
    recent: int = 0
    # The costs of the latest evaluation's episodes.
    evaluation: list[float] = field(default_factory=list)
    # By how much the policy without its noise costs more than training episodes do.
    offset: float = 0.0
    # Over all rows: their count, and the sums of r, r**2, |c| and c**2. r is taken from the first.
    sums: Array = field(default_factory=lambda: np.zeros(5))
    first_reward: float | None = None

    @property
    def cost(self) -> float | None:
        return statistics.fmean(self.costs[-self.recent :]) if self.costs else None

    @property
    def has_met_cost(self) -> bool:
        return bool(self.sums[-1])

    @property
    def _unit(self) -> float:
        count, rewards, squares, costs, cost_squares = self.sums.tolist()
        spread = math.sqrt(max(squares / count - (rewards / count) ** 2, 0))
        size = spread or abs(self.first_reward or 0) or 1.0
        return float(size * costs / cost_squares if cost_squares else size)

    def observe(self, rewards: Array, costs: Array) -> None:
        if len(rewards):
            self.first_reward = (
                float(rewards[0]) if self.first_reward is None else self.first_reward
            )
            r, c = rewards - self.first_reward, costs.astype(np.float64)
            self.sums = self.sums + np.array([len(r), r.sum(), r @ r, abs(c).sum(), c @ c])

    def add_episodes(self, costs: list[float], steps: int, budget: float) -> None:
        self.ends, self.costs = self.ends + [steps] * len(costs), self.costs + costs
        self.recent, kept = (
            max(sum(end > steps - share * budget for end in self.ends), _FEWEST_EPISODES)
            for share in (_WINDOW, _WINDOW_OF_EVALUATION)
        )
        kept = min(kept, _MOST_EPISODES)
        self.ends, self.costs = self.ends[-kept:], self.costs[-kept:]

    def evaluated(self, costs: list[float], limit: float) -> float:
        """Returns a cautious estimate of the evaluated policy's cost."""
        found = cautious_cost(costs, self.evaluation, self.costs, limit)
        self.evaluation = costs
        if self.costs:
            # A wider gap only says that the policy is changing.
            widest = _WIDEST_GAP * abs(limit)
            # It aims one more standard error lower. Otherwise all late policies of a short run may
            # just miss the limit, and an early, poor one is its best.
            gap = found + standard_error(costs) - statistics.fmean(self.costs)
            gap = min(max(gap, -widest), widest)
            self.offset += _OFFSET_RATE * (gap - self.offset)
        return found

    def move(self, limit: float, share: float) -> None:
        """`share` is how much of the run has passed since the last move."""
        if self.cost is None:
            return
        over = self.cost + self.offset - limit
        error = over / abs(limit) + _MARGIN if limit else _HIGHEST_ERROR * (self.cost > 0)
        error = min(max(error, _LOWEST_ERROR), _HIGHEST_ERROR)
        if error <= 0 and not self.integral:
            return
        if abs(error) > _BAND:
            if error * self.swing < 0:
                self.gain /= 2
            self.swing = error
        gain = max(self.gain, _LOWEST_RISING_GAIN if error > 0 else _LOWEST_FALLING_GAIN)
        unit = self._unit
        moved = (self.integral or _FIRST * unit) * math.exp(gain * share * error)
        self.integral = min(max(moved, _LOWEST * unit), _HIGHEST * unit)
        self.value = self.integral * math.exp(_PROPORTIONAL_GAIN * error)
