"""What a callback is told, and what it can do about it."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Protocol

if TYPE_CHECKING:
    from paramserver.core.policy.policy import Policy


class Run(Protocol):
    """The run that an event came from. It can be used until the callback returns."""

    def stop(self) -> None:
        """Ends the run in good order, with the status `stopped`."""

    def log(self, **numbers: float) -> None:
        """Adds numbers to the next `train` record, as `user/<name>`."""

    def policy(self) -> "Policy":
        """A copy of the current policy."""

    def call_envs(self, method: str, /, *args: Any, **kwargs: Any) -> None:
        """Calls a method on every training env, with that explorer's next credit."""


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


@dataclass(frozen=True)
class Evaluation(Event):
    """An evaluation has ended. `env_steps` is where the run stood when the policy was frozen."""

    kind = "evaluation"
    mean_return: float
    success_rate: float | None
    returns: list[float]
    best: bool


def attach(event: Event, run: Run) -> None:
    event.__dict__["_run"] = run
