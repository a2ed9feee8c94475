"""What passes between rank 0 and whoever asked for the job."""

from collections.abc import Callable
from dataclasses import field
from typing import Any, Protocol

from paramserver.core.comm.messages import Job, Message
from paramserver.core.policy.matchup import Contestant, Matchup
from paramserver.core.score import Score

# The reason for which a search stops a trial.
PRUNED = "pruned"


class TrainRequest(Message):
    """`given` holds the user's settings, and `stored` those of the run being resumed.

    Both are as `toml_file.describe` writes them.
    """

    job: Job
    given: dict[str, Any]
    stored: dict[str, Any]
    preset: dict[str, Any]
    listening: bool
    preset_name: str | None = None
    # Whether this job replaces one that lost a rank.
    relaunched: bool = False
    # The cloudpickle of an algorithm or a network that has no name to import it by.
    code: bytes | None = None
    # That of `eval_opponent`.
    opponent: Contestant | None = None
    # Asks for the `Resolved` settings alone, and writes nothing.
    dry_run: bool = False
    # A dry run that plays a few steps instead, and answers with `Checked`.
    checks_env: bool = False
    controller: Contestant | None = None


class ScoreRequest(Message):
    job: Job
    matchup: Matchup
    episodes: int
    # Whether the policy's run had that setting.
    self_play: bool = False
    # With the job's seed, it decides the episodes.
    purpose: str = "score"
    limits: dict[str, float] = field(default_factory=dict)


class CheckRequest(Message):
    job: Job


Request = TrainRequest | ScoreRequest | CheckRequest


class Checked(Message):
    report: str


class Trained(Message):
    """`untouched` says that the run had finished before, and that nothing was done."""

    out: str
    summary: dict[str, Any]
    on_policy: bool
    untouched: bool = False


class Resolved(Message):
    """Every setting that a training would have, as `toml_file.describe` writes them."""

    settings: dict[str, Any]
    # The fingerprint of the env's code.
    env_code: str | None = None


class Notice(Message):
    text: str


class Claimed(Message):
    """From now on the folder `out` holds this run, so that a relaunch may resume it."""

    out: str


class Began(Message):
    """Training has begun, at `done` of `total` env steps, or of updates if it takes no steps."""

    text: str
    done: int
    total: int | None
    counts_updates: bool = False


News = Notice | Claimed | Began
Response = Trained | Resolved | Score | Checked
# Calls a method of the learner's `RunControls` by its name.
Controls = Callable[..., Any]


class Client(Protocol):
    def tell(self, news: News) -> None: ...

    def deliver(self, events: list[Any], controls: Controls) -> None:
        """Returns once the callback, if there is one, has seen the events."""

    def stop_reason(self) -> str | None:
        """The name of a signal that has come, `caller_gone` or `pruned`."""
