"""The difference between two sets of returns on the same episodes, and its interval."""

import numpy as np

from paramserver.core import score
from paramserver.core.arrays import Array

# Two seeds often lie close by chance, and Satterthwaite's formula then trusts them too far. With
# their variance counted this many times in it, simulated intervals hold 93% to 97% of truths.
_TWO_SEEDS_WEIGHT = 5


def difference(ours: Array, theirs: Array) -> tuple[float, tuple[float, float] | None]:
    """Each is (seeds, episodes). A rule or a single run has one row.

    Chance enters through each side's seeds, and through the episodes that all share. Each of these
    variances has its own degrees of freedom, which Satterthwaite's formula combines.
    """
    episodes = ours.shape[1]
    gaps = ours.mean(axis=0) - theirs.mean(axis=0)
    # Each variance of the mean gap, with its degrees of freedom.
    parts = [
        (x.mean(axis=1).var(ddof=1) / len(x), len(x) - 1) for x in (ours, theirs) if len(x) > 1
    ]
    if episodes > 1:
        # What is neither a seed's nor an episode's shows in both, and must count once.
        twice = sum(_residual(x) / x.size for x in (ours, theirs) if len(x) > 1)
        parts.append((max(gaps.var(ddof=1) / episodes - twice, 0), episodes - 1))
    mean, variance = float(gaps.mean()), float(sum(part for part, _ in parts))
    if not variance:
        return mean, (mean, mean) if parts else None
    if sorted((len(ours), len(theirs))) == [1, 2]:
        parts[0] = _TWO_SEEDS_WEIGHT * parts[0][0], parts[0][1]
    total = sum(part for part, _ in parts)
    freedom = 1 / sum((part / total) ** 2 / count for part, count in parts)
    return mean, score.around(mean, variance**0.5, freedom)


def interval(returns: Array) -> tuple[float, float] | None:
    """For the mean of (seeds, episodes), all seeds having played the same episodes."""
    return difference(returns, np.zeros((1, returns.shape[1])))[1]


def _residual(returns: Array) -> float:
    rest = returns - returns.mean(axis=0) - returns.mean(axis=1, keepdims=True) + returns.mean()
    return float((rest**2).sum() / np.prod(np.array(returns.shape) - 1))


def verdict(interval: tuple[float, float] | None) -> str:
    if interval is None or interval[0] <= 0 <= interval[1]:
        return "cannot tell"
    return "better" if interval[0] > 0 else "worse"
