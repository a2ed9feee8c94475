"""How many updates go with how many steps."""

import math
from dataclasses import dataclass
from fractions import Fraction


@dataclass(frozen=True)
class UpdateRatio:
    """From `steps_before` and `updates_before` on, updates per step stay within a band.

    Updates come `call` at a time.
    """

    low: Fraction
    high: Fraction
    call: int
    steps_before: int = 0
    updates_before: int = 0

    def allows_call(self, steps: int, updates: int, finishing: bool) -> bool:
        """While `finishing`, only the calls that the bottom of the band still asks for."""
        ratio = self.low if finishing else self.high
        after = updates - self.updates_before + self.call
        return after * ratio.denominator <= ratio.numerator * (steps - self.steps_before)

    def step_ceiling(self, updates: int) -> float:
        """How far collecting may go: two calls ahead, so that the learner need not wait."""
        return self.steps_before + self.steps_for(updates - self.updates_before + 2 * self.call)

    def steps_for(self, updates: int) -> float:
        return -(-updates * self.low.denominator // self.low.numerator) if self.low else math.inf
