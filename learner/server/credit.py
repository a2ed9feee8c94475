"""The two rules for credit: the number of steps that an explorer may take before it must wait."""

import math
from collections import deque
from dataclasses import dataclass, field

from paramserver.core.arrays import Columns, concatenate, take
from paramserver.core.comm.messages import Call, Chunk, chunk_seconds
from paramserver.core.config.declarations import Settings

# An explorer holds the work of about this many chunks, and is topped up once half of it is spent.
_CHUNKS_HELD = 4


@dataclass(frozen=True)
class Demand:
    """Limits on the steps granted in all. `ceiling` is soft, and `budget` is hard.

    `starving` says that the learner waits for steps. `ration` is then what an idle explorer gets,
    past the ceiling.
    """

    budget: float
    ceiling: float
    starving: bool
    ration: float


@dataclass
class Account:
    """One explorer's steps and speed, the weights that it has, and the calls still to send it."""

    limit: int = 0
    received: int = 0
    rate: float = 0.0
    version_sent: int = -1
    version_held: int = -1
    calls: list[Call] = field(default_factory=list)

    @property
    def held(self) -> int:
        return self.limit - self.received


class CreditRule:
    """Credit comes in whole steps of all of an explorer's `width` envs."""

    in_rounds = False
    # Whether the next round is collected while the last one is learnt from.
    overlaps = False

    def __init__(self, explorers: int, width: int) -> None:
        self.accounts = [Account() for _ in range(explorers)]
        self.width = width
        self.granted = self.received = 0
        # The steps and the rows of the open round that the replay has already.
        self.stored = 0, 0

    @property
    def drained(self) -> bool:
        return self.granted == self.received

    @property
    def may_run_out(self) -> bool:
        """Whether an explorer will soon be waiting for credit that it can be given at once."""
        return True

    def accept(self, explorer: int, chunk: Chunk) -> Chunk | None:
        """Returns what may now enter the replay."""
        account = self.accounts[explorer]
        account.received += chunk.steps
        self.received += chunk.steps
        if account.held < 0:  # Some envs sat a step out, so the last one went past the limit.
            self.granted -= account.held
            account.limit = account.received
        rate = chunk.steps / max(chunk.seconds, 1e-6)
        account.rate = rate if not account.rate else 2 / (1 / account.rate + 1 / rate)
        return chunk

    def open_round(self) -> Chunk | None:
        """Gives up the steps that it has held back, which then count as `stored`."""
        return None

    def grant(self, demand: Demand) -> list[int]:
        """Raises some explorers' limits, and returns those explorers."""
        raise NotImplementedError

    def _give(self, explorer: int, steps: float) -> None:
        whole = math.ceil(steps / self.width) * self.width
        self.accounts[explorer].limit += whole
        self.granted += whole


class AsyncCredit(CreditRule):
    """Tops explorers up in the order in which they ran low, each according to its speed."""

    def __init__(self, explorers: int, width: int, most: float = math.inf) -> None:
        """No explorer holds much more than `most` steps."""
        super().__init__(explorers, width)
        self._most = most
        self._horizon = _CHUNKS_HELD * chunk_seconds(explorers)
        self._low = deque(range(explorers))
        self._is_low = [True] * explorers
        # The explorers whose latest grant was for less than the whole horizon.
        self._short: set[int] = set()

    @property
    def may_run_out(self) -> bool:
        return bool(self._short)

    def accept(self, explorer: int, chunk: Chunk) -> Chunk | None:
        super().accept(explorer, chunk)
        account = self.accounts[explorer]
        if not self._is_low[explorer] and account.held <= self._wanted(account) / 2:
            self._is_low[explorer] = True
            self._low.append(explorer)
        return chunk

    def _wanted(self, account: Account) -> float:
        return max(min(account.rate * self._horizon, self._most), 2 * self.width)

    def grant(self, demand: Demand) -> list[int]:
        served = []
        slack = 2 * self.width * len(self.accounts)
        while self._low and (room := min(demand.ceiling + slack, demand.budget) - self.granted) > 0:
            served.append(self._low.popleft())
            self._serve(served[-1], room)
        if demand.starving and self.granted < demand.budget:
            for explorer in [e for e in self._low if not self.accounts[e].held]:
                if (room := min(demand.ration, demand.budget - self.granted)) > 0:
                    self._low.remove(explorer)
                    served.append(explorer)
                    self._serve(explorer, room)
        return served

    def _serve(self, explorer: int, room: float) -> None:
        account = self.accounts[explorer]
        self._is_low[explorer] = False
        self._give(explorer, max(min(self._wanted(account) - account.held, room), 1))
        is_short = account.held < account.rate * self._horizon / 2 or not account.rate
        (self._short.add if is_short else self._short.discard)(explorer)


class RoundCredit(CreditRule):
    """Every env takes `quota` steps with the same weights. The round enters the replay whole.

    If those give fewer than `rows` transitions, as when agents leave, every env takes more.
    """

    in_rounds = True

    def __init__(
        self, explorers: int, width: int, quota: int, rows: int = 0, overlaps: bool = False
    ) -> None:
        super().__init__(explorers, width)
        self._quota, self._rows, self.overlaps = quota, rows, overlaps
        self._chunks: list[Chunk] = []
        self._untold: list[int] = []

    def accept(self, explorer: int, chunk: Chunk) -> Chunk | None:
        super().accept(explorer, chunk)
        self._chunks.append(chunk)
        if not self.drained:
            return None
        steps, count = self._so_far()
        if count < self._rows:
            missing = (self._rows - count) * steps / max(count, 1)
            self._give_all(min(missing / len(self.accounts), self._quota * self.width))
            return None
        self.stored = 0, 0
        return self._joined()

    def open_round(self) -> Chunk | None:
        if not self._chunks:
            return None
        self.stored = self._so_far()
        return self._joined()

    def _so_far(self) -> tuple[int, int]:
        """The open round's steps and rows."""
        steps, rows = sum(part.steps for part in self._chunks), sum(map(len, self._chunks))
        return self.stored[0] + steps, self.stored[1] + rows

    def _joined(self) -> Chunk:
        chunks, self._chunks = self._chunks, []
        rows = _by_env([part.rows for part in chunks])
        episodes = _by_env([part.episodes for part in chunks if part.episodes])
        steps, version = sum(part.steps for part in chunks), chunks[-1].version
        return Chunk(rows, episodes, steps, version, version, 0.0)

    def grant(self, demand: Demand) -> list[int]:
        if self.drained and demand.starving and self.granted < demand.budget:
            self._give_all(max(self._quota * self.width - self.stored[0] / len(self.accounts), 1))
        served, self._untold = self._untold, []
        return served

    def _give_all(self, steps: float) -> None:
        self._untold = list(range(len(self.accounts)))
        for explorer in self._untold:
            self._give(explorer, steps)


def rule_for(settings: Settings, round_steps: int | None, round_rows: int) -> CreditRule:
    explorers, width = settings.explorers, settings.envs_per_explorer
    if round_steps is not None:
        return RoundCredit(explorers, width, round_steps, round_rows, settings.overlap_rounds)
    # Small grants keep the run close to each step at which something is due.
    marks = (settings.eval_every, settings.save_every, settings.steps)
    nearest = min((n for n in marks if isinstance(n, int) and n), default=math.inf)
    return AsyncCredit(explorers, width, nearest / explorers / 8)


def _by_env(parts: list[Columns]) -> Columns:
    if not parts:
        return {}
    joined = concatenate(parts)
    return take(joined, joined["env"].argsort(kind="stable"))
