"""Carries out what a callback asks of its run."""

import math
from collections.abc import Callable

from learner.replay.goals import GoalEnv
from learner.state import RunState
from paramserver.core.comm.env_calls import MAX_BYTES, MAX_CALLS
from paramserver.core.comm.messages import Call


class RunControls:
    def __init__(self, run: RunState, goal_env: GoalEnv | None, say: Callable[[str], None]) -> None:
        self._run, self._goal_env, self._say = run, goal_env, say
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
        if self._run.server.call_envs(call):
            self._say(
                f"the run keeps only the latest calls of {method}, up to {MAX_CALLS:,} or "
                f"{MAX_BYTES >> 20} MiB, to repeat on an env that is restarted or resumed. Let "
                "each call set a value, and not add to one."
            )
        if self._goal_env is not None:
            self._goal_env.call(call)
