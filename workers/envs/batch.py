"""Envs that step together. A stream is one source of transitions: here, one env."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from paramserver.core.arrays import Array, Columns
from paramserver.core.comm.messages import Call
from paramserver.core.spaces.actions import ActionLayout
from workers.envs.supervised import SupervisedEnv


class StepResult(NamedTuple):
    """Each field has one entry for each stream."""

    reward: Sequence[float]
    terminated: Sequence[bool]
    truncated: Sequence[bool]
    info: Sequence[dict[str, Any]]


class EnvBatch(Protocol):
    """Observations and action masks are written to `into`, with one row for each stream."""

    # Each stream's number in the whole job.
    numbers: list[int]
    # Whether the envs give action masks. It is known after the first reset.
    masked: bool

    def reset(self, streams: Sequence[int], seeds: Sequence[int], into: Columns) -> None: ...

    def step(self, actions: Array, into: Columns, restart: Callable[[int], None]) -> StepResult:
        """`actions` are in the learner's form. An episode's last observation is its true one.

        If a stream's env fails and is rebuilt, `restart` must reset it and replace its action.
        """

    def call(self, call: Call) -> None: ...


class EnvList:
    """An `EnvBatch` of separate envs, stepped one after another."""

    def __init__(self, envs: list[SupervisedEnv]) -> None:
        self._envs, self._actions = envs, ActionLayout(envs[0].description.action_space)
        self.numbers = [env.slot.number for env in envs]
        self.masked = False

    def reset(self, streams: Sequence[int], seeds: Sequence[int], into: Columns) -> None:
        for stream, seed in zip(streams, seeds, strict=True):
            self._envs[stream].reset(seed, into, stream)
        self.masked = self._envs[0].mask_source is not None

    def step(self, actions: Array, into: Columns, restart: Callable[[int], None]) -> StepResult:
        moves, single, outcomes = self._actions.to_env(actions), self._actions.single, []
        for stream, env in enumerate(self._envs):
            while (outcome := env.step(single(moves, stream), into, stream)) is None:
                restart(stream)
                moves = self._actions.to_env(actions)
            outcomes.append(outcome)
        return StepResult._make(zip(*outcomes))  # noqa: B905

    def call(self, call: Call) -> None:
        for env in self._envs:
            env.call(call)
