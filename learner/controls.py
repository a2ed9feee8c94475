"""Carries out what a callback asks of its run."""

import math

from learner.replay.goals import GoalEnv
from learner.state import RunState
from paramserver.core.comm.messages import Call


class RunControls:
    def __init__(self, run: RunState, goal_env: GoalEnv | None) -> None:
        self._run, self._goal_env = run, goal_env
        self.stop_wanted = False

    def __call__(self, method: str, *arguments: object) -> object:
        return getattr(self, method)(*arguments)

    def stop(self) -> None:
        self.stop_wanted = True

    def log(self, numbers: dict[str, float]) -> None:
        self._run.stats.numbers |= {k: v for k, v in numbers.items() if math.isfinite(v)}

    def policy_file(self) -> bytes:
        return self._run.policy_file()

    def call_envs(self, method: str, arguments: bytes) -> None:
        call = Call(method, arguments, self._run.episodes.clock)
        self._run.server.calls.append(call)
        if self._goal_env is not None:
            self._goal_env.call(call)
