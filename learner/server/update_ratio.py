"""How many updates go with how many steps."""

import math
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any


@dataclass(frozen=True)
class UpdateRatio:
    """From `steps_before` and `updates_before` on, updates per step stay within a range.

    Updates come `call` at a time. `rollout_rows` is what an on-policy call needs, and else 0.
    """

    low: Fraction
    high: Fraction
    call: int
    steps_before: int = 0
    updates_before: int = 0
    rollout_rows: int = 0

    def allows_call(self, steps: int, updates: int, finishing: bool) -> bool:
        """While `finishing`, only the calls that the bottom of the range still asks for."""
        ratio = self.low if finishing else self.high
        after = updates - self.updates_before + self.call
        return after * ratio.denominator <= ratio.numerator * (steps - self.steps_before)

    def step_ceiling(self, updates: int) -> float:
        """How far collecting may go: two calls ahead, so that the learner need not wait."""
        return self.steps_before + self.steps_for(updates - self.updates_before + 2 * self.call)

    def steps_for(self, updates: int) -> float:
        return -(-updates * self.low.denominator // self.low.numerator) if self.low else math.inf

    def after_round(self, steps: int, updates: int) -> "UpdateRatio":
        """An on-policy round is owed one call, however many steps its rows took."""
        if not self.rollout_rows:
            return self
        before = steps - int(self.steps_for(self.call))
        return replace(self, steps_before=before, updates_before=updates)

    def save(self) -> list[Any]:
        ends = str(self.low), str(self.high)
        return [*ends, self.steps_before, self.updates_before, self.rollout_rows]

    def resumed(self, saved: list[Any] | None, steps: int, updates: int) -> "UpdateRatio":
        """If the range has changed, or `saved` is None, no updates are owed for earlier steps."""
        if steps <= self.steps_before:
            steps = self.steps_before
        elif saved and saved[:2] == self.save()[:2] and self.rollout_rows in (0, saved[4]):
            steps, updates = saved[2:4]
        return replace(self, steps_before=steps, updates_before=updates)
