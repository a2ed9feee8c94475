"""The result of an evaluation."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True, repr=False)
class Score:
    """Each episode's return, length and reset seed, in order of its index.

    `success_rate` is None if the env reports no success. `capped` counts the episodes that were
    cut short by us and not by the env. With several agents, a return is the mean of theirs, and
    `agent_returns` has each agent's mean over its episodes. For each key of `log_info`, `info` has
    every episode's `KEY/sum` and `KEY/last`, or NaN where the key never came.
    """

    returns: list[float]
    lengths: list[int]
    seeds: list[int]
    success_rate: float | None
    capped: int
    agent_returns: dict[str, float] = field(default_factory=dict)
    info: dict[str, list[float]] = field(default_factory=dict)

    @property
    def mean_return(self) -> float:
        return statistics.fmean(self.returns)

    @property
    def confidence_interval(self) -> tuple[float, float] | None:
        """Student's 95% interval for the mean return. One episode gives none."""
        return interval(self.returns)

    def __repr__(self) -> str:
        return (
            f"Score(mean_return={self.mean_return:.6g}, success_rate={self.success_rate}, "
            f"episodes={len(self.returns)})"
        )


def interval(values: Sequence[float]) -> tuple[float, float] | None:
    """Student's 95% interval for their mean. One value gives none."""
    if len(values) < 2:
        return None
    mean, error = statistics.fmean(values), statistics.stdev(values) / len(values) ** 0.5
    return around(mean, error, len(values) - 1)


def around(mean: float, error: float, freedom: float) -> tuple[float, float]:
    from scipy.special import stdtrit

    radius = float(stdtrit(freedom, 0.975)) * error
    return mean - radius, mean + radius


def present(names: Sequence[str], values: Sequence[float]) -> dict[str, float]:
    """The values by name, without the NaNs that stand for an absent agent or key."""
    return {name: x for name, x in zip(names, values, strict=False) if not math.isnan(x)}


def info_means(scores: Sequence[Score]) -> dict[str, float]:
    """Over the episodes that have each key."""
    found: dict[str, list[float]] = {}
    for name, values in (item for score in scores for item in score.info.items()):
        found.setdefault(name, []).extend(value for value in values if not math.isnan(value))
    return {name: statistics.fmean(values) for name, values in found.items()}


def digest(score: Score) -> dict[str, Any]:
    return {
        "mean_return": score.mean_return,
        "confidence_interval": score.confidence_interval,
        "success_rate": score.success_rate,
        "episodes": len(score.returns),
        "capped": score.capped,
        **({"agent_returns": score.agent_returns} if score.agent_returns else {}),
        **({"info": info_means([score])} if score.info else {}),
    }
