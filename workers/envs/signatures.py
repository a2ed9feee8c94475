"""Which arguments an env's constructor and `reset` take, and so whether it has the old Gym API."""

import inspect
from collections.abc import Iterable
from typing import Any

import gymnasium

from paramserver.core.errors import InputError
from paramserver.core.system import extras


def unknown_arguments(function: Any, names: Iterable[str]) -> list[str]:
    try:
        parameters = inspect.signature(function).parameters
    except (TypeError, ValueError):
        return []
    takes_any = any(one.kind is one.VAR_KEYWORD for one in parameters.values())
    return [] if takes_any else [name for name in names if name not in parameters]


def modernised(env: Any) -> Any:
    """Puts an env of the old Gym behind Shimmy."""
    seeded = not unknown_arguments(getattr(env, "unwrapped", env).reset, ["seed"])
    if seeded and not type(env.action_space).__module__.startswith("gym."):
        return env
    if not seeded and _has_new_reset(env):
        raise wrong_reset(type(getattr(env, "unwrapped", env)).__name__, "seed")
    try:
        from workers.envs.old_gym import adapt
    except ImportError:
        raise InputError(
            f"{type(env).__name__} has the old Gym API, which needs Shimmy. "
            + extras.install_extra("gym")
        ) from None
    return adapt(env, seeded)


def _has_new_reset(env: Any) -> bool:
    """Whether `reset` returns (observation, info). In the old Gym it returns the observation."""
    if not isinstance(env.action_space, gymnasium.Space):
        return False
    result = getattr(env, "unwrapped", env).reset()
    is_pair = isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)
    space = env.observation_space
    return is_pair and not (isinstance(space, gymnasium.spaces.Tuple) and result in space)


def wrong_reset(owner: str, argument: str) -> InputError:
    return InputError(
        f"{owner}.reset takes no {argument}, which Gymnasium's API passes. Write: "
        "def reset(self, *, seed=None, options=None), and call super().reset(seed=seed) in it."
    )
