"""The parameter server: it counts steps and updates, and answers with credit and weights."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

from learner.server.credit import CreditRule, Demand
from learner.server.update_ratio import UpdateRatio
from paramserver.core.arrays import Array, Params
from paramserver.core.comm import env_calls
from paramserver.core.comm.messages import Call, Chunk, Grant, Guidance
from paramserver.core.formats import codec


@dataclass(frozen=True)
class SavedServer:
    steps: int = 0
    updates: int = 0
    # As `UpdateRatio.save` gives it. None if no updates are owed for the steps so far.
    ratio: list[Any] | None = None
    calls: Array = field(default_factory=lambda: env_calls.pack_all([]))
    # Where rounds overlap: the weights before the latest update.
    earlier_weights: bytes | None = None
    # The steps and the rows of a round that a stop cut short.
    open_round: tuple[int, int] = (0, 0)


class ParameterServer:
    """It does no I/O. The version of the weights is the number of updates behind them."""

    def __init__(
        self,
        rule: CreditRule,
        ratio: UpdateRatio,
        weights: list[Params],
        budget: int | None,
        random_until: int,
        saved: SavedServer,
        has_rows: bool = False,
        demo_updates: int = 0,
    ) -> None:
        """The `demo_updates` come before the first step."""
        self.rule, self.weights = rule, weights
        rule.stored = saved.open_round
        self.steps, self.updates = saved.steps, saved.updates
        owed = 0 if self.steps else max(demo_updates - self.updates, 0)
        # The updates that will have been made by the first step.
        self._first_update = self.updates + math.ceil(owed / ratio.call) * ratio.call
        self.ratio = ratio.resumed(saved.ratio, self.steps, self._first_update)
        self.calls = env_calls.CallHistory(env_calls.unpack_all(saved.calls))
        self.running = 0
        self.closed = False
        # In a turn-based env, the first steps complete no transition.
        self._has_rows = has_rows
        self.in_rounds = rule.in_rounds
        self._budget = math.inf if budget is None else budget
        self._random_until, self._first_step = random_until, self.steps
        self._packed: bytes | None = None
        self._earlier = saved.earlier_weights if rule.overlaps else None
        self._round_weights: tuple[int, bytes] | None = None

    def accept(self, explorer: int, chunk: Chunk) -> Chunk | None:
        """Returns what may now enter the replay."""
        self.rule.accounts[explorer].version_held = chunk.version
        ready = self.rule.accept(explorer, chunk)
        if ready is not None:
            self.steps += ready.steps
            self._has_rows |= len(ready) > 0
            self.ratio = self.ratio.after_round(self.steps, self.started)
        return ready

    def accept_open_round(self) -> Chunk | None:
        """Returns the steps that wait for their round's end. No update is owed for them yet."""
        if (part := self.rule.open_round()) is not None:
            self.steps += part.steps
            self.ratio = replace(self.ratio, steps_before=self.ratio.steps_before + part.steps)
        return part

    @property
    def started(self) -> int:
        """The updates that are done or running."""
        return self.updates + self.running * self.ratio.call

    @property
    def is_pretraining(self) -> bool:
        return self.updates < self._first_update and not self.closed

    @property
    def collected(self) -> bool:
        """Whether the last step of the run has come in."""
        is_over = self.closed or self.steps >= self._budget
        return self.rule.drained and is_over and not self.is_pretraining

    @property
    def owes_update(self) -> bool:
        if self.is_pretraining:
            return self.started < self._first_update
        if not self._has_rows or (self.closed and not self.in_rounds):
            return False
        return self.ratio.allows_call(self.steps, self.started, self.collected)

    @property
    def idle(self) -> bool:
        return not self.running and not self.owes_update

    @property
    def settled(self) -> bool:
        """Whether the weights stay as they are until the next steps have been granted."""
        return not self.running and (not self.owes_update or self._grant_comes_first)

    @property
    def _grant_comes_first(self) -> bool:
        return self.rule.overlaps and self.rule.drained and not self.collected

    @property
    def update_is_due(self) -> bool:
        if self._grant_comes_first:
            return False
        # A second call waits behind the first, so that the processor never does. In rounds its
        # batches would depend on timing.
        return self.running < (1 if self.in_rounds else 2) and self.owes_update

    def call_envs(self, call: Call) -> bool:
        """Sends it with each explorer's next grant. Returns whether the history dropped a call."""
        for account in self.rule.accounts:
            account.calls.append(call)
        return self.calls.add(call)

    def start_update(self) -> None:
        self.running += 1
        if self.rule.overlaps:
            self._earlier = self._newest()

    def finish_update(self, weights: list[Params]) -> None:
        self.running -= 1
        self.updates += self.ratio.call
        self.weights, self._packed = weights, None

    def grants(
        self, progress: float, gate: float = math.inf, guidance: Guidance | None = None
    ) -> list[tuple[int, Grant]]:
        """No credit goes past the step `gate`, for now."""
        if self.is_pretraining:
            return []
        demand = Demand(
            budget=0 if self.closed else min(self._budget, gate) - self._first_step,
            ceiling=self.ratio.step_ceiling(self.started) - self._first_step,
            starving=self.settled,
            ration=self.ratio.steps_for(self.ratio.call),
        )
        begins = self.rule.drained
        served = self.rule.grant(demand)
        if served and begins and self.rule.overlaps:
            self._round_weights = self.updates, self._newest()
            # Only a resumed run has learnt from one round before it grants the next.
            if self._earlier is not None and not self.owes_update:
                self._round_weights = self.updates - self.ratio.call, self._earlier
        return [(explorer, self._grant(explorer, progress, guidance)) for explorer in served]

    def _grant(self, explorer: int, progress: float, guidance: Guidance | None) -> Grant:
        account = self.rule.accounts[explorer]
        calls, account.calls = account.calls, []
        in_flight = account.version_sent != account.version_held
        version, weights = self._round_weights or (self.updates, None)
        if self.steps < self._random_until or account.version_sent == version or in_flight:
            return Grant(account.limit, progress, calls=calls, guidance=guidance)
        account.version_sent = version
        return Grant(account.limit, progress, version, weights or self._newest(), calls, guidance)

    def _newest(self) -> bytes:
        self._packed = self._packed or codec.encode(self.weights)
        return self._packed

    def save(self) -> SavedServer:
        calls = env_calls.pack_all(self.calls)
        ratio, open_round = self.ratio.save(), self.rule.stored
        return SavedServer(self.steps, self.updates, ratio, calls, self._earlier, open_round)
