"""Plays evaluation episodes whole, so that only the seed decides each."""

import dataclasses
import math
import random
import time
from collections.abc import Callable

import numpy as np

from paramserver.core.arrays import Array, Columns, Rows
from paramserver.core.comm.messages import EnvSetup, EvalEpisode, EvalEpisodeResult
from paramserver.core.errors import RunError
from paramserver.core.policy import matchup, policy
from paramserver.core.policy.actor import ActorState
from paramserver.core.policy.policy import Policy
from workers.envs.batch import EnvBatch, Episode
from workers.envs.batches import batch_of
from workers.envs.supervised import SupervisedEnv
from workers.players import Player, Players

# Where an env states no time limit, an episode is cut after this many steps.
CAP = 10_000


class EvalRunner:
    def __init__(self, env: SupervisedEnv) -> None:
        self._env = env

    def use(self, policy_file: bytes, opponent: bytes | None = None) -> None:
        self._policy, self._has_opponent = policy.from_bytes(policy_file), opponent is not None
        is_random = opponent in (None, matchup.RANDOM)
        self._opponent = None if is_random else policy.from_bytes(opponent or b"")

    def play(self, task: EvalEpisode, on_step: Callable[[], None]) -> list[EvalEpisodeResult]:
        """`on_step` is called after the reset and after each step."""
        if task.policy is not None:
            self.use(task.policy, task.opponent)
        # The training envs of this process go on from where their global generators were.
        numpy_state, python_state = np.random.get_state(), random.getstate()
        try:
            # The part of an episode before a crash is no score. Its seed might crash again.
            while (played := self._episodes(task, on_step)) is None:
                task = dataclasses.replace(task, seed=task.seed + 1)
            return played
        finally:
            np.random.set_state(numpy_state)
            random.setstate(python_state)

    def _episodes(
        self, task: EvalEpisode, on_step: Callable[[], None]
    ) -> list[EvalEpisodeResult] | None:
        """Of a vector env, the first episode of each of its first envs, so none is favoured."""
        began, env = time.monotonic(), self._env.description
        ours = np.ones(env.streams_per_env, bool)
        if self._has_opponent:
            ours = np.array(env.sides) == task.index % 2
        envs, players = self._set_up(task, ours)
        envs.start([task.seed])
        on_step()
        done: dict[int, Episode] = {}
        for _ in range(env.time_limit or CAP):
            result = envs.step(players.act()["action"])
            if result.failed:
                return None
            on_step()
            if result.ended:
                done = {i: envs.episode(i) for i in result.ended if i < task.count} | done
                if len(done) == task.count:
                    break
                envs.reset(result.ended, [])
        seconds, results = (time.monotonic() - began) / task.count, []
        for i in range(task.count):
            episode = done.get(i, envs.episode(i)).of(ours)
            returns = zip(env.names, episode.returns, strict=False)
            agents = {name: value for name, value in returns if not math.isnan(value)}
            figures = episode.total, episode.length, episode.success, i not in done, seconds
            results.append(EvalEpisodeResult(task.evaluation, task.index + i, *figures, agents))
        return results

    def _set_up(self, task: EvalEpisode, ours: Array) -> tuple[EnvBatch, Players]:
        """The policy plays the agents `ours`, and the opponent the others."""
        env, rng = self._env.description, np.random.default_rng(task.seed + 1)
        # For each agent: the policy, and whether it only says what the env shows.
        seats = []
        for name, is_ours in zip(env.names or [""], ours, strict=True):
            whole = self._policy if is_ours else self._opponent or self._policy
            at_random = task.at_random if is_ours else self._opponent is None
            seats.append((policy.of_agent(whole, name), at_random))
        distinct = list(dict.fromkeys(seats))
        specs = [policy.parts(one)[0].spec for one, _ in (seats if distinct[1:] else distinct)]
        envs = batch_of([self._env], [EnvSetup((s.observation_space,), s.mask_key) for s in specs])
        mapping = np.tile([distinct.index(seat) for seat in seats], envs.size)
        each = [
            _player(one, rng if at_random else None, len(mapping)) for one, at_random in distinct
        ]
        return envs, Players(envs, each, mapping)


def _player(one: Policy, rng: np.random.Generator | None, streams: int) -> Player:
    """It takes the policy's best action, or with `rng` a random one."""
    actor, weights = policy.parts(one)

    def choose(_: Rows, state: ActorState, seen: Columns, first: Array) -> tuple[Array, ActorState]:
        if rng is not None:
            return actor.actions.uniform(rng, len(first), seen.get("mask")), state
        choice, state = actor.step(weights, state, seen, first)
        if not np.isfinite(choice.outputs).all():
            raise RunError("training diverged: the policy's outputs are not finite.")
        return choice.mode(), state

    return Player(actor, choose, streams)
