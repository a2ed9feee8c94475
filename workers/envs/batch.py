"""Envs that step together. A stream is one source of transitions: one agent in one env."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from paramserver.core.arrays import ALL, Array, Rows
from paramserver.core.comm.messages import Call, EnvSetup
from workers.envs import kinds
from workers.envs.supervised import SupervisedEnv


@dataclass
class Episode:
    """An env's episode so far, by agent. One that has taken no part has a return of NaN."""

    returns: list[float]
    successes: list[bool | None]
    length: int = 0

    @property
    def success(self) -> bool | None:
        """Of all agents that speak of it."""
        said = [success for success in self.successes if success is not None]
        return all(said) if said else None

    @property
    def total(self) -> float:
        """The mean over the agents that took part."""
        present = [value for value in self.returns if not math.isnan(value)]
        return sum(present) / len(present) if present else 0.0

    def pay(self, agent: int, reward: float) -> None:
        before = self.returns[agent]
        self.returns[agent] = reward if math.isnan(before) else before + reward

    def of(self, chosen: Array) -> "Episode":
        """As if only the `chosen` agents had taken part."""
        successes = [
            said if kept else None for said, kept in zip(self.successes, chosen, strict=True)
        ]
        return Episode(np.where(chosen, self.returns, math.nan).tolist(), successes, self.length)


class StepResult(NamedTuple):
    """The transitions that a step has completed: one for each of `streams`.

    Each began at its stream's latest action. `step` is its place in its agent's episode, and `info`
    may be empty if nothing reads it.
    """

    streams: Rows
    reward: Any
    terminated: Any
    truncated: Any
    step: Any
    info: Sequence[dict[str, Any]]
    # How many envs took a step.
    steps: int
    # The envs whose episode is over, and those that failed and were rebuilt. Both need a reset.
    ended: list[int]
    failed: list[int]
    # The streams that were paid after their agent had left, each with its reward.
    late_rewards: Sequence[tuple[int, float]] = ()

    @classmethod
    def of(cls, streams: Rows, rows: list[tuple[Any, ...]], *rest: Any) -> "StepResult":
        columns: Any = zip(*rows, strict=True) if rows else [()] * 5
        return cls(streams, *columns, *rest)


class EnvBatch(ABC):
    """`seen` has each stream's latest observation, and its mask once an env has given one.

    It is replaced, and never changed.
    """

    # Whether a step may return before any env has finished one.
    is_concurrent = False

    def __init__(self, envs: list[SupervisedEnv], setups: list[EnvSetup]) -> None:
        self._envs, self.description = envs, envs[0].description
        self.size = self.description.vector_size or len(envs)
        for env in envs:
            env.configure(setups)
        self.seen = kinds.empty_columns(self.description, setups, self.size)
        # The streams that need an action for the next step.
        self.acting: Rows = ALL

    def start(self, seeds: list[int]) -> None:
        """Begins an episode in every env, whatever it was doing."""
        self.reset(list(range(self.size)), seeds)

    @abstractmethod
    def reset(self, envs: list[int], seeds: list[int]) -> None:
        """For the envs that the last step has ended or lost."""

    def allow(self, steps: float, may_wait: bool) -> None:  # noqa: B027
        """Before each step: how many more the explorer's credit has room for."""

    def close(self) -> None:  # noqa: B027
        """It leaves the envs open."""

    @abstractmethod
    def step(self, actions: Array) -> StepResult:
        """`actions` has a row for each stream, in the learner's form.

        Afterwards `seen` has the true last observation of an episode that has ended.
        """

    @abstractmethod
    def episode(self, env: int) -> Episode: ...

    def is_first(self) -> Array:
        """For each stream, whether its observation begins its episode."""
        return np.array([self.episode(env).length == 0 for env in range(self.size)])

    def ask_controller(self) -> Array:
        """What it would do in each of the `acting` streams. Ask it once for each step."""
        envs, is_first = np.arange(self.size)[self.acting].tolist(), self.is_first().tolist()
        return np.concatenate([self._envs[i].ask_controller([0], [is_first[i]]) for i in envs])

    def call(self, call: Call) -> None:
        for env in self._envs:
            env.call(call)
