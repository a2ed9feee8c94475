"""Describes a Gymnasium env as plain data."""

from typing import Any

import numpy as np
from gymnasium import spaces

from paramserver.core.comm.messages import EnvDescription
from paramserver.core.errors import InputError
from paramserver.core.spaces.space import Path, Space, label
from workers.envs.factory import attribute

_FIXED = "Box, Discrete, MultiDiscrete or MultiBinary"


def describe(env: Any, time_limit: int | None) -> EnvDescription:
    spec = getattr(env, "spec", None)
    inner = getattr(env, "unwrapped", env)
    name = getattr(spec, "id", None) or getattr(inner, "old_name", type(inner).__name__)
    observation = _space(env.observation_space, name, "observation", ())
    action = _space(env.action_space, name, "action", ())
    if action.low is None:
        raise InputError(
            f"{name} has a {action.kind} action space. Actions must be one {_FIXED}: "
            "flatten them with a gymnasium.ActionWrapper."
        )
    if not action.size or not sum(leaf.size for _, leaf in observation.leaves()):
        raise InputError(f"{name} has an empty space. Give it at least one number each way.")
    goals = {"achieved_goal", "desired_goal"} <= set(observation.keys)
    goals = goals and attribute(env, "compute_reward") is not None
    limit = time_limit or getattr(spec, "max_episode_steps", None)
    return EnvDescription(name, observation, action, goals, limit)


def _space(space: Any, env: str, role: str, path: Path) -> Space:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        named = isinstance(space, spaces.Dict)
        keys: tuple[Any, ...] = tuple(sorted(space.spaces, key=str) if named else range(len(space)))
        parts = tuple(_space(space[key], env, role, (*path, key)) for key in keys)
        return Space("Dict" if named else "Tuple", keys=keys, parts=parts)
    if isinstance(space, spaces.Box):
        return Space("Box", np.array(space.low), np.array(space.high))
    if isinstance(space, spaces.MultiBinary):
        return Space("MultiBinary", np.zeros(space.shape, np.int8), np.ones(space.shape, np.int8))
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        single = isinstance(space, spaces.Discrete)
        counts = space.n if isinstance(space, spaces.Discrete) else space.nvec
        low, high = (np.array(b, space.dtype) for b in (space.start, space.start + counts - 1))
        return Space("Discrete" if single else "MultiDiscrete", low, high)
    raise InputError(
        f"{label(role, path)} of {env} is a {type(space).__name__} space, which is not supported. "
        f"Wrap the env so that every part has a fixed size: {_FIXED}, alone or in a Dict or Tuple."
    )
