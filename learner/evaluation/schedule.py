"""When an evaluation is due."""

import math
from dataclasses import dataclass

_SHARE = 0.1
_MOST_AUTOMATIC = 50
_EVERY_WITH_TARGET = 500


@dataclass
class EvalSchedule:
    """Evaluations are due at multiples of `every` steps. An automatic schedule skips some.

    With a target score, it weighs the cost of evaluating against that of training past the target.
    Costs are in explorers' seconds, or in steps where the clock must not be read.
    """

    every: int
    automatic: bool
    has_target: bool = False
    last: int = 0
    spent: float = 0.0
    # All that explorers had had when the latest evaluation began.
    began: float = 0.0

    @classmethod
    def of(
        cls, eval_every: int | str, steps: int | None, has_target: bool = False
    ) -> "EvalSchedule":
        if not isinstance(eval_every, str):
            return cls(eval_every, False)
        if has_target:
            return cls(_EVERY_WITH_TARGET, True, True)
        rough = max((steps or 0) // _MOST_AUTOMATIC, 1000)
        unit = 10 ** (len(str(rough)) - 1)
        return cls(rough // unit * unit, True)

    @property
    def due(self) -> float:
        return (self.last // self.every + 1) * self.every if self.every else math.inf

    def is_due(self, steps: int, cost: float, total: float) -> bool:
        """`cost` is the next evaluation's likely cost, and `total` all that explorers have had."""
        if self.has_target:
            # Frequent evaluation costs time, and rare evaluation notices the target late. This
            # interval minimises the sum of both costs.
            is_early = total - self.began < math.sqrt(2 * cost * total)
        else:
            is_early = self.spent + cost > _SHARE * total
        if steps >= self.due and self.automatic and is_early:
            self.last = steps
        elif steps >= self.due:
            self.began = total
        return steps >= self.due

    def gate(self, running_since: int | None) -> float:
        """Collecting waits here, so that no multiple that the user asked for is passed over."""
        if self.automatic or not self.every:
            return math.inf
        last = self.last if running_since is None else running_since
        return (last // self.every + 1) * self.every + self.every // 2

    def finish(self, steps: int, cost: float) -> None:
        self.last, self.spent = steps, self.spent + cost
