"""How far the policy may stray from the user's controller or logs, as its critic gets better.

Distances are those of the learner's actions, whose numbers lie between -1 and 1.
"""

import math
from dataclasses import dataclass

from paramserver.core.config.phases import handover_until

_LEAST_LEEWAY, _HALFWAY_LEEWAY = 0.01, 0.1
# The leash leaves room for exploring, on top of twice the leeway.
_SHORTEST_LEASH = 0.03
# Over this first share of the handover it grows from 0, while the policy learns to copy.
_COPYING = 0.1
# Where episodes terminate, a policy is held to the actions of its replay from the first of these
# leeways on, and never gets more than the second. Set wholly free, it would leap to actions that
# its critics overrate, and lose its skill.
OWN_LEEWAYS = 0.15, 0.3


@dataclass
class Handover:
    """`done` goes from 0 to 1. It never falls, though a resume with more steps lowers progress."""

    done: float = 0.0

    def follow(self, progress: float, holds_actions: bool = False) -> None:
        self.done = min(max(self.done, progress / handover_until(holds_actions)), 1.0)

    @property
    def is_copying(self) -> bool:
        return self.done <= _COPYING

    @property
    def leeway(self) -> float:
        """The mean distance from the shown actions that the learner allows its policy."""
        if self.done == 1:
            return math.inf
        return _LEAST_LEEWAY + _HALFWAY_LEEWAY * self.done / (1 - self.done)

    @property
    def leash(self) -> float:
        """The most that an explorer's action may differ from the controller's."""
        return (_SHORTEST_LEASH + 2 * self.leeway) * min(self.done / _COPYING, 1) ** 2
