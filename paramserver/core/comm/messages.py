"""Everything that the learner and the explorers say to each other.

    learner:   Job      TimeSteps        Start     Grant  Opponent  EvalEpisode          Stop
    explorer:     Hello         StepTimes    Ready    Chunk           EvalEpisodeResult     Bye

An extra learner gets Job, LearnerSetup, LearnerAddress, LearnerState, a LearnerBatch for each
compiled call, and Stop.
A scoring job has no TimeSteps, Start, Ready, Grant or Chunk. Notes, heartbeats, failures and
OtherSteps come at any time.
"""

import socket
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, dataclass_transform

import numpy as np

from paramserver.core import VERSION
from paramserver.core.arrays import Array
from paramserver.core.config.run_plan import RunPlan
from paramserver.core.errors import InputError
from paramserver.core.formats import codec, from_dict
from paramserver.core.policy.actor import PolicySpec
from paramserver.core.policy.matchup import Contestant, Matchup
from paramserver.core.spaces.env_description import EnvDescription
from paramserver.core.spaces.space import Space
from paramserver.core.system import imports, resources

MAX_BYTES = 2**30
# An evaluation's episode may take `LONG_CAP` steps. Once one has not ended even then, the env is
# taken for endless, and all are cut after `SHORT_CAP`.
SHORT_CAP, LONG_CAP = 10_000, 1_000_000
# Whether an env falls back on the controller depends on so many of its latest episodes.
RECENT_EPISODES = 9
# An explorer that says nothing for this long after `env_timeout` is taken for lost.
_SILENCE_MARGIN = 5.0
_SILENCE_WITHOUT_TIMEOUT = 300.0
# The columns of a chunk that hold one number for each transition. `env` numbers its stream, which
# is one agent in one env: the env's number times its agents, plus the agent's place among them.
ROW = {
    "reward": np.float64,
    "terminated": np.bool_,
    "truncated": np.bool_,
    "env": np.int32,
    "episode": np.int32,
    "step": np.int64,
}


def chunk_seconds(explorers: int) -> float:
    """How much work a chunk holds. A message costs both sides as much as several steps.

    So a job sends 250 a second at most, or up to 1,000 where they would be over 0.5 s old.
    """
    return max(min(max(explorers / 250, 0.05), 0.5), explorers / 1000)


def info_names(log_info: Sequence[str]) -> list[str]:
    """What an episode reports of these keys of its infos."""
    return [f"{key}/{how}" for key in log_info for how in ("sum", "last")]


@dataclass_transform(frozen_default=True, field_specifiers=(field,))
class Message:
    """Each subclass is a frozen dataclass. Its name is its tag on the wire."""

    def __init_subclass__(cls) -> None:
        dataclass(frozen=True)(cls)


class Recipe(NamedTuple):
    """How to build an env. `specs` are the pickled ids that the caller has registered."""

    env: Any
    kwargs: dict[str, Any]
    time_limit: int | None = None
    specs: Sequence[bytes] = ()
    # Whether an opponent will play, so that a game with one of its own must give that side up.
    two_sided: bool = False


class Job(Message):
    """A recipe is the cloudpickle of a `Recipe`.

    A scoring job has no `recipe`, and a check of the cluster has neither.
    """

    version: str
    folder: str
    import_path: list[str]
    recipe: bytes | None
    eval_recipe: bytes | None
    seed: int
    isolate: bool
    max_restarts: int
    env_timeout: float
    learners: int
    argv: list[str]
    # How the caller's environment differs from that with which the ranks started.
    environ: dict[str, str | None] | None = None
    # For one of several trainings: how many share the learner's host, this one included.
    trainings_on_host: int | None = None
    # How many of those come before this one.
    place_on_host: int = 0
    # This many of the last ranks share the learners' cores. They join only if the plan asks.
    spare: int = 0

    @property
    def silence_limit(self) -> float:
        return self.env_timeout + _SILENCE_MARGIN if self.env_timeout else _SILENCE_WITHOUT_TIMEOUT

    def enter(self, rank: int) -> None:
        """Prepares this process to take part in the job."""
        if self.version != VERSION:
            raise InputError(
                f"rank {rank} on {socket.gethostname()} has paramserver {VERSION}, but rank 0 has "
                f"{self.version}. Install one version on every host."
            )
        imports.enter(self.folder, self.import_path, rank)
        sys.argv[:] = self.argv
        resources.share_among(self.trainings_on_host or 1)


class EnvSetup(Message):
    """How to read an env for one policy. `spaces` lay out its observations.

    With `exact`, global generators are seeded at every step, so envs cannot share them.
    `log_info` is read from the env's info, and `keep_info` sends all of that with each row.
    """

    spaces: tuple[Space, ...]
    mask_key: str | None
    exact: bool = False
    log_info: tuple[str, ...] = ()
    keep_info: bool = False
    # What a central critic reads, if there is one.
    central: tuple[Space, ...] = ()
    # The cloudpickle of a rule, whose actions the env takes in place of those that it is given.
    rule: bytes | None = None
    # It is only asked what it would do.
    controller: Contestant | None = None
    # The keys of `log_info` that each row holds too, as the columns `cost/KEY`.
    costs: tuple[str, ...] = ()


class Hello(Message):
    env: EnvDescription


class TimeSteps(Message):
    """Asks how long a step of the explorer's first env takes, while `player` acts."""

    player: Contestant


class StepTimes(Message):
    """A vector env's steps count as one for each of its envs."""

    seconds: list[float]


class CheckEnv(Message):
    """Asks for the `Findings` of a few steps of the explorer's first env."""

    setups: list[EnvSetup]


class Findings(Message):
    """`lengths` are those of the episodes that ended, and `info_keys` those that held numbers."""

    steps: int
    lengths: list[int]
    step_seconds: float
    reset_seconds: float
    info_keys: list[str]
    mask_source: str | None
    problems: list[str]


class OtherSteps(Message):
    """Steps of the simulator that no chunk has. After the `last`, no chunk follows either."""

    count: int
    last: bool = False


class Call(Message):
    """A method to call on every env. `at` is how many steps each env had taken, in rounds."""

    method: str
    arguments: bytes
    at: int = 0


class OpenEpisode(Message):
    """Where one env stands. `actions`, taken since its step `at`, lead back to `checksum`.

    `carry` is the memory of a recurrent policy at that point.
    """

    number: int
    at: int | None = None
    actions: Array | None = None
    checksum: int = 0
    carry: Array | None = None


class ControllerLevel(Message):
    """The mean return and length of its episodes, and the standard deviation of their lengths."""

    total: float
    length: float
    deviation: float


class Guidance(Message):
    """How far an action may be from the controller's, and its level once that is known."""

    leash: float
    level: ControllerLevel | None


class Start(Message):
    """There is one env for each of `episodes`, and one policy for all agents or one for each."""

    explorers: int
    policy_specs: list[PolicySpec]
    setups: list[EnvSetup]
    episodes: list[OpenEpisode]
    calls: Array
    noise: str
    noise_scale: tuple[float, ...]
    held_actions: float | str
    evaluates: bool
    self_play: bool
    # Whether epsilon starts at 1.
    starts_at_random: bool = True
    # With a controller. `shortfalls` are those of the latest episodes of each env in the job.
    guidance: Guidance | None = None
    shortfalls: list[list[float]] = field(default_factory=list)


class Ready(Message):
    """`mask_source` says where the envs have given action masks, if their first reset did.

    An extra learner names the `card` that it would use, and says whether it `has_kernels`.
    """

    mask_source: str | None = None
    eval_env: EnvDescription | None = None
    card: str | None = None
    has_kernels: bool = False


class Grant(Message):
    """Credit up to `limit` steps in all, and maybe a list of each policy's `weights`.

    Until its first weights, an explorer acts at random. Either way, it follows the `guidance` of a
    run with a controller.
    """

    limit: int
    progress: float
    version: int = -1
    weights: bytes | None = None
    calls: list[Call] = field(default_factory=list)
    guidance: Guidance | None = None


class Opponent(Message):
    """For self-play: the weights as they were after `steps`, for one place in the pool."""

    place: int
    steps: int
    weights: bytes


class Chunk(Message):
    """Transitions as columns, in order of time for each stream, and the episodes that they ended.

    `steps` counts the envs' steps, each of which may give several rows or none. `version` is that
    of the weights now held, `oldest` that of the first row. `seconds` is the time spent stepping.
    `info` maps a name to its sum and its count, and `info_keys` has the keys that the envs' infos
    have newly shown.
    """

    rows: dict[str, Array]
    episodes: dict[str, Array]
    steps: int
    version: int
    oldest: int
    seconds: float
    info: dict[str, list[float]] = field(default_factory=dict)
    info_keys: list[str] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.rows["reward"])


class EvalEpisode(Message):
    """One evaluation episode, or in a vector env the `count` from `index` on.

    `matchup` comes with an explorer's first episode of an evaluation. An episode that has not ended
    after `cap` steps, nor after the env's own time limit, is cut off.
    """

    evaluation: int
    index: int
    seed: int
    matchup: Matchup | None
    count: int = 1
    cap: int = SHORT_CAP


class EvalEpisodeResult(Message):
    evaluation: int
    index: int
    total: float
    length: int
    success: bool | None
    capped: bool
    seconds: float
    agent_returns: dict[str, float] = field(default_factory=dict)
    info: dict[str, float] = field(default_factory=dict)


class LearnerSetup(Message):
    """To an extra learner, which answers Ready. `neighbours_before` are learners on its host."""

    plan: RunPlan
    neighbours_before: int
    code: bytes | None


class LearnerAddress(Message):
    address: str


class LearnerState(Message):
    states: list[dict[str, Array]]


class LearnerBatch(Message):
    """An extra learner's part of each policy's batches, for one compiled call."""

    samples: list[dict[str, Any] | None]
    progress: float
    done_before: int


class Probe(Message):
    size: int


class Echo(Message):
    cores: int
    host_cores: int
    load: bytes


class Note(Message):
    text: str
    restart: bool = False


class Failure(Message):
    """`kind` is as `errors.kind_of` gives it."""

    text: str
    kind: str = "RunError"


class Heartbeat(Message):
    host: str = ""
    signal: str | None = None


class Stop(Message):
    pass


class Bye(Message):
    pass


class Absent(Message):
    """This rank's script ended without ever calling `train` or `evaluate`."""


class Group(Message):
    """Makes these `ranks` a world of their own, for as long as the first takes jobs from rank 0.

    `number` counts how often groups have been formed, and `silence_limit` is as a job's.
    """

    ranks: list[int]
    number: int
    silence_limit: float


class Relay(Message):
    """A message between rank 0, as a client, and the first rank of a group."""

    data: bytes


class Shutdown(Message):
    """There will be no more jobs."""


class MessageCodec:
    """Encodes and decodes a closed set of dataclasses, each with the id of its job."""

    def __init__(self, *types: type) -> None:
        self._types = {cls.__name__: cls for cls in types}

    def pack(self, job: int, message: object) -> bytes:
        return codec.encode([job, type(message).__name__, message])

    def unpack(self, data: bytes | bytearray) -> tuple[int, Any]:
        match codec.decode(data):
            case [int(job), str(name), dict(fields)] if name in self._types:
                return job, from_dict.build(self._types[name], fields)
        raise codec.DecodeError("it is not a known message")


BETWEEN_JOBS = (Job, Absent, Group, Shutdown)
WIRE = MessageCodec(*Message.__subclasses__())
