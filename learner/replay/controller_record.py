"""What explorers need to fall back on the controller: its level, and how their episodes went."""

import math
from dataclasses import dataclass, field

from learner.replay.handover import Handover
from paramserver.core.arrays import Columns
from paramserver.core.comm.messages import RECENT_EPISODES, ControllerLevel


@dataclass
class ControllerRecord:
    """Its fields are stored in checkpoints."""

    # Of the episodes that show the controller's level: their count, and the sums of their returns,
    # their lengths and the squares of those.
    count: int = 0
    totals: float = 0.0
    lengths: int = 0
    squares: int = 0
    # Of the latest episodes, by the env's number.
    shortfalls: dict[str, list[float]] = field(default_factory=dict)

    @property
    def level(self) -> ControllerLevel | None:
        if not self.count:
            return None
        length = self.lengths / self.count
        variance = (self.squares - self.lengths * length) / max(self.count - 1, 1)
        return ControllerLevel(self.totals / self.count, length, math.sqrt(max(variance, 0)))

    def add(self, episodes: Columns, handover: Handover) -> None:
        """Where episodes outlast the copying, the first to end stand for the controller's."""
        if handover.is_copying or (not self.count and handover.done < 1):
            lengths = episodes["length"].tolist()
            self.count += len(lengths)
            self.totals += float(episodes["total"].sum())
            self.lengths += sum(lengths)
            self.squares += sum(length**2 for length in lengths)
        for env, found in zip(episodes["env"].tolist(), episodes["shortfall"], strict=True):
            earlier = self.shortfalls.get(str(env), [])
            self.shortfalls[str(env)] = [*earlier, float(found)][-RECENT_EPISODES:]
