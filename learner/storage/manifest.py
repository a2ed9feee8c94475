"""What a checkpoint holds. Field names are keys of stored files: changing one needs a migration."""

from dataclasses import dataclass, field

from learner.evaluation.ranking import SavedEvaluator
from learner.replay.controller_record import ControllerRecord
from learner.replay.multipliers import Multiplier
from learner.replay.replay import SavedReplay
from learner.report.stats import SavedStats
from learner.server.parameter_noise import FIRST_GAIN
from learner.server.parameter_server import SavedServer
from paramserver.core.arrays import Columns
from paramserver.core.comm.messages import OpenEpisode, Opponent
from paramserver.core.config.run_plan import RunPlan


def manifest_name(number: int) -> str:
    return f"state-{number:06d}.msgpack"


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


@dataclass(frozen=True)
class SavedParts:
    """A record for each part of a run. The defaults are those of a new run."""

    server: SavedServer = field(default_factory=SavedServer)
    replay: SavedReplay = field(default_factory=SavedReplay)
    stats: SavedStats = field(default_factory=SavedStats)
    evaluator: SavedEvaluator = field(default_factory=SavedEvaluator)
    episodes: list[OpenEpisode] = field(default_factory=list)
    opponents: list[Opponent] = field(default_factory=list)
    noise_gain: float = FIRST_GAIN
    multipliers: dict[str, Multiplier] = field(default_factory=dict)
    controller: ControllerRecord = field(default_factory=ControllerRecord)


@dataclass(frozen=True)
class Manifest:
    """All of a run but the rows of its replay, which lie in `segments`.

    `states` has each policy's training state, and `log_bytes` is how long its log was.
    """

    plan: RunPlan
    states: list[Columns]
    parts: SavedParts
    log_bytes: int
    segments: list[Segment]
    # Those in the folder's copy of the demonstrations, or 0 if one file holds them all.
    demo_rows: int = 0

    @property
    def steps(self) -> int:
        return self.parts.server.steps
