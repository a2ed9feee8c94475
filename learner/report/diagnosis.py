"""Why a run learnt badly, as far as its own numbers show, and the setting to try."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from learner.report import trend
from learner.report.history import History, Period
from learner.setup.run_setup import PolicySetup, RunSetup
from paramserver.core.spaces.space import label

# The critic is far off once it misses by this many times the size of the real values.
_FAR = 3
_AT_BOUND = 0.85
# Nats for each entry of a Box, which is a spread of about 0.02; and a share of a choice's most.
_LOWEST_ENTROPY, _LOWEST_SHARE = -2.5, 0.03
# These causes are not one policy's.
_OF_THE_RUN = ("no_reward", "zero_sum")


def judge(
    run: RunSetup,
    history: History,
    random: list[float] | None,
    closing: list[float] | None,
    by_agent: Mapping[str, History],
) -> dict[str, Any]:
    """The summary's `learning`. `random` and `closing` are the returns of two evaluations.

    `by_agent` has the history of each agent that has a policy of its own.
    """
    course = trend.judge(history.periods(trend.PERIODS), random, closing, history.scores)
    # A healthy run can have a constant input or a confident policy, so those need a bad result.
    is_bad = course in (trend.NEVER_MOVED, trend.FELL_BACK)
    checks = CHECKS if is_bad else {"no_reward": _no_reward}
    whole = {"": (run.policies[0], history)}
    each = {f"for {one.agent}, ": (one, by_agent[one.agent]) for one in run.policies if one.agent}
    causes: dict[str, str] = {}
    for name, check in checks.items():
        for whose, (one, own) in (whole if name in _OF_THE_RUN else each or whole).items():
            last = own.periods(trend.PERIODS)[-1]
            if name not in causes and (last.steps or name in _OF_THE_RUN):
                causes |= {name: whose + text} if (text := check(one, own, last)) else {}
    for name in (name for name in _OF_THE_RUN if name in causes):
        causes = {name: causes[name]}  # All else follows from that.
    random_return = sum(random) / len(random) if random else None
    return {"random_return": random_return, "trend": course, "causes": causes}


def _no_reward(setup: PolicySetup, history: History, _: Period) -> str | None:
    (low, high), (whole,) = history.reward_range, history.periods(1)
    if low != high or (low and whole.terminations):
        return None
    if not setup.run.plan.on_policy:
        fix = "--held-actions 1"
    elif setup.actions.discrete and setup.actions.size == 1:
        fix = "--algo dqn --held-actions 1"
    elif setup.actions.bounded:
        fix = "--algo sac --held-actions 1"
    else:
        fix = "--ent-coef 0.01"
    return (
        f"every step's reward was {low:g}, so there was nothing to learn from. Add a reward for "
        f"progress towards the goal, or try more --steps or {fix}."
    )


def _zero_sum(setup: PolicySetup, history: History, _: Period) -> str | None:
    (whole,), size = history.periods(1), max(map(abs, history.reward_range))
    if not setup.env.sides or setup.settings.has_opponent or whole.squares > 1e-12 * size**2:
        return None
    return "the two sides' returns always cancel, so their mean cannot show progress. Add " + (
        "--eval-opponent random." if setup.agent else "--self-play."
    )


def _far_values(setup: PolicySetup, history: History, last: Period) -> str | None:
    settings, value = setup.settings, history.latest("value")
    gamma = history.latest("gamma")
    # With hindsight or limits, the critic learns from other rewards than the history has.
    if value is None or gamma is None or settings.her or settings.limits:
        return None

    def horizon(period: Period) -> float:
        ended = period.terminations / period.steps
        return 1 / max(1 - gamma * (1 - ended), 1 / period.steps)

    real, overall = (p.rewards / p.steps * horizon(p) for p in (last, *history.periods(1)))
    size = max(abs(real), abs(overall), *map(abs, history.reward_range))
    if abs(value - real) <= _FAR * size:
        return None
    fix = "a lower --learning-rate or --gamma"
    if isinstance(settings.ent_coef, float | tuple) and not setup.run.plan.on_policy:
        fix = "--ent-coef auto, since the values include the entropy"
    return (
        f"the critic's values are {value:.3g}, but the discounted return is about {real:.3g}. Try "
        f"{fix}."
    )


def _collapsed_entropy(setup: PolicySetup, history: History, _: Period) -> str | None:
    actions, entropy = setup.actions, history.latest("entropy")
    lowest = (_LOWEST_ENTROPY - setup.settings.entropy_annealing) * actions.numbers
    lowest += _LOWEST_SHARE * sum(map(math.log, actions.counts))
    if entropy is None or entropy > lowest:
        return None
    fix = "--target-entropy" if isinstance(setup.settings.ent_coef, str) else "--ent-coef"
    return (
        f"the policy's entropy collapsed to {entropy:.2g}, so it no longer explores. Try a higher "
        f"{fix}, or a lower --learning-rate."
    )


def _stuck_actions(setup: PolicySetup, _: History, last: Period) -> str | None:
    means = last.actions[: setup.actions.numbers] / last.steps
    if not setup.actions.bounded or abs(means).max(initial=0) < _AT_BOUND:
        return None
    entry = int(abs(means).argmax())
    part = next(part for part in setup.actions.parts if entry < part.span.stop)
    return (
        f"entry {entry - part.span.start} of {label('the action', part.path)} is stuck at its "
        f"{'upper' if means[entry] > 0 else 'lower'} bound. Try a lower --learning-rate, or check "
        "the bounds of the action space."
    )


def _constant_inputs(setup: PolicySetup, history: History, _: Period) -> str | None:
    names = setup.layout.entry_names(history.constant_inputs.tolist())
    if not names:
        return None
    return (
        f"{names} never changed. Check that the env updates its observation, and that "
        "--observation-keys has what the policy needs."
    )


CHECKS: dict[str, Callable[[PolicySetup, History, Period], str | None]] = {
    "no_reward": _no_reward,
    "zero_sum": _zero_sum,
    "far_values": _far_values,
    "collapsed_entropy": _collapsed_entropy,
    "stuck_actions": _stuck_actions,
    "constant_inputs": _constant_inputs,
}
