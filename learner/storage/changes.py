"""What may change when a run is resumed, found by comparing its stored plan with the new one."""

import math
import shlex
from collections.abc import Iterable

from learner.setup.user_code import is_users
from learner.storage.manifest import Manifest
from paramserver.core.config import settings
from paramserver.core.config.declarations import FIELDS, Values, having
from paramserver.core.config.phases import held_until
from paramserver.core.config.run_plan import RunPlan
from paramserver.core.config.traits import Trait
from paramserver.core.errors import InputError
from paramserver.core.readable import figure
from paramserver.core.spaces.space import difference, label, takes_logged


def changed(old: RunPlan, new: RunPlan, traits: Trait) -> list[str]:
    return settings.changed(old.values, new.values, having(traits))


def unknown(plan: RunPlan, traits: Trait) -> bool:
    """Whether such a setting could not be stored, so that a change in it would not show."""
    return bool(settings.unsaved({name: getattr(plan.settings, name) for name in having(traits)}))


def code_changed(old: RunPlan, new: RunPlan) -> bool:
    return old.env.code not in (None, new.env.code)


def is_another_env(old: RunPlan, new: RunPlan, has_failed: bool) -> bool:
    """Whether its transitions may differ. An edit after a job that `has_failed` is its repair."""
    named = changed(old, new, Trait.TRANSITIONS)
    before, now = (str(plan.env.code).split()[0] for plan in (old, new))
    if named:  # The same code may have been given under another name.
        return "env_kwargs" in named or before != now
    return old.env.code is not None and before != now and not has_failed


def too_late(manifest: Manifest, new: RunPlan, given: Iterable[str]) -> list[str]:
    """The given changes that only apply to steps which the run has behind it."""
    before, now, steps, parts = manifest.plan.settings, new.settings, manifest.steps, manifest.parts
    is_past = {
        "learning_starts": steps >= max(now.learning_starts, before.learning_starts),
        "held_actions": steps >= held_until(now.controller is not None) * (now.steps or math.inf),
        # One whose level is known may still have to step in.
        "controller": parts.replay.samplers[0].handover.done == 1 and not parts.controller.level,
        "demo_updates": steps > 0,
        "ent_coef": str(now.ent_coef).startswith("auto_"),
    }
    return settings.changed(manifest.plan.values, new.values, list(filter(is_past.get, given)))


def require_resumable(old: RunPlan, new: RunPlan, out: str) -> None:
    for name in having(Trait.FIXED):
        before, now = getattr(old.settings, name), getattr(new.settings, name)
        # The user's code may have moved. The shapes of its state show whether it still fits.
        has_moved = Trait.CODE in FIELDS[name].traits and is_users(before) and is_users(now)
        if before != now and not has_moved:
            raise InputError(
                f"the run in {out} has {name} = {before}, and cannot go on with {now}. Omit "
                f"{name}, or start a new run with another --out."
            )
    if old.settings.env is None and new.settings.env is not None:
        raise InputError(
            f"the run in {out} has the spaces of its logs. To go on in an env, start a new run "
            f"with --init-from {shlex.quote(out)} and another --out."
        )
    if not new.on_policy and (key := uncounted_cost(old, new)):
        raise InputError(
            f"the replay in {out} has no costs for the new limit on {key}. Start a new run with "
            f"--init-from {shlex.quote(out)} and another --out."
        )
    if problem := misfit(old, new):
        raise InputError(
            f"the run in {out} cannot go on in {new.env.name}, where {problem}. Use the env that "
            "it was trained on, or start a new run with another --out."
        )


def uncounted_cost(old: RunPlan, new: RunPlan) -> str | None:
    return min((new.settings.limits or {}).keys() - (old.settings.limits or {}), default=None)


def require_room(manifest: Manifest, new: RunPlan, out: str) -> None:
    """One limit is raised in vain if the other has been reached."""
    for name, used in (("steps", manifest.steps), ("max_seconds", manifest.parts.stats.seconds)):
        limit = new.values.get(name)
        if limit and used >= limit and asks_for_more(manifest.plan.values, new):
            raise InputError(
                f"the run in {out} has used up its {name} ({figure(limit)}). Raise it too."
            )


def asks_for_more(before: Values, plan: RunPlan) -> bool:
    """Whether a limit was raised, added or removed."""
    names = [*having(Trait.LIMIT), *(["demo_updates"] if plan.settings.is_offline else [])]
    pairs = [(before.get(name), getattr(plan.settings, name)) for name in names]
    return any(old != new and (None in (old, new) or new > old) for old, new in pairs)


def misfit(old: RunPlan, new: RunPlan) -> str | None:
    """How the columns of the new run would differ from those of the old."""
    if len(new.policies) > 1 and (problem := new.env.unlike(old.env)):
        return problem
    theirs, ours = (plan.policies[0].layout.leaves for plan in (old, new))
    if [leaf.path for leaf in theirs] != [leaf.path for leaf in ours]:
        return f"the run reads {[x.name for x in ours]}, not {[x.name for x in theirs]}"
    for a, b in zip(theirs, ours, strict=True):
        if problem := difference(label("observation", a.path), a.space, b.space):
            return problem
        if a.space.is_image and b.space.is_image and a.reading.shrink != b.reading.shrink:
            return f"image_size makes {a.name} {b.image_shape}, not {a.image_shape}"
    if old.settings.env is None and takes_logged(new.env.action_space, old.env.action_space):
        return None
    return difference("action", old.env.action_space, new.env.action_space)
