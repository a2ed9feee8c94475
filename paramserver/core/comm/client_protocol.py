"""What passes between rank 0 and whoever asked for the job."""

from dataclasses import dataclass
from typing import Any, Protocol

from paramserver.core.comm.messages import Job
from paramserver.core.events import Event


@dataclass(frozen=True)
class TrainRequest:
    """`given` holds the user's settings, and `stored` those of the run being resumed.

    Both are as `config.describe` writes them.
    """

    job: Job
    given: dict[str, Any]
    stored: dict[str, Any]
    preset: dict[str, Any]
    listening: bool


@dataclass(frozen=True)
class ScoreRequest:
    job: Job
    policy: bytes
    episodes: int


@dataclass(frozen=True)
class CheckRequest:
    job: Job


Request = TrainRequest | ScoreRequest | CheckRequest


@dataclass(frozen=True)
class Checked:
    report: str


@dataclass(frozen=True)
class Trained:
    """`untouched` says that the run had finished before, and that nothing was done."""

    out: str
    summary: dict[str, Any]
    has_band: bool
    untouched: bool = False


@dataclass(frozen=True)
class Notice:
    text: str


@dataclass(frozen=True)
class Began:
    """Training has begun, at `env_steps` of `steps`."""

    text: str
    env_steps: int
    steps: int | None


class Controls(Protocol):
    """The learner's side of `events.Run`."""

    def stop(self) -> None: ...

    def log(self, numbers: dict[str, float]) -> None: ...

    def policy_file(self) -> bytes: ...

    def call_envs(self, method: str, arguments: bytes) -> None: ...


class Client(Protocol):
    def tell(self, news: Notice | Began) -> None: ...

    def deliver(self, events: list[Event], controls: Controls) -> None:
        """Returns once the callback, if there is one, has seen the events."""

    def wants_stop(self) -> bool:
        """Whether a signal has come, or the caller has gone."""
