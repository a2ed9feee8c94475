"""Which explorer plays which evaluation episode."""

import math
import statistics
from collections import defaultdict, deque
from collections.abc import Iterable
from dataclasses import dataclass

from paramserver.core.comm.messages import EvalEpisode, EvalEpisodeResult
from paramserver.core.policy import matchup
from paramserver.core.policy.matchup import Contestant, Matchup
from paramserver.core.score import Score
from paramserver.core.spaces.env_description import EnvDescription


@dataclass(frozen=True)
class EvalSetup:
    """`width` is how many episodes the env plays at once. `opponent` plays its other side."""

    width: int = 1
    opponent: Contestant | None = None
    log_info: tuple[str, ...] = ()

    @classmethod
    def of(
        cls,
        env: EnvDescription,
        opponent: Contestant | None,
        self_play: bool,
        log_info: tuple[str, ...],
    ) -> "EvalSetup":
        return cls(env.vector_size or 1, matchup.opponent_in(env, opponent, self_play), log_info)


class EvalTask:
    """One evaluation of one frozen policy. An explorer gets episodes whenever it is free."""

    def __init__(
        self,
        number: int,
        ours: Contestant,
        episode_seeds: list[int],
        explorers: Iterable[int],
        setup: EvalSetup,
    ) -> None:
        self.matchup = Matchup(ours, setup.opponent, setup.log_info)
        self._number, self._setup, width = number, setup, setup.width
        # A vector env gives its envs consecutive seeds.
        self._seeds = [episode_seeds[i - i % width] + i % width for i in range(len(episode_seeds))]
        self._free = deque(explorers)
        self._has_policy: set[int] = set()
        self._handed_out = 0
        # That each explorer has spent on it.
        self.seconds: dict[int, float] = defaultdict(float)
        self._played: dict[int, EvalEpisodeResult] = {}

    def hand_out(self) -> list[tuple[int, EvalEpisode]]:
        episodes = []
        while self._free and self._handed_out < len(self._seeds):
            explorer, index = self._free.popleft(), self._handed_out
            count = min(self._setup.width, len(self._seeds) - index)
            news = None if explorer in self._has_policy else self.matchup
            episode = EvalEpisode(self._number, index, self._seeds[index], news, count)
            episodes.append((explorer, episode))
            self._has_policy.add(explorer)
            self._handed_out += count
        return episodes

    def record(self, explorer: int, played: EvalEpisodeResult) -> None:
        if played.evaluation == self._number:
            self._played[played.index] = played
            self.seconds[explorer] += played.seconds
            if (played.index + 1) % self._setup.width == 0:
                self._free.append(explorer)

    @property
    def done(self) -> bool:
        return len(self._played) == len(self._seeds)

    def score(self) -> Score:
        episodes = [self._played[index] for index in range(len(self._seeds))]
        successes = [episode.success for episode in episodes if episode.success is not None]
        by_agent = defaultdict(list)
        for name, value in (item for e in episodes for item in e.agent_returns.items()):
            by_agent[name].append(value)
        keys = dict.fromkeys(name for episode in episodes for name in episode.info)
        return Score(
            returns=[episode.total for episode in episodes],
            lengths=[episode.length for episode in episodes],
            seeds=self._seeds,
            success_rate=sum(successes) / len(episodes) if successes else None,
            capped=sum(episode.capped for episode in episodes),
            agent_returns={name: statistics.fmean(values) for name, values in by_agent.items()},
            info={name: [e.info.get(name, math.nan) for e in episodes] for name in keys},
        )
