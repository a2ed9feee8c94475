"""What a policy's episodes cost, judged from its evaluation and from the training around it.

All evaluations play the same few episodes. Where those happen to be costly or cheap, every
evaluation errs the same way. Training episodes have fresh seeds, but a slightly different policy.
So they are trusted only as far as the evaluation's error is that shared luck.
"""

import statistics
from collections.abc import Sequence

from paramserver.core.limits import cautious_mean

# About how far the mean cost of training lies from that of the policy, as a share of the limit.
_UNLIKE = 0.07
_FEWEST_EPISODES = 3


def cautious_cost(
    evaluated: Sequence[float], before: Sequence[float], trained: Sequence[float], limit: float
) -> float:
    """One standard error above the estimate. `before` are the last evaluation's same episodes."""
    count = len(evaluated)
    if len(before) != count or min(count, len(trained)) < _FEWEST_EPISODES:
        return cautious_mean(evaluated)
    variance = statistics.variance(evaluated) / count
    if not (variance and statistics.variance(before)):
        return cautious_mean(evaluated)
    shared = variance * max(statistics.correlation(evaluated, before), 0)
    doubt = (_UNLIKE * limit) ** 2 + statistics.variance(trained) / len(trained)
    weight = shared / (shared + doubt) if shared else 0
    mean = (1 - weight) * statistics.fmean(evaluated) + weight * statistics.fmean(trained)
    return float(mean + max(variance - weight * shared, 0) ** 0.5)
