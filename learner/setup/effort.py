"""Settles `effort`. Auto is the most that the learner can do while the explorers step."""

from contextlib import suppress

from learner.setup import cost, planner
from learner.setup.rules import Effort
from paramserver.core.comm.client_protocol import TrainRequest
from paramserver.core.config.run_plan import RunPlan
from paramserver.core.errors import InputError
from paramserver.core.spaces.env_description import EnvDescription


def _wanted(request: TrainRequest) -> str:
    named = (source.get("effort", "auto") for source in (request.given, request.stored))
    return next((level for level in named if level != "auto"), "auto")


def needs_timing(request: TrainRequest) -> bool:
    """Whether a new run's plan, or the estimate of its time, depends on the clock."""
    values = request.stored | request.given
    if values.get("deterministic") or planner.is_offline(values):
        return False
    return _wanted(request) != "low"


def plan(request: TrainRequest, env: EnvDescription, machine: planner.Machine) -> RunPlan:
    """For a new run."""

    def at(level: str, reason: str = "", fills_time: bool = False) -> RunPlan:
        return planner.plan(request, env, machine, Effort(level, reason, fills_time))

    if (wanted := _wanted(request)) != "auto":
        return at(wanted)
    if planner.is_offline(request.stored | request.given):
        return at("low")
    if (timing := machine.timing) is None:
        return at("low", "A deterministic run does not read the clock")
    if not timing.is_slow:
        return at("low", "The simulator's steps are quick")
    step = f"A step takes {_milliseconds(timing.step_seconds)}"
    for level in ("high", "medium", "low"):
        with suppress(InputError):  # The algorithm or a given setting may not allow it.
            full = at(level, fills_time=level == "low")
            count = full.steps_at_once
            who = f"{count} {'explorer' if count == full.settings.explorers else 'env'}(s)"
            needed = cost.learner_seconds(full, timing.learner_speed)
            if needed <= (left := timing.step_seconds / count):
                reason = (
                    f"{step}, so {who} leave the learner {_milliseconds(left)} "
                    f"for each, and this effort needs about {_milliseconds(needed)}"
                )
                return at(level, reason, fills_time=True)
    return at("low", f"{step}, but the learner has no time to spare")


def resumed(old: RunPlan, wanted: str) -> Effort:
    """A run keeps what auto chose. Another effort that is asked for is refused later."""
    level = old.settings.effort if wanted == "auto" else wanted
    return Effort(level, old.reasons.get("effort", ""), old.fills_time)


def _milliseconds(seconds: float) -> str:
    return f"{1000 * seconds:,.{0 if seconds >= 0.01 else 1}f} ms"
