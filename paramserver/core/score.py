"""The result of an evaluation."""

import statistics
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True, repr=False)
class Score:
    """Each episode's return, length and reset seed, in order of its index.

    `success_rate` is None if the env reports no success. `capped` counts the episodes that were
    cut short by us and not by the env. With several agents, a return is the mean of theirs, and
    `agent_returns` has each agent's mean over its episodes.
    """

    returns: list[float]
    lengths: list[int]
    seeds: list[int]
    success_rate: float | None
    capped: int
    agent_returns: dict[str, float] = field(default_factory=dict)

    @property
    def mean_return(self) -> float:
        return statistics.fmean(self.returns)

    @property
    def confidence_interval(self) -> tuple[float, float] | None:
        """Student's 95% interval for the mean return. One episode gives none."""
        count = len(self.returns)
        if count < 2:
            return None
        from scipy.special import stdtrit

        radius = float(stdtrit(count - 1, 0.975)) * statistics.stdev(self.returns) / count**0.5
        return self.mean_return - radius, self.mean_return + radius

    def __repr__(self) -> str:
        return (
            f"Score(mean_return={self.mean_return:.6g}, success_rate={self.success_rate}, "
            f"episodes={len(self.returns)})"
        )


def digest(score: Score) -> dict[str, Any]:
    return {
        "mean_return": score.mean_return,
        "confidence_interval": score.confidence_interval,
        "success_rate": score.success_rate,
        "episodes": len(score.returns),
        "capped": score.capped,
        **({"agent_returns": score.agent_returns} if score.agent_returns else {}),
    }
