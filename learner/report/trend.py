"""Whether a run's returns are rising, have levelled off, fell back or never moved."""

import math

import numpy as np

from learner.report.history import Period

RISING, LEVEL, FELL_BACK, NEVER_MOVED = "rising", "levelled_off", "fell_back", "never_moved"
PERIODS = 5
_FEWEST_EPISODES, _FEWEST_PAIRS = 3, 5
# A difference counts once it is this many standard errors, and this share of all that was gained.
_ERRORS = 3
_FALL, _RISE = 0.3, 0.03
_ROUNDING = 1e-6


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
    periods: list[Period], random: list[float] | None, closing: list[float] | None
) -> str | None:
    """`periods` are the training episodes, which explore. None if there are too few to tell."""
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
    return None if last.mean_return - periods[-3].mean_return > _FALL * gain else LEVEL
