"""Envs of the old Gym, through Shimmy. Importing this module needs the extra `gym`."""

from typing import Any

import gym
import gymnasium
import shimmy


class _Legacy:
    """Fills in what Shimmy takes for granted: a `seed`, a `close`, and spaces of the old Gym."""

    def __init__(self, env: Any) -> None:
        self._env = env
        if isinstance(env.action_space, gymnasium.Space):
            self.action_space = self.observation_space = gym.spaces.Discrete(1)

    def __getattr__(self, name: str) -> Any:
        if name in ("seed", "close") and not hasattr(self._env, name):
            return lambda *_: None
        return getattr(self._env, name)


def adapt(env: Any, seeded: bool) -> Any:
    """`seeded` says whether `reset` takes a seed, as it does from Gym 0.26."""
    if seeded:
        return shimmy.GymV26CompatibilityV0(env=env)
    env = env.unwrapped if isinstance(env, gymnasium.Wrapper) else env
    adapted = shimmy.GymV21CompatibilityV0(env=_Legacy(env))
    adapted.spec = None
    adapted.old_name = type(getattr(env, "unwrapped", env)).__name__
    if isinstance(env.action_space, gymnasium.Space):
        adapted.action_space, adapted.observation_space = env.action_space, env.observation_space
    return adapted
