"""Whether a score keeps the user's limits: the most that a cost may sum to in a mean episode."""

import math
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from paramserver.core.score import Score, interval

Limits = Mapping[str, float]


def costs(score: Score, key: str) -> list[float]:
    """Of each episode. One that never had the key cost nothing."""
    sums = score.info.get(f"{key}/sum", [math.nan] * len(score.returns))
    return [0.0 if math.isnan(value) else value for value in sums]


def standard_error(values: Sequence[float]) -> float:
    return statistics.stdev(values) / math.sqrt(len(values)) if len(values) > 1 else 0


def cautious_mean(values: Sequence[float]) -> float:
    """One standard error above their mean, so that luck alone seldom keeps a limit."""
    return statistics.fmean(values) + standard_error(values)


def excess(means: Mapping[str, float], limits: Limits) -> float:
    """0 if all limits are kept. Otherwise each overrun adds its share of its limit."""
    return sum(max(means[key] - limit, 0) / (abs(limit) or 1) for key, limit in limits.items())


def digest(
    score: Score, limits: Limits | None, cautious: Mapping[str, float] | None = None
) -> dict[str, Any]:
    """What a score's digest has beside its return. Policies are ranked by `excess` first.

    That is of the `cautious` costs, where more is known of them than the score says.
    """
    if not limits:
        return {}
    each = {key: costs(score, key) for key in limits}
    found = {
        key: {"limit": limits[key], "mean": statistics.fmean(x), "interval": interval(x)}
        for key, x in each.items()
    }
    cautious = cautious or {key: cautious_mean(values) for key, values in each.items()}
    return {"limits": found, "excess": excess(cautious, limits)}
