"""What a checkpoint holds. Field names are keys of stored files: changing one needs a migration."""

from dataclasses import dataclass, field
from typing import Any, TypedDict

from paramserver.core.arrays import Array
from paramserver.core.comm.messages import OpenEpisode, Opponent
from paramserver.core.spaces.env_description import EnvDescription
from paramserver.core.spaces.space import Space


@dataclass(frozen=True)
class Segment:
    start: int
    end: int
    token: str

    @property
    def name(self) -> str:
        if not self.token.isalnum():
            raise ValueError("a segment has a bad name")
        return f"rows-{self.start:012d}-{self.token}.msgpack"


class SamplerFields(TypedDict, total=False):
    rng: str
    goals: dict[str, float]
    priorities: Array
    highest: float
    traces: Array
    rewards: dict[str, Any]
    longest_episode: int
    fresh: int
    policies: list[dict[str, Any]]


class StatsFields(TypedDict, total=False):
    episodes: int
    restarts: int
    relaunches: int
    hosts: list[str]
    steps: list[int]
    recent: list[list[float]]
    history: dict[str, Any]
    policies: list[dict[str, Any]]


class EvaluatorFields(TypedDict, total=False):
    last: int
    steps: float
    seconds: float
    began: dict[str, float]
    winner: dict[str, Any] | None
    best: dict[str, Any] | None
    best_policy: bytes | None
    unscored: int | None
    ranked: int | None
    random_returns: list[float] | None
    best_returns: list[float]
    fell_back: bool
    is_endless: bool
    opponent: int | None


@dataclass(frozen=True)
class Manifest:
    """All of a run but the rows of its replay, which are those from `first_row` in `segments`.

    `stated` names the settings that the user chose. The others are defaults.
    """

    settings: dict[str, Any]
    stated: list[str]
    env: EnvDescription
    spaces: tuple[Space, ...]
    state: dict[str, Array]
    steps: int
    updates: int
    seconds: float
    pace: list[Any]
    noise_gain: float
    calls: Array
    episodes: list[OpenEpisode]
    memory: SamplerFields
    tally: StatsFields
    referee: EvaluatorFields
    log: dict[str, int]
    first_row: int
    segments: list[Segment]
    origin: Array
    # For each policy, whether the env has given it action masks. Empty if that is not known.
    masked: list[bool]
    opponents: list[Opponent] = field(default_factory=list)
    earlier_weights: bytes | None = None
