"""Times a few steps of an env, before the run is planned."""

import itertools
import time
from collections.abc import Iterator

import numpy as np

from paramserver.core.policy.matchup import Contestant, Matchup
from workers.envs.batch import EnvBatch, StepResult
from workers.envs.supervised import SupervisedEnv
from workers.eval_runner import EvalRunner
from workers.players import Players

_MOST_STEPS = 6
_SECONDS = 0.2


def timed_steps(envs: EnvBatch, players: Players, seed: int) -> Iterator[tuple[StepResult, float]]:
    """Each step with its seconds. An env whose episode is over is reset before the next one."""
    for count in itertools.count(1):
        actions = players.act()["action"]
        began = time.monotonic()
        result = envs.step(actions)
        yield result, time.monotonic() - began
        if over := result.ended + result.failed:
            envs.reset(over, [seed + count])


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
        for result, taken in timed_steps(envs, players, seed):
            seconds.append(taken / envs.size)
            self.steps += result.steps
            if len(seconds) == _MOST_STEPS or sum(seconds[1:]) * envs.size >= _SECONDS:
                break
        return seconds[1:]
