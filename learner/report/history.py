"""A bounded record of a run's whole course, from which its learning is judged."""

from collections import deque
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from learner.thinning import most_crowded
from paramserver.core.arrays import Array, Columns

_BINS = 80
_FIRST_WIDTH = 16
_RECENT_CALLS = 20
# It keeps this many evaluations, and the returns of this many episodes of each.
_MOST_SCORES, _MOST_RETURNS = 40, 100
# A bin holds these sums, and then that of each entry of the action.
_SUMS = 6


@dataclass(frozen=True)
class Period:
    """Sums over a stretch of the run's steps, and over the episodes that ended in it."""

    steps: float
    rewards: float
    terminations: float
    episodes: float
    returns: float
    squares: float
    actions: Array

    @property
    def mean_return(self) -> float:
        return self.returns / self.episodes

    @property
    def variance_of_mean(self) -> float:
        spread = max(self.squares - self.returns * self.mean_return, 0)
        return spread / max(self.episodes - 1, 1) / self.episodes


@dataclass(frozen=True)
class SavedHistory:
    bins: Array | None = None
    width: int = _FIRST_WIDTH
    scores: list[Any] = field(default_factory=list)
    reward_range: list[float] = field(default_factory=lambda: [np.inf, -np.inf])
    constants: Array | None = None


class History:
    # The columns that `add` needs.
    READS = ("reward", "terminated", "action", "vector")

    def __init__(self, inputs: int, actions: int, saved: SavedHistory) -> None:
        bins = np.zeros((_BINS, _SUMS + actions)) if saved.bins is None else saved.bins
        self._bins: Any = bins.copy()
        self._width = saved.width
        self._steps = int(self._bins[:, 0].sum())
        self._latest = int(np.flatnonzero(self._bins[:, 0]).max(initial=0))
        self.reward_range = saved.reward_range
        # The first value of each input, or NaN once it has had another.
        self._constants = saved.constants
        self._inputs = inputs
        # The steps and the returns of evaluations on the shared episodes.
        self.scores: list[tuple[int, list[float]]] = list(saved.scores)
        self.metrics: deque[dict[str, float]] = deque(maxlen=_RECENT_CALLS)

    def add(self, rows: Columns) -> None:
        if not len(rows["reward"]):
            return
        while self._steps >= _BINS * self._width:
            self._bins[: _BINS // 2] = self._bins[::2] + self._bins[1::2]
            self._bins[_BINS // 2 :], self._width = 0, 2 * self._width
        self._latest = self._steps // self._width
        sums, reward = self._bins[self._latest], rows["reward"]
        sums[:3] += len(reward), reward.sum(dtype=float), np.count_nonzero(rows["terminated"])
        sums[_SUMS:] += rows["action"][:, : len(sums) - _SUMS].clip(-1, 1).sum(axis=0)
        self._steps += len(reward)
        low, high = self.reward_range
        self.reward_range = [min(low, float(reward.min())), max(high, float(reward.max()))]

        seen = rows["vector"][:, : self._inputs]
        constants = seen[0] if self._constants is None else self._constants
        if self._constants is None or not np.isnan(constants).all():
            self._constants = np.where((seen == constants).all(axis=0), constants, np.nan)

    def add_returns(self, totals: Array) -> None:
        """They count with the latest rows."""
        self._bins[self._latest, 3:_SUMS] += len(totals), totals.sum(), totals @ totals

    def add_score(self, steps: int, returns: list[float]) -> None:
        self.scores.append((steps, returns[:_MOST_RETURNS]))
        if len(self.scores) > _MOST_SCORES:
            del self.scores[most_crowded([at for at, _ in self.scores])]

    @property
    def constant_inputs(self) -> Array:
        """Their places in the observation's vector."""
        return np.flatnonzero(~np.isnan(() if self._constants is None else self._constants))

    def periods(self, count: int) -> list[Period]:
        """The run in `count` stretches of about equal steps."""
        used = self._bins[self._bins[:, 0] > 0]
        places = (used[:, 0].cumsum() - used[:, 0] / 2) * count // max(self._steps, 1)
        sums = (used[places == place].sum(axis=0) for place in range(count))
        return [Period(*row[:_SUMS].tolist(), row[_SUMS:]) for row in sums]  # type: ignore[call-arg]

    def latest(self, name: str) -> float | None:
        """The recent mean of one of the algorithm's metrics."""
        values = [metrics[name] for metrics in self.metrics if name in metrics]
        return sum(values) / len(values) if values else None

    def save(self) -> SavedHistory:
        bins, scores = self._bins.copy(), list(self.scores)
        return SavedHistory(bins, self._width, scores, self.reward_range, self._constants)
