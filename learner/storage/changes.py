"""What may change when a run is resumed, and what follows from each change."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

from learner.setup.run_spec import RunSpec
from learner.setup.user_code import is_users
from learner.storage.manifest import Manifest
from paramserver.core.config import settings
from paramserver.core.errors import InputError
from paramserver.core.spaces.observations import ObservationLayout
from paramserver.core.spaces.space import difference, label

# A run that starts from another's networks takes these over, unless its user gives others.
OF_THE_NETWORKS = (
    "network",
    "net_arch",
    "critic_net_arch",
    "recurrent",
    "recurrent_size",
    "activation_fn",
    "layer_norm",
    "layer_norm_depth",
    "n_critics",
    "normalize_rewards",
    "policies",
    "central_critic",
    "share_network",
    "image_size",
)
# The saved networks and rows depend on these, and on the settings of the observations.
FIXED = ("algo", *OF_THE_NETWORKS, "critic_observation_keys", "her")
_LIMITS = ("steps", "max_seconds", "stop_at_return", "stop_at_success")
# Transitions from before a change of one of these may be wrong after it.
OF_THE_TRANSITIONS = ("env", "env_kwargs")
TRAINING_ENV = (*OF_THE_TRANSITIONS, "max_episode_steps")
ENVS = (*TRAINING_ENV, "eval_env", "eval_env_kwargs")
# Scores from before and after a change of one of these do not compare.
_OF_THE_EVALUATION = ("eval_env", "eval_env_kwargs", "eval_episodes", "eval_opponent", "self_play")
SCORING = (*TRAINING_ENV, *_OF_THE_EVALUATION, "seed")
# These only say how a run begins.
FIRST_JOB = ("init_from", "log_std_init", "presets")


def changed(before: Mapping[str, Any], now: Mapping[str, Any], names: Iterable[str]) -> list[str]:
    """Those of `names` that differ between two sets of described settings."""
    old, new = (settings.parse({name: side.get(name) for name in names}) for side in (before, now))
    return sorted({*settings.differing(old, new), *settings.differing(new, old)})


def unknown(described: Mapping[str, Any], names: Iterable[str]) -> bool:
    """Whether one of `names` could not be stored, so that a change in it would not show."""
    return bool(settings.unsaved(settings.parse({name: described.get(name) for name in names})))


def code_changed(manifest: Manifest, spec: RunSpec) -> bool:
    return manifest.env.code not in (None, spec.env.code)


def is_another_env(manifest: Manifest, spec: RunSpec, has_failed: bool) -> bool:
    """Whether its transitions may differ. An edit after a job that `has_failed` is its repair."""
    named = changed(manifest.settings, spec.describe(), OF_THE_TRANSITIONS)
    before, now = (str(env.code).split()[0] for env in (manifest.env, spec.env))
    if named:  # The same code may have been given under another name.
        return "env_kwargs" in named or before != now
    return manifest.env.code is not None and before != now and not has_failed


def too_late(manifest: Manifest, spec: RunSpec) -> list[str]:
    """The changed settings that only apply to steps which the run has behind it."""
    now, before = spec.settings, manifest.settings
    is_past = {
        "learning_starts": manifest.steps
        >= max(now.learning_starts, before.get("learning_starts", 0)),
        "held_actions": manifest.steps >= settings.HELD_UNTIL * (now.steps or math.inf),
        "ent_coef": str(now.ent_coef).startswith("auto_"),
    }
    return changed(before, spec.describe(), [name for name in is_past if is_past[name]])


def require_resumable(manifest: Manifest, spec: RunSpec, out: str) -> None:
    before = settings.Settings(**settings.parse(manifest.settings))
    for name in (*FIXED, *sorted(settings.OF_THE_INPUTS)):
        old, new = getattr(before, name), getattr(spec.settings, name)
        # The user's code may have moved. The shapes of its state show whether it still fits.
        if old != new and not (name in settings.OF_THE_CODE and all(map(is_users, (old, new)))):
            raise InputError(
                f"the run in {out} has {name} = {old}, and cannot go on with {new}. Omit {name}, "
                "or start a new run with another --out."
            )
    if problem := misfit(manifest, spec):
        raise InputError(
            f"the run in {out} cannot go on in {spec.env.name}, where {problem}. Use the env that "
            "it was trained on, or start a new run with another --out."
        )


def require_room(manifest: Manifest, spec: RunSpec, out: str) -> None:
    """One limit is raised in vain if the other has been reached."""
    for name, used in (("steps", manifest.steps), ("max_seconds", manifest.seconds)):
        limit = getattr(spec.settings, name)
        if limit is not None and used >= limit and asks_for_more(manifest.settings, spec.settings):
            raise InputError(f"the run in {out} has used up its {name} ({limit:g}). Raise it too.")


def asks_for_more(before: dict[str, Any], now: settings.Settings) -> bool:
    """Whether a limit was raised, added or removed."""
    pairs = [(before.get(name), getattr(now, name)) for name in _LIMITS]
    return any(old != new and (None in (old, new) or new > old) for old, new in pairs)


def misfit(manifest: Manifest, spec: RunSpec) -> str | None:
    """How the columns of this run would differ from those of the saved one."""
    if spec.separate and (problem := spec.env.unlike(manifest.env)):
        return problem
    old, new = ObservationLayout(*manifest.spaces).leaves, spec.layout.leaves
    if [leaf.path for leaf in old] != [leaf.path for leaf in new]:
        return f"the run reads {[leaf.name for leaf in new]}, not {[leaf.name for leaf in old]}"
    for a, b in zip(old, new, strict=True):
        if problem := difference(label("observation", a.path), a.space, b.space):
            return problem
        if a.space.is_image and b.space.is_image and a.reading.shrink != b.reading.shrink:
            return f"image_size makes {a.name} {b.image_shape}, not {a.image_shape}"
    return difference("action", manifest.env.action_space, spec.env.action_space)
