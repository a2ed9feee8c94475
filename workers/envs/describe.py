"""Describes an env as plain data."""

from dataclasses import replace
from typing import Any

import numpy as np
from gymnasium import spaces

from paramserver.core.errors import InputError
from paramserver.core.spaces import convert
from paramserver.core.spaces.actions import ActionLayout
from paramserver.core.spaces.env_description import MAX_AGENTS, Agent, EnvDescription
from paramserver.core.spaces.space import CATEGORICAL, SUPPORTED, Space, label
from workers.envs.layers import attribute, batch_config, holds_single_envs, takes_turns

MASK_KEYS = ("action_mask", "action_masks")
NO_MASK = (
    'If it is no mask, set the env\'s metadata["action_masks"] to False, which also lets a stored '
    "run resume"
)
_IMAGE_BOUNDS = ((0, 255), (0, 1), (-1, 1))
_MOST_CHANNELS = 16
_MOST_ATARI_FRAMES = 108_000
# EnvPool writes "no time limit" as the largest integer.
_NO_LIMIT = 2**31 - 1


def describe(env: Any, time_limit: int | None) -> EnvDescription:
    limit = time_limit or getattr(getattr(env, "spec", None), "max_episode_steps", None)
    one = _spaces(env, _name(env), env.observation_space, env.action_space)
    return _with_goals(env, one, limit)


def describe_vector(env: Any, time_limit: int | None, autoreset: str) -> EnvDescription:
    if not hasattr(env, "single_observation_space") or not hasattr(env, "single_action_space"):
        raise InputError(
            f"{_name(env)} needs a single_observation_space and a single_action_space."
        )
    one = _spaces(env, _name(env), env.single_observation_space, env.single_action_space)
    described = _with_goals(env, one, time_limit or _own_time_limit(env))
    return replace(described, vector_size=int(env.num_envs), autoreset=autoreset)


def _own_time_limit(vector: Any) -> int | None:
    """Its spec is no guide, since the arguments of `make_vec` may overrule that."""
    core = vector.unwrapped
    if holds_single_envs(core):
        limits = attribute(core, "_max_episode_steps")
        return max(limits()) if limits else None
    if hasattr(core, "ale"):
        return _MOST_ATARI_FRAMES
    limit = batch_config(vector).get("max_episode_steps")
    return limit if isinstance(limit, int) and 0 < limit < _NO_LIMIT else None


def describe_agents(env: Any, time_limit: int | None) -> EnvDescription:
    metadata = getattr(env, "metadata", None) or {}
    name, possible = str(metadata.get("name") or _name(env)), getattr(env, "possible_agents", ())
    if not 1 <= len(possible) == len(set(map(str, possible))) <= MAX_AGENTS:
        raise InputError(
            f"{name} must list in possible_agents, once each, all agents that can appear: at "
            f"least 1 and at most {MAX_AGENTS:,}."
        )
    agents = []
    for agent in possible:
        both = env.observation_space(agent), env.action_space(agent)
        agents.append(replace(_spaces(env, f"{agent} in {name}", *both), name=str(agent)))
    first, state = agents[0], _state_space(env)
    return EnvDescription(
        name,
        first.observation_space,
        first.action_space,
        time_limit=time_limit,
        mask_key=first.mask_key,
        ignores_masks=_ignores_masks(env),
        agents=tuple(agents),
        turn_based=takes_turns(env),
        state_space=None if state is None else _space(state, True),
    )


def _state_space(env: Any) -> Any:
    """Where an env has a `state` of its own but no `state_space`, one state shows the shape."""
    if (space := getattr(env, "state_space", None)) is not None:
        return space
    state = getattr(type(getattr(env, "unwrapped", env)), "state", None)
    if not callable(state) or state.__module__.startswith("pettingzoo.utils"):
        return None
    env.reset(seed=0)
    try:
        return spaces.Box(-np.inf, np.inf, convert.numbers("the state", env.state()).shape)
    except Exception:  # Most runs never read it. The first lines say what a central critic reads.
        return None


def _name(env: Any) -> str:
    inner = getattr(env, "unwrapped", env)
    name = getattr(getattr(env, "spec", None), "id", None)
    return str(name or getattr(inner, "old_name", type(inner).__name__))


def _ignores_masks(env: Any) -> bool:
    return (getattr(env, "metadata", None) or {}).get("action_masks") is False


def _spaces(env: Any, name: str, observation_space: Any, action_space: Any) -> Agent:
    observation, action = _space(observation_space, True), _space(action_space, False)
    if unsupported := action.unsupported():
        path, kind = unsupported[0]
        raise InputError(
            f"{label('the action', path)} of {name} is a {kind} space. Actions must be "
            f"{SUPPORTED}, alone or in a Dict or Tuple. Change it with a gymnasium.ActionWrapper."
        )
    if not sum(leaf.size for _, leaf in action.leaves()):
        raise InputError(f"{name} has an empty action space. Give it at least one number.")
    for path, leaf in observation.leaves():
        if leaf.kind in CATEGORICAL and max(abs(b).max(initial=0) for b in leaf.bounds) > 2**24:
            raise InputError(
                f"{label('the observation', path)} of {name} is {leaf}, and its values must lie "
                f"within {2**24:,} of 0. Let them start at 0, or describe them as a Box."
            )
    mask_key = None if _ignores_masks(env) else _mask_key(name, observation, action)
    return Agent(name, observation, action, mask_key)


def _with_goals(env: Any, one: Agent, limit: int | None) -> EnvDescription:
    goals = {"achieved_goal", "desired_goal"} <= set(one.observation_space.keys)
    goals = goals and attribute(env, "compute_reward") is not None
    both = one.observation_space, one.action_space
    return EnvDescription(one.name, *both, goals, limit, one.mask_key, _ignores_masks(env))


def _mask_key(name: str, observation: Space, action: Space) -> str | None:
    """It refuses a mask in the observation that could not be obeyed."""
    if (key := next((key for key in MASK_KEYS if key in observation.keys), None)) is None:
        return None
    actions, space = ActionLayout(action), observation.part(key)
    if actions.continuous:
        raise InputError(f"in {name}, {unobeyed(f'observation[{key!r}]', actions)}.")
    try:
        actions.mask(space.assemble({path: np.ones(leaf.shape) for path, leaf in space.leaves()}))
    except ValueError as error:
        raise InputError(
            f"observation[{key!r}] of {name} cannot be obeyed as a mask: {error}. Let it fit the "
            f"actions. {NO_MASK}."
        ) from None
    return key


def unobeyed(source: str, actions: ActionLayout) -> str:
    return (
        f"{source} cannot be obeyed, since a mask needs discrete actions and not {actions.space}. "
        f"Make the actions Discrete or MultiDiscrete. {NO_MASK}"
    )


def _looks_like_image(box: Space) -> bool:
    """Frames of bytes in a stack, or pixels in another dtype. A table of numbers must not pass."""
    if box.is_byte_image or len(box.shape) not in (2, 3, 4) or not box.size:
        return False
    (low, high), axis = box.bounds, box.height_axis
    same_bounds = low.min() == low.max() and high.min() == high.max()
    is_bytes = box.dtype == np.uint8 and high.min() == 255
    smallest = 32 if len(box.shape) == 2 else 8 if is_bytes else 16
    return bool(
        same_bounds
        and (float(low.flat[0]), float(high.flat[0])) in _IMAGE_BOUNDS
        and min(box.shape[axis : axis + 2]) >= smallest
        and max(box.shape[:axis] + box.shape[axis + 2 :], default=1) <= _MOST_CHANNELS
    )


def _space(space: Any, observed: bool) -> Space:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        named = isinstance(space, spaces.Dict)
        keys: tuple[Any, ...] = tuple(sorted(space.spaces, key=str) if named else range(len(space)))
        parts = tuple(_space(space[key], observed) for key in keys)
        return Space("Dict" if named else "Tuple", keys=keys, parts=parts)
    if isinstance(space, spaces.Box):
        box = Space("Box", np.array(space.low), np.array(space.high))
        return replace(box, image=observed and _looks_like_image(box))
    if isinstance(space, spaces.MultiBinary):
        return Space("MultiBinary", np.zeros(space.shape, np.int8), np.ones(space.shape, np.int8))
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        single = isinstance(space, spaces.Discrete)
        counts = space.n if isinstance(space, spaces.Discrete) else space.nvec
        low, high = (np.array(b, space.dtype) for b in (space.start, space.start + counts - 1))
        return Space("Discrete" if single else "MultiDiscrete", low, high)
    return Space(type(space).__name__)
