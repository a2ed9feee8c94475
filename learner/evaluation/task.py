"""Who plays which evaluation episode, and when an evaluation is due. No I/O."""

import math
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass

from paramserver.core.comm.messages import EvalEpisode, EvalEpisodeResult
from paramserver.core.score import Score

_SHARE = 0.1
_MOST_AUTOMATIC = 50
_RACING_EVERY = 500


class EvalTask:
    """One evaluation of one frozen policy. An explorer gets an episode whenever it is free."""

    def __init__(
        self, number: int, policy: bytes, episode_seeds: list[int], explorers: Iterable[int]
    ) -> None:
        self.policy = policy
        self._number, self._seeds = number, episode_seeds
        self._free = deque(explorers)
        self._has_policy: set[int] = set()
        self._handed_out = 0
        self._played: dict[int, EvalEpisodeResult] = {}

    def hand_out(self) -> list[tuple[int, EvalEpisode]]:
        orders = []
        while self._free and self._handed_out < len(self._seeds):
            explorer, index = self._free.popleft(), self._handed_out
            policy = None if explorer in self._has_policy else self.policy
            orders.append((explorer, EvalEpisode(self._number, index, self._seeds[index], policy)))
            self._has_policy.add(explorer)
            self._handed_out += 1
        return orders

    def record(self, explorer: int, played: EvalEpisodeResult) -> None:
        if played.evaluation == self._number:
            self._played[played.index] = played
            self._free.append(explorer)

    @property
    def done(self) -> bool:
        return len(self._played) == len(self._seeds)

    @property
    def seconds(self) -> float:
        return sum(played.seconds for played in self._played.values())

    def score(self) -> Score:
        episodes = [self._played[index] for index in range(len(self._seeds))]
        reported = any(episode.success is not None for episode in episodes)
        return Score(
            returns=[episode.total for episode in episodes],
            lengths=[episode.length for episode in episodes],
            seeds=self._seeds,
            success_rate=sum(bool(e.success) for e in episodes) / len(episodes)
            if reported
            else None,
            capped=sum(episode.capped for episode in episodes),
        )


@dataclass
class Schedule:
    """Evaluations are due at multiples of `every` steps. A thrifty schedule skips some.

    A `racing` one looks for a target, so it weighs the cost of looking against that of going on
    past it. Costs are in explorers' seconds, or in steps where the clock must not be read.
    """

    every: int
    thrifty: bool
    racing: bool = False
    last: int = 0
    spent: float = 0.0

    @classmethod
    def of(cls, eval_every: int | str, steps: int | None, racing: bool = False) -> "Schedule":
        if not isinstance(eval_every, str):
            return cls(eval_every, False)
        if racing:
            return cls(_RACING_EVERY, True, True)
        rough = max((steps or 0) // _MOST_AUTOMATIC, 1000)
        unit = 10 ** (len(str(rough)) - 1)
        return cls(rough // unit * unit, True)

    @property
    def due(self) -> float:
        return (self.last // self.every + 1) * self.every if self.every else math.inf

    def is_due(self, steps: int, cost: float, total: float) -> bool:
        """`cost` is the next evaluation's likely cost, and `total` all that explorers have had."""
        # The two losses of a race add up to the least where evaluation has had this much.
        allowed = math.sqrt(2 * cost * total) if self.racing else _SHARE * total
        if steps >= self.due and self.thrifty and self.spent + cost > allowed:
            self.last = steps
        return steps >= self.due

    def gate(self, running_since: int | None) -> float:
        """Collecting waits here, so that no multiple that the user asked for is passed over."""
        if self.thrifty or not self.every:
            return math.inf
        last = self.last if running_since is None else running_since
        return (last // self.every + 1) * self.every + self.every // 2

    def finish(self, steps: int, cost: float) -> None:
        self.last, self.spent = steps, self.spent + cost
