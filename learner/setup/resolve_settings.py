"""Resolves a run's settings: the user's, then a resumed run's, then the preset, then defaults."""

import dataclasses
import math
from collections.abc import Collection
from typing import Any

from learner.algorithms import ALGORITHMS
from learner.algorithms.base import Algorithm
from learner.setup import env_settings, setting_checks
from learner.setup.user_code import UserCode, is_users
from paramserver.core.comm.client_protocol import TrainRequest
from paramserver.core.config import settings
from paramserver.core.config.settings import Settings
from paramserver.core.errors import InputError
from paramserver.core.formats import from_dict
from paramserver.core.policy.distributions import HEADS
from paramserver.core.spaces.actions import ActionLayout
from paramserver.core.spaces.env_description import EnvDescription
from paramserver.core.spaces.space import Space

Values = dict[str, Any]

_STEPS = 100_000
_ENVS = 8
_ROUND = 2048
# A memory learns discrete actions in half the steps from these. Numbers need the longer rounds.
_SHORT_ROUND = 512
_RECURRENT_SIZE = 64
_IMAGE_SIZE = 40
# Wins and losses are noisy, so an evaluation needs more of them.
_GAMES = 50
# A short budget raises the bottom of `updates_per_step`, to make about this many updates.
_FEWEST_UPDATES = 5000
_NOISE_SCALES = {
    "normal": (0.05, 0.4),
    "ornstein-uhlenbeck": (0.05, 0.3),
    "parameter": (0.1, 0.5),
    "epsilon": (0.01, 0.2),
}
# A default, and the settings that it is worked out from.
_FOLLOWS = {
    "noise_scale": {"action_noise"},
    "steps": {"max_seconds"},
    "updates_per_step": {"steps", "max_seconds"},
    "learning_starts": {"steps", "max_seconds"},
    "rollout_steps": {"envs_per_explorer", "sequence_length"},
}


def following(request: TrainRequest, stated: Collection[str], steps: int) -> TrainRequest:
    """Drops the stored defaults that follow a setting which this job changes.

    `stated` names the settings that the user chose, and `steps` is how far the run has come.
    """
    given, stored = settings.parse(request.given), settings.parse(request.stored)
    unset = map(settings.proper_name, given.get("unset", ()))
    changed = {*settings.differing(given, stored), *unset}
    stale = {name for name, inputs in _FOLLOWS.items() if inputs & changed and name not in stated}
    if steps >= stored.get("learning_starts", 0):
        stale.discard("learning_starts")
    kept = {name: value for name, value in request.stored.items() if name not in stale}
    return dataclasses.replace(request, stored=kept)


def without_effect(given: Values, run: Settings) -> list[str]:
    """A notice for each setting that is allowed, but does nothing in this run."""
    reasons = {}
    if run.eval_every == 0:
        evaluation = ("eval_episodes", "eval_env", "eval_env_kwargs", "eval_opponent")
        reasons = dict.fromkeys(evaluation, "eval_every is 0")
    if not run.layer_norm:
        reasons["layer_norm_depth"] = "layer_norm is off"
    if run.save_every > (run.steps or math.inf):
        reasons["save_every"] = "it is more than steps"
    return [f"{name} has no effect, since {why}." for name, why in reasons.items() if name in given]


def resolve(request: TrainRequest, env: EnvDescription, explorers: int, code: UserCode) -> Values:
    """Every setting that applies to the run. A `buffer_size` of None is left to the sampler."""
    given, stored = settings.parse(request.given), settings.parse(request.stored)
    fixed = env_settings.fixed_by(env, given, stored)
    # The env as each policy meets it.
    views = env.by_agent if fixed["policies"] == "separate" else [env]
    layouts = [ActionLayout(view.action_space) for view in views]
    actions = max(layouts, key=lambda layout: layout.numbers)
    named = {**request.preset, **stored, **given}.get("algo")
    algo = _algorithm(given, named, env, code)
    algorithm = code.algorithm(algo)
    reads = settings.FIELDS.keys() - settings.PER_ALGORITHM | algorithm.defaults.keys()
    for name in sorted(given.keys() - reads):
        users = ", ".join(other for other, cls in ALGORITHMS.items() if name in cls.defaults)
        raise InputError(
            f"{title(algo, algorithm)} would ignore {name}. Omit it, or set algo to one of: "
            f"{users}."
        )

    shared = {name: value for name, value in request.preset.items() if name not in ALGORITHMS}
    preset = settings.parse({**shared, **request.preset.get(algo, {})})
    if "max_seconds" in {**stored, **given}:
        preset["steps"] = None
    stated = {name: value for name, value in {**preset, **stored, **given}.items() if name in reads}
    suited = algorithm.action_defaults(actions)
    if stated.get("init_from"):
        suited.pop("held_actions", None)
    if "her" in reads and stated.get("her", env.has_goals):
        suited |= {"her": True, **algorithm.hindsight_defaults}
    if stated.get("self_play") and env.turn_based and actions.discrete:
        suited |= algorithm.turn_based_defaults
    if any(leaf.is_image for view in views for _, leaf in _read(view.observation_space, stated)):
        suited |= {"image_size": 0 if stated.get("network") else _IMAGE_SIZE}
        suited |= algorithm.image_defaults
    elif given.get("image_size"):
        raise InputError("image_size would be ignored, since no image is read. Leave it out.")
    if any(stated.get(name) for name in settings.OF_THE_CRITIC):
        suited.pop("share_network", None)
    if stated.get("recurrent"):
        suited |= {"recurrent_size": _RECURRENT_SIZE, **algorithm.recurrent_defaults(actions)}
    if stated.get("self_play"):
        suited["eval_episodes"] = _GAMES
    suited = {name: value for name, value in suited.items() if name in reads}
    defaults = {name: field.default for name, field in settings.FIELDS.items() if name in reads}
    defaults |= settings.parse({**algorithm.defaults, **suited, "steps": _STEPS})
    values = {**defaults, **stated, "algo": algo, "explorers": explorers}

    _keep_env_count(values, given, stored)
    values |= fixed
    _fill_in(values, stated, actions, env)
    values["algo_kwargs"] = _options(algo, algorithm, values["algo_kwargs"] or {})
    resolved = Settings(**values)
    for name, reason in (_unread(resolved) | algorithm.check(resolved, actions)).items():
        if name in given:
            raise InputError(f"{name} would be ignored, since {reason}. Change one of the two.")
        values.pop(name, None)
    env_settings.check(resolved, env, algorithm)
    for view, layout in zip(views, layouts, strict=True):
        _algorithm({"algo": algo}, algo, view, code)
        setting_checks.check(resolved, view, layout)
    return values


def title(algo: str, algorithm: type[Algorithm]) -> str:
    """The algorithm's name in messages."""
    return algorithm.__name__ if is_users(algo) else algo


def _algorithm(given: Values, named: str | None, env: EnvDescription, code: UserCode) -> str:
    actions = ActionLayout(env.action_space)
    able = [name for name, cls in ALGORITHMS.items() if cls.head(actions)]
    if named is None or ("algo" not in given and named not in able and not is_users(named)):
        # For purely discrete actions, the actor-critics have to be asked for.
        usual = [name for name in able if actions.numbers or name in ("ppo", "dqn")]
        # A replay goes stale as the other agents learn.
        usual.sort(key=lambda name: bool(env.agents) and name != "ppo")
        wanted = given.keys() & settings.PER_ALGORITHM
        suited = [name for name in usual if wanted <= ALGORITHMS[name].defaults.keys()] or usual
        with_goals = [name for name in suited if "her" in ALGORITHMS[name].defaults]
        return (with_goals if env.has_goals and with_goals else suited)[0]
    algorithm = code.algorithm(named)
    head, name = algorithm.head(actions), title(named, algorithm)
    if head is not None and head not in HEADS:
        raise InputError(f"{name} has the head {head!r}. Use one of: {', '.join(HEADS)}.")
    if head is not None and HEADS[head].fits(actions):
        return named
    others = " or ".join(f"--algo {other}" for other in able)
    if not actions.bounded and named != "dqn" and not is_users(named):
        raise InputError(
            f"{name} needs finite action bounds, but {env.name} has {actions.space}.\n"
            f"Give the Box real bounds, or use {others}."
        )
    raise InputError(f"{name} cannot act in {actions.space}, which {env.name} has. Use {others}.")


def _read(space: Space, stated: Values) -> list[tuple[Any, Space]]:
    """The leaves that the policy or the critic reads."""
    keys = stated.get("observation_keys")
    if keys is None or space.kind != "Dict":
        return space.leaves()
    return space.only((*keys, *stated.get("critic_observation_keys", ()))).leaves()


def _keep_env_count(values: Values, given: Values, stored: Values) -> None:
    """A run that resumes on another number of explorers keeps about as many envs."""
    if "envs_per_explorer" in stored and "envs_per_explorer" not in given:
        before = stored["envs_per_explorer"] * stored.get("explorers", 1)
        values["envs_per_explorer"] = max(before // values["explorers"], 1)


def _fill_in(values: Values, stated: Values, actions: ActionLayout, env: EnvDescription) -> None:
    """The defaults that depend on other settings."""
    if values["envs_per_explorer"] is None:
        values["envs_per_explorer"] = max(_ENVS // values["explorers"], 1)
    envs = values["envs_per_explorer"] * values["explorers"]
    borrowed, length = values.get("replay_from") is not None, values["sequence_length"]
    round_ = _SHORT_ROUND if values["recurrent"] and actions.discrete else _ROUND
    rows, turns = env.transitions_per_step, env.streams_per_env // env.transitions_per_step
    derived = {
        "rollout_steps": math.ceil(max(round_ / (envs * rows), 16 * turns) / length) * length,
        "learning_starts": 0 if borrowed else min((values["steps"] or _STEPS) // 10, 1000),
        "noise_scale": _NOISE_SCALES.get(values.get("action_noise", "")),
    }
    if "layer_norm" in stated:
        derived["layer_norm_depth"] = None
    if "updates_per_step" in values:
        low, high = values["updates_per_step"]
        enough = round(_FEWEST_UPDATES / (values["steps"] or _STEPS), 2)
        derived["updates_per_step"] = max(low, min(enough, high / 2)), high
    values.update({k: value for k, value in derived.items() if k in values and k not in stated})


def _options(algo: str, algorithm: type[Algorithm], given: Values) -> Values | None:
    """All of the algorithm's options, so that a run keeps them if their defaults change."""
    try:
        return dataclasses.asdict(from_dict.build(algorithm.Options, given)) or None
    except InputError:
        options = [
            f"{field.name} ({getattr(field.type, '__name__', field.type)})"
            for field in dataclasses.fields(algorithm.Options)
        ]
        raise InputError(
            f"algo_kwargs {given} do not fit {title(algo, algorithm)}. Its options are: "
            f"{', '.join(options) or 'none'}."
        ) from None


def _unread(run: Settings) -> dict[str, str]:
    unread = {"noise_scale": "action_noise is none"} if run.action_noise == "none" else {}
    if run.recurrent is None:
        unread |= dict.fromkeys(sorted(settings.OF_THE_MEMORY), "recurrent is off")
    if run.eval_every == 0:
        unread |= dict.fromkeys(("stop_at_return", "stop_at_success"), "eval_every is 0")
    return unread
