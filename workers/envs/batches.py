"""The `EnvBatch` of each kind of env."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from paramserver.core.arrays import ALL, Array, Columns, copy, where
from paramserver.core.comm.messages import EnvSetup
from paramserver.core.spaces.actions import ActionLayout
from workers.envs import infos
from workers.envs.batch import EnvBatch, Episode, StepResult
from workers.envs.multi_agent import Report
from workers.envs.supervised import SupervisedEnv
from workers.envs.vector import VectorOutcome


def batch_of(envs: list[SupervisedEnv], setups: list[EnvSetup]) -> EnvBatch:
    env = envs[0].description
    return (VectorBatch if env.vector_size else AgentBatch if env.agents else EnvList)(envs, setups)


class EnvList(EnvBatch):
    """Single envs, stepped one after another."""

    def __init__(self, envs: list[SupervisedEnv], setups: list[EnvSetup]) -> None:
        super().__init__(envs, setups)
        self._actions = ActionLayout(self.description.action_space)
        self._episodes = [Episode([0.0], [None]) for _ in envs]

    def reset(self, envs: list[int], seeds: list[int]) -> None:
        self.seen = copy(self.seen)
        for index, seed in zip(envs, seeds, strict=True):
            self._envs[index].reset(seed, self.seen, index)
            self._episodes[index] = Episode([0.0], [None])

    def step(self, actions: Array) -> StepResult:
        moves = self._actions.each(actions)
        into = self.seen = copy(self.seen)
        # Code that runs between two steps of a simulator finds the caches cold, so little does.
        outcomes = [env.step(moves[index], into, index) for index, env in enumerate(self._envs)]
        return self._transitions(range(self.size), outcomes)

    def _transitions(self, envs: Sequence[int], outcomes: list[Any]) -> StepResult:
        rows, ended, failed = [], [], []
        for index, outcome in zip(envs, outcomes, strict=True):
            episode = self._episodes[index]
            if outcome is None:
                failed.append(index)
                continue
            reward, terminated, truncated, info = outcome
            rows.append((reward, terminated, truncated, episode.length, info))
            episode.length += 1
            episode.returns[0] += reward
            if info:
                episode.successes[0] = infos.success(info, episode.successes[0])
            if terminated or truncated:
                ended.append(index)
        streams = ALL if len(rows) == self.size else np.setdiff1d(envs, failed).astype(int)
        return StepResult.of(streams, rows, len(rows), ended, failed)

    def episode(self, env: int) -> Episode:
        return self._episodes[env]


class VectorBatch(EnvBatch):
    """One vector env, which takes a seed only when all of its envs start together."""

    def __init__(self, envs: list[SupervisedEnv], setups: list[EnvSetup]) -> None:
        super().__init__(envs, setups)
        self._actions = ActionLayout(self.description.action_space)
        self._outcome: VectorOutcome | None = None

    def start(self, seeds: list[int]) -> None:
        self.seen, self.acting = copy(self.seen), ALL
        self._envs[0].reset(seeds[0], self.seen, 0)
        self._returns, self._lengths = np.zeros(self.size), np.zeros(self.size, np.int64)
        self._success = np.full(self.size, -1)

    def reset(self, envs: list[int], seeds: list[int]) -> None:
        if self._outcome is None:
            self.start(seeds)
            return
        ended = np.array(envs)
        self._returns[ended], self._lengths[ended], self._success[ended] = 0, 0, -1
        if first := self._outcome.first:
            self.seen = dict(first)

    def step(self, actions: Array) -> StepResult:
        into: Columns = {name: np.empty_like(column) for name, column in self.seen.items()}
        if (result := self._envs[0].step(self._actions.to_env(actions), into, 0)) is None:
            self._outcome = None
            return StepResult.of(np.zeros(0, int), [], 0, [], list(range(self.size)))
        self.seen, self._outcome = into, VectorOutcome(*result)
        stepped, resetting, reward, terminated, truncated, success, info, _ = result
        streams, step = where(stepped), self._lengths
        self._returns += reward
        self._lengths = step + stepped
        np.copyto(self._success, success, where=stepped & (success >= 0))
        ended = terminated | truncated
        # All envs get an action, but that of one that only resets must leave no trace.
        self.acting = where(~resetting)
        info = [info[index] for index in np.flatnonzero(stepped)] if info else []
        columns: Any = (column[streams] for column in (reward, terminated, truncated, step))
        steps, envs = int(np.count_nonzero(stepped)), np.flatnonzero(ended).tolist()
        return StepResult._make((streams, *columns, info, steps, envs, [], ()))

    def episode(self, env: int) -> Episode:
        success = None if self._success[env] < 0 else bool(self._success[env])
        return Episode([float(self._returns[env])], [success], int(self._lengths[env]))

    def is_first(self) -> Array:
        return np.asarray(self._lengths == 0)

    def ask_controller(self) -> Array:
        streams = np.arange(self.size)[self.acting]
        shown = self._envs[0].ask_controller(streams.tolist(), self.is_first()[streams].tolist())
        return shown.reshape(len(streams), self._actions.size)


class AgentBatch(EnvBatch):
    """PettingZoo envs. A transition is complete when its agent next gets an observation."""

    def __init__(self, envs: list[SupervisedEnv], setups: list[EnvSetup]) -> None:
        super().__init__(envs, setups)
        agents = self.description.agents
        self._agents = len(agents)
        self._actions = [ActionLayout(agent.action_space) for agent in agents[: len(setups)]]
        self._episodes = [Episode([], []) for _ in envs]
        # In each env, the places of the agents that act next.
        self._turns: list[list[int]] = [[] for _ in envs]
        # How many actions each stream has taken in its episode.
        self._taken = [0] * (len(envs) * len(agents))

    def reset(self, envs: list[int], seeds: list[int]) -> None:
        self.seen = copy(self.seen)
        for index, seed in zip(envs, seeds, strict=True):
            first = index * self._agents
            self._episodes[index] = Episode([math.nan] * self._agents, [None] * self._agents)
            self._taken[first : first + self._agents] = [0] * self._agents
            reports, _ = self._envs[index].reset(seed, self.seen, first)
            self._note(index, reports, [], [])
        self._find_acting()

    def step(self, actions: Array) -> StepResult:
        count, policies = self._agents, len(self._actions)
        moves = [
            layout.each(actions[policy::policies, : layout.size])
            for policy, layout in enumerate(self._actions)
        ]
        self.seen = copy(self.seen)
        rows: list[tuple[Any, ...]] = []
        streams: list[int] = []
        ended, failed, late = [], [], []
        for index, env in enumerate(self._envs):
            chosen = {}
            for place in self._turns[index]:
                row, policy = divmod(index * count + place, policies)
                chosen[place] = moves[policy][row]
                self._taken[index * count + place] += 1
            if (outcome := env.step(chosen, self.seen, index * count)) is None:
                failed.append(index)
                continue
            self._episodes[index].length += 1
            reports, of_absent = outcome
            for place, reward in of_absent:
                self._episodes[index].pay(place, reward)
                late.append((index * count + place, reward))
            # An agent that is back has not acted yet, so its reward is for what it did before.
            paid = ((index * count + report[0], report[1]) for report in reports if report[1])
            late += [(stream, reward) for stream, reward in paid if not self._taken[stream]]
            self._note(index, reports, streams, rows)
            if not self._turns[index]:
                ended.append(index)
        self._find_acting()
        steps = self.size - len(failed)
        return StepResult.of(np.array(streams, int), rows, steps, ended, failed, late)

    def _note(self, env: int, reports: list[Report], streams: list[int], rows: list[Any]) -> None:
        """Adds to `streams` and `rows`. A reward before an agent's first action gives no row."""
        episode, turn = self._episodes[env], []
        for place, reward, terminated, truncated, info in reports:
            stream = env * self._agents + place
            episode.pay(place, reward)
            if info:
                episode.successes[place] = infos.success(info, episode.successes[place])
            if taken := self._taken[stream]:
                streams.append(stream)
                rows.append((reward, terminated, truncated, taken - 1, info))
            if terminated or truncated:
                self._taken[stream] = 0
            else:
                turn.append(place)
        self._turns[env] = turn

    def _find_acting(self) -> None:
        turns = enumerate(self._turns)
        acting = [env * self._agents + place for env, places in turns for place in places]
        self.acting = ALL if len(acting) == len(self._taken) else np.array(acting, int)

    def episode(self, env: int) -> Episode:
        return self._episodes[env]

    def is_first(self) -> Array:
        return np.asarray(np.array(self._taken) == 0)
