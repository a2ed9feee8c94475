"""What a policy's episodes cost, judged from its evaluation and from the training around it.

All evaluations play the same few episodes. Where those happen to be costly or cheap, every
evaluation errs the same way. Training episodes have fresh seeds, but a slightly different policy.
So they are trusted only as far as the evaluation's error is that shared luck.
"""

import math
import statistics
from collections.abc import Sequence

from paramserver.core.limits import cautious_mean

# About how far the mean cost of training lies from that of the policy, as a share of its size.
_UNLIKE = 0.07
_FEWEST_EPISODES = 3


def cautious_cost(
    evaluated: Sequence[float], before: Sequence[float], trained: Sequence[float], limit: float
) -> float:
    """One standard error above the estimate. `before` are the last evaluation's same episodes."""
    count = len(evaluated)
    if len(before) != count or min(count, len(trained)) < _FEWEST_EPISODES:
        return cautious_mean(evaluated)
    if not (spreads := statistics.stdev(evaluated) * statistics.stdev(before)):
        return cautious_mean(evaluated)
    mean, variance = statistics.fmean(evaluated), statistics.variance(evaluated) / count
    shared = variance * max(statistics.covariance(evaluated, before) / spreads, 0)
    unlike = _UNLIKE * max(abs(limit), abs(mean))
    doubt = unlike**2 + statistics.variance(trained) / len(trained)
    weight = shared / (shared + doubt) if shared else 0
    estimate = mean + weight * (statistics.fmean(trained) - mean)
    return estimate + math.sqrt(max(variance - weight * shared, 0))
