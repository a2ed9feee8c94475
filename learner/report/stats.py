"""Counts what happens in a run, for the `train` records and the summary."""

import math
import statistics
import time
from collections import deque
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from learner.evaluation.ranking import EvalResult
from learner.report.history import History, SavedHistory
from learner.setup.run_setup import PolicySetup, RunSetup
from paramserver.core.arrays import take
from paramserver.core.comm.messages import Chunk

_RECENT = 100


@dataclass
class SavedStats:
    seconds: float = 0.0
    episodes: int = 0
    restarts: int = 0
    relaunches: int = 0
    other_steps: int = 0
    # Of each explorer. One that a resumed run no longer has stays, so that the steps add up.
    hosts: list[str] = field(default_factory=list)
    steps: list[int] = field(default_factory=list)
    recent: list[list[float]] = field(default_factory=list)
    history: SavedHistory = field(default_factory=SavedHistory)
    by_agent: list[SavedHistory] = field(default_factory=list)


def _history(policy: PolicySetup, saved: SavedHistory) -> History:
    return History(policy.actor.layout.width, policy.actions.size, saved)


class RunStats:
    def __init__(self, setup: RunSetup, saved: SavedStats) -> None:
        self._began = time.monotonic() - saved.seconds
        self.episodes, self.restarts = saved.episodes, saved.restarts
        self.relaunches, self.hosts = saved.relaunches, list(saved.hosts)
        # The simulator's steps that training has not had.
        self.other_steps = saved.other_steps
        self.history = _history(setup.policies[0], saved.history)
        # Of each agent that has a policy of its own.
        stored = saved.by_agent or [SavedHistory()] * len(setup.policies)
        pairs = zip(setup.policies, stored, strict=True)
        self.by_agent = {one.agent: _history(one, own) for one, own in pairs if one.agent}
        # The keys that the envs' infos have shown, and those whose mean has been logged.
        self.info_keys: set[str] = set()
        self.logged_info: set[str] = set()
        new = setup.settings.explorers - len(saved.steps)
        self.steps = np.array(saved.steps + [0] * new, np.int64)
        self.explorer_seconds = self.learner_seconds = 0.0
        self.numbers: dict[str, float] = {}
        # Those of a round that is still open.
        self._unstored = np.zeros_like(self.steps)
        self._agents = setup.env.names
        self._has_opponent = setup.settings.has_opponent
        self._recent = deque(saved.recent, _RECENT)
        self._sums: dict[str, list[float]] = {}
        self._lag: int | None = None

    def arrived(self, explorer: int, chunk: Chunk, updates: int) -> None:
        self._unstored[explorer] += chunk.steps
        self.explorer_seconds += chunk.seconds
        if chunk.oldest >= 0:
            self._lag = max(self._lag or 0, updates - chunk.oldest)
        self.info_keys.update(chunk.info_keys)
        self.logged_info.update(chunk.info)
        for name, (total, count) in chunk.info.items():
            self._add(f"info/{name}", total, count)

    def stored(self, chunk: Chunk) -> None:
        self.steps += self._unstored
        self._unstored[:] = 0
        self.history.add(chunk.rows)
        for place, history in enumerate(self.by_agent.values()):
            own = np.flatnonzero(chunk.rows["env"] % len(self.by_agent) == place)
            history.add(take({name: chunk.rows[name] for name in History.READS}, own))
        if ended := chunk.episodes:
            self.episodes += len(ended["total"])
            if not self._has_opponent:
                self.history.add_returns(ended["total"])
            names = ["total", "length", "success"] + (["returns"] if self._agents else [])
            self._recent.extend(np.column_stack([ended[k][-_RECENT:] for k in names]).tolist())

    def drop_open_round(self, unseen: int) -> None:
        """`unseen` are its steps that have not `arrived`."""
        self.other_steps += int(self._unstored.sum()) + unseen
        self._unstored[:] = 0

    def evaluated(self, result: EvalResult) -> None:
        self.history.add_score(result.env_steps, result.score.returns)
        if self._has_opponent:  # Both sides learn, so only a fixed opponent shows progress.
            self.history.add_returns(np.array(result.score.returns))

    def updated(self, metrics: list[dict[str, float]], gamma: float, seconds: float) -> None:
        """`metrics` are those of each policy."""
        self.learner_seconds += seconds
        self._add("gamma", gamma, 1)
        histories = {f"/{agent}": own for agent, own in self.by_agent.items()} or {"": self.history}
        for (suffix, history), own in zip(histories.items(), metrics, strict=True):
            history.metrics.append(own | {"gamma": gamma})
            for name, value in own.items():
                self._add(name + suffix, value, 1)

    def _add(self, name: str, total: float, count: float) -> None:
        before = self._sums.get(name, (0.0, 0.0))
        self._sums[name] = [before[0] + total, before[1] + count]

    @property
    def seconds(self) -> float:
        """The time of the whole run, earlier jobs included."""
        return time.monotonic() - self._began

    @property
    def episode_length(self) -> float | None:
        return statistics.fmean(episode[1] for episode in self._recent) if self._recent else None

    def take(self) -> dict[str, Any]:
        """Means over the latest episodes, and over whatever else came since the last call."""
        recent = self._recent
        successes = [episode[2] for episode in recent]
        reported = max(successes, default=-1) >= 0
        record = {
            "episodes": self.episodes,
            "episode_return": statistics.fmean(e[0] for e in recent) if recent else None,
            **self._agent_returns(),
            "episode_length": self.episode_length,
            "success_rate": successes.count(1) / len(recent) if reported else None,
            "policy_lag": self._lag,
            "env_restarts": self.restarts,
            **{name: total / count for name, (total, count) in self._sums.items()},
            **{f"user/{name}": value for name, value in self.numbers.items()},
        }
        self._sums, self.numbers, self._lag = {}, {}, None
        return record

    def _agent_returns(self) -> dict[str, float]:
        columns = zip(self._agents, [*zip(*self._recent, strict=False)][3:], strict=False)
        played = {name: [x for x in column if not math.isnan(x)] for name, column in columns}
        return {f"episode_return/{k}": statistics.fmean(v) for k, v in played.items() if v}

    def save(self) -> SavedStats:
        return SavedStats(
            seconds=self.seconds,
            episodes=self.episodes,
            restarts=self.restarts,
            relaunches=self.relaunches,
            other_steps=self.other_steps,
            hosts=list(self.hosts),
            steps=self.steps.tolist(),
            recent=list(self._recent),
            history=self.history.save(),
            by_agent=[history.save() for history in self.by_agent.values()],
        )
