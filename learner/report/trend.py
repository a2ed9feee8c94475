"""Whether a run's returns are rising, have levelled off, fell back or never moved."""

import math
import statistics
from collections.abc import Sequence

import numpy as np

from learner.report.history import Period

RISING, LEVEL, FELL_BACK, NEVER_MOVED = "rising", "levelled_off", "fell_back", "never_moved"
PERIODS = 5
_FEWEST_EPISODES, _FEWEST_PAIRS = 3, 5
# A difference counts once it is this many standard errors, and this share of all that was gained.
_ERRORS = 3
_FALL, _RISE = 0.3, 0.03
# Evaluations that rose by this share may still be rising, even where chance could explain it.
_DOUBT = 0.1
_ROUNDING = 1e-6

# The steps and the returns of each evaluation, all of which played the same episodes.
Scores = Sequence[tuple[int, list[float]]]


def of_returns(returns: list[float]) -> Period:
    totals = np.array(returns)
    return Period(0, 0, 0, len(totals), totals.sum(), totals @ totals, np.zeros(0))


def exceeds(a: Period, b: Period, least: float = 0.0) -> bool:
    error = math.sqrt(a.variance_of_mean + b.variance_of_mean)
    rounding = _ROUNDING * abs(b.mean_return)
    return a.mean_return - b.mean_return > max(_ERRORS * error, least, rounding)


def beats(closing: list[float], random: list[float]) -> bool:
    """Both begin with the same episodes, so the luck of an episode cancels in their differences."""
    gains = [ours - theirs for ours, theirs in zip(closing, random, strict=False)]
    baseline = of_returns(random)
    in_pairs = exceeds(of_returns(gains), of_returns([0.0]), _ROUNDING * abs(baseline.mean_return))
    return (in_pairs and len(gains) >= _FEWEST_PAIRS) or exceeds(of_returns(closing), baseline)


def judge(
    periods: list[Period],
    random: list[float] | None,
    closing: list[float] | None,
    scores: Scores = (),
) -> str | None:
    """None if it cannot be told. What the evaluations show clearly comes first.

    `periods` are the training episodes, which explore, and lag behind the policy.
    """
    of_training = _of_training(periods, random, closing)
    if len(scores) < 2:
        return of_training
    means = [statistics.fmean(returns) for _, returns in scores]
    starts = [periods[0].mean_return] if periods[0].episodes else []
    starts += [statistics.fmean(random)] if random else []
    gain = max(means) - min(means[0], *starts, math.inf)
    *earlier, (steps, last) = scores
    if _leads(scores[int(np.argmax(means))][1], last, _FALL * gain):
        return FELL_BACK
    # The latest evaluations before the last fifth, and before the last two.
    before, long_before = (
        next((returns for at, returns in reversed(earlier) if at <= share * steps), earlier[0][1])
        for share in (1 - 1 / PERIODS, 1 - 2 / PERIODS)
    )
    rise, long_rise = (means[-1] - statistics.fmean(x) for x in (before, long_before))
    is_steady = rise > _RISE * gain and _leads(last, long_before, 3 * _RISE * gain)
    if is_steady or _leads(last, before, _RISE * gain):
        return RISING
    may_rise = rise > _DOUBT * gain or (rise > _RISE * gain and long_rise > 2 * _DOUBT * gain)
    return None if of_training == LEVEL and may_rise else of_training


def _leads(ours: list[float], theirs: list[float], least: float) -> bool:
    """On the same episodes, by more than chance and than `least`."""
    gaps = [a - b for a, b in zip(ours, theirs, strict=False)]
    least = max(least, _ROUNDING * abs(statistics.fmean(theirs)))
    return len(gaps) >= _FEWEST_EPISODES and exceeds(of_returns(gaps), of_returns([0.0]), least)


def _of_training(
    periods: list[Period], random: list[float] | None, closing: list[float] | None
) -> str | None:
    if min(period.episodes for period in periods) < _FEWEST_EPISODES:
        return None
    first, *_, before, last = periods
    peak = max(periods, key=lambda period: period.mean_return)
    starts = [first, of_returns(random)] if random else [first]
    start = min(starts, key=lambda period: period.mean_return)
    beats_random = closing and random and beats(closing, random)
    if not beats_random and not any(exceeds(peak, each) for each in starts):
        return FELL_BACK if exceeds(first, last) else NEVER_MOVED
    gain = peak.mean_return - start.mean_return
    if exceeds(peak, last, _FALL * gain):
        return FELL_BACK
    # A steady rise can be too slow to show between two neighbours.
    steady = before.mean_return < last.mean_return and exceeds(last, periods[-3], 3 * _RISE * gain)
    if steady or exceeds(last, before, _RISE * gain):
        return RISING
    # With few episodes, even a steep rise stays within the errors.
    error = math.sqrt(last.variance_of_mean + periods[-3].variance_of_mean)
    return None if last.mean_return - periods[-3].mean_return + error > _FALL * gain else LEVEL
