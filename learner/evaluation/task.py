"""Which explorer plays which evaluation episode."""

import statistics
from collections import defaultdict, deque
from collections.abc import Iterable
from dataclasses import dataclass

from paramserver.core.comm.messages import EvalEpisode, EvalEpisodeResult
from paramserver.core.policy import matchup
from paramserver.core.score import Score
from paramserver.core.spaces.env_description import EnvDescription


@dataclass(frozen=True)
class EvalSetup:
    """`width` is how many episodes the env plays at once. `opponent` plays its other side."""

    width: int = 1
    opponent: bytes | None = None

    @classmethod
    def of(cls, env: EnvDescription, opponent: bytes | None, self_play: bool) -> "EvalSetup":
        return cls(env.vector_size or 1, matchup.opponent_in(env, opponent, self_play))


class EvalTask:
    """One evaluation of one frozen policy. An explorer gets episodes whenever it is free."""

    def __init__(
        self,
        number: int,
        policy: bytes,
        episode_seeds: list[int],
        explorers: Iterable[int],
        setup: EvalSetup,
        at_random: bool = False,
    ) -> None:
        self.policy, self.at_random = policy, at_random
        self._number, self._setup, width = number, setup, setup.width
        # A vector env gives its envs consecutive seeds.
        self._seeds = [episode_seeds[i - i % width] + i % width for i in range(len(episode_seeds))]
        self._free = deque(explorers)
        self._has_policy: set[int] = set()
        self._handed_out, self.seconds = 0, 0.0
        self._played: dict[int, EvalEpisodeResult] = {}

    def hand_out(self) -> list[tuple[int, EvalEpisode]]:
        episodes = []
        while self._free and self._handed_out < len(self._seeds):
            explorer, index = self._free.popleft(), self._handed_out
            count, known = (
                min(self._setup.width, len(self._seeds) - index),
                explorer in self._has_policy,
            )
            policy, opponent = (None, None) if known else (self.policy, self._setup.opponent)
            which = self._number, index, self._seeds[index]
            episode = EvalEpisode(*which, policy, self.at_random, opponent, count)
            episodes.append((explorer, episode))
            self._has_policy.add(explorer)
            self._handed_out += count
        return episodes

    def record(self, explorer: int, played: EvalEpisodeResult) -> None:
        if played.evaluation == self._number:
            self._played[played.index] = played
            self.seconds += played.seconds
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
        return Score(
            returns=[episode.total for episode in episodes],
            lengths=[episode.length for episode in episodes],
            seeds=self._seeds,
            success_rate=sum(successes) / len(episodes) if successes else None,
            capped=sum(episode.capped for episode in episodes),
            agent_returns={name: statistics.fmean(values) for name, values in by_agent.items()},
        )
