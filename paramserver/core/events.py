"""What a callback is told, and what it can do about it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, ClassVar, SupportsFloat

from paramserver.core.comm import env_calls
from paramserver.core.comm.client_protocol import Controls
from paramserver.core.errors import InputError
from paramserver.core.policy.policy import Policy, from_bytes


class Run:
    """The run that an event came from. It can be used until the callback returns."""

    def __init__(self, controls: Controls) -> None:
        self._controls = controls

    def stop(self) -> None:
        """Ends the run in good order, with the status `stopped`."""
        self._controls("stop")

    def log(self, **numbers: SupportsFloat) -> None:
        """Adds numbers to the next `train` record, as `user/<name>`."""
        self._controls("log", {name: float(value) for name, value in numbers.items()})

    def policy(self) -> Policy:
        """A copy of the current policy."""
        return from_bytes(self._controls("policy_file"))

    def call_envs(self, method: str, /, *args: Any, **kwargs: Any) -> None:
        """Calls a method on every training env, with that explorer's next credit."""
        if not isinstance(method, str):
            raise InputError('call_envs takes a method\'s name, as in call_envs("set_level", 2).')
        self._controls("call_envs", method, env_calls.pack(args, kwargs))


@dataclass(frozen=True)
class Event:
    """`env_steps` counts the steps of the whole job so far."""

    kind: ClassVar[str]
    env_steps: int

    @property
    def run(self) -> Run:
        run: Run = self.__dict__["_run"]
        return run


@dataclass(frozen=True)
class Progress(Event):
    """Before the first step, and then about once a second. `metrics` is the `train` record."""

    kind = "progress"
    updates: int
    seconds: float
    metrics: dict[str, Any]


@dataclass(frozen=True)
class Episode(Event):
    """A training episode has ended, in the env of slot number `env`."""

    kind = "episode"
    env: int
    episode_return: float
    length: int
    success: bool | None
    agent_returns: dict[str, float] = field(default_factory=dict)
    info: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Evaluation(Event):
    """An evaluation has ended. `env_steps` is where the run stood when the policy was frozen."""

    kind = "evaluation"
    mean_return: float
    success_rate: float | None
    returns: list[float]
    best: bool
    agent_returns: dict[str, float] = field(default_factory=dict)
    info: dict[str, float] = field(default_factory=dict)
    closing: bool = False
    # 0 if the policy kept the run's limits, and else how far it was from that.
    excess: float = 0.0


@contextmanager
def attached(event: Event, controls: Controls) -> Iterator[None]:
    """Makes `event.run` work inside the block."""
    run = event.__dict__["_run"] = Run(controls)
    try:
        yield
    finally:
        run._controls = _expired


def _expired(*_: object) -> None:
    raise InputError("event.run works only inside the callback that got the event.")
