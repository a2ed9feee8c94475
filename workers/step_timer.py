"""Times a few steps of an env, before the run is planned."""

import time

import numpy as np

from paramserver.core.policy.matchup import Contestant, Matchup
from workers.envs.supervised import SupervisedEnv
from workers.eval_runner import EvalRunner

_MOST_STEPS = 6
_SECONDS = 0.2


class StepTimer:
    def __init__(self, env: SupervisedEnv) -> None:
        self._env = env
        # The simulator's steps, until whoever counts them sets this back.
        self.steps = 0

    def measure(self, player: Contestant, seed: int) -> list[float]:
        """The seconds of each step but the first, which may compile."""
        runner = EvalRunner(self._env)
        runner.use(Matchup(player))
        envs, players = runner.set_up(seed, np.ones(self._env.description.streams_per_env, bool))
        envs.start([seed])
        seconds: list[float] = []
        while len(seconds) < _MOST_STEPS and sum(seconds[1:]) * envs.size < _SECONDS:
            actions, began = players.act()["action"], time.monotonic()
            result = envs.step(actions)
            seconds.append((time.monotonic() - began) / envs.size)
            self.steps += result.steps
            if over := result.ended + result.failed:
                envs.reset(over, [seed + len(seconds)])
        return seconds[1:]
