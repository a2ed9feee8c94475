"""The env that rank 0 builds for hindsight. It is asked for rewards, and never stepped."""

from typing import Any

from paramserver.core import env_slot
from paramserver.core.comm import env_calls
from paramserver.core.comm.messages import Call
from workers.envs.factory import Factory
from workers.envs.layers import attribute, holds_single_envs


class GoalEnv:
    def __init__(self, recipe: bytes, number: int) -> None:
        with env_slot.building(env_slot.EnvSlot(number, False)):
            self._env = Factory(recipe)()
            if holds_single_envs(vector := self._env):
                vector.close()
                self._env = vector.unwrapped.env_fns[0]()
        self._env.reset(seed=0)
        self.action_space = self._env.action_space
        self.compute_reward: Any = attribute(self._env, "compute_reward")
        ends = attribute(self._env, "compute_terminated")
        # Gymnasium-Robotics' GoalEnv hands down one that only raises.
        self.compute_terminated: Any = None if hasattr(ends, "__isabstractmethod__") else ends

    def call(self, call: Call) -> None:
        """A curriculum may change what counts as reaching a goal."""
        if callable(method := attribute(self._env, call.method)):
            args, kwargs = env_calls.unpack(call.arguments)
            method(*args, **kwargs)

    def close(self) -> None:
        getattr(self._env, "close", lambda: None)()
