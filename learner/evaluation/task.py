"""Which explorer plays which evaluation episode."""

import math
import statistics
from collections import defaultdict, deque
from collections.abc import Iterable
from dataclasses import dataclass

from paramserver.core.comm.messages import LONG_CAP, SHORT_CAP, EvalEpisode, EvalEpisodeResult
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
    time_limit: int | None = None
    # It plays the closing episodes too, in place of random actions.
    controller: Contestant | None = None

    @classmethod
    def of(
        cls,
        env: EnvDescription,
        opponent: Contestant | None,
        self_play: bool,
        log_info: tuple[str, ...],
    ) -> "EvalSetup":
        opponent = matchup.opponent_in(env, opponent, self_play)
        return cls(env.vector_size or 1, opponent, log_info, env.time_limit)


class EvalTask:
    """One evaluation of one frozen policy. An explorer gets episodes whenever it is free.

    If an episode has not ended after `cap` steps, `cap` falls to `SHORT_CAP`, and every episode
    that took longer is played again. So the score does not depend on who played which.

    With `at_first`, it plays only so many of the episodes until more are released.
    """

    def __init__(
        self,
        number: int,
        ours: Contestant,
        episode_seeds: list[int],
        explorers: Iterable[int],
        setup: EvalSetup,
        cap: int = LONG_CAP,
        at_first: int | None = None,
    ) -> None:
        self.cap = cap
        self.matchup = Matchup(ours, setup.opponent, setup.log_info)
        self._number, self._setup, width = number, setup, setup.width
        # A vector env gives its envs consecutive seeds.
        self._seeds = [episode_seeds[i - i % width] + i % width for i in range(len(episode_seeds))]
        self._free = deque(explorers)
        self._has_policy: set[int] = set()
        # The first index of each group of episodes that the env plays at once.
        self._withheld = deque(range(0, len(self._seeds), width))
        self._waiting: deque[int] = deque()
        self.release(at_first or len(self._seeds))
        # The simulator's, in all envs of a vector env.
        self.steps = 0
        # For each explorer at work: its order, and the results of it so far.
        self._playing: dict[int, tuple[EvalEpisode, list[EvalEpisodeResult]]] = {}
        # That each explorer has spent on it.
        self.seconds: dict[int, float] = defaultdict(float)
        self._played: dict[int, tuple[EvalEpisode, list[EvalEpisodeResult]]] = {}

    def release(self, episodes: int) -> None:
        for _ in range(min(math.ceil(episodes / self._setup.width), len(self._withheld))):
            self._waiting.append(self._withheld.popleft())

    def hand_out(self) -> list[tuple[int, EvalEpisode]]:
        episodes = []
        while self._free and self._waiting:
            explorer, index = self._free.popleft(), self._waiting.popleft()
            count = min(self._setup.width, len(self._seeds) - index)
            news = None if explorer in self._has_policy else self.matchup
            episode = EvalEpisode(self._number, index, self._seeds[index], news, count, self.cap)
            episodes.append((explorer, episode))
            self._has_policy.add(explorer)
            self._playing[explorer] = episode, []
        return episodes

    def record(self, explorer: int, played: EvalEpisodeResult) -> None:
        if played.evaluation != self._number:
            return
        self.seconds[explorer] += played.seconds
        order, results = self._playing[explorer]
        results.append(played)
        if len(results) < order.count:
            return
        self._played[order.index] = self._playing.pop(explorer)
        self._free.append(explorer)
        self.steps += self._setup.width * max(result.length for result in results)
        if any(result.capped for result in results):
            self.cap = min(self.cap, SHORT_CAP)
        for index, (order, results) in list(self._played.items()):
            if order.cap > self.cap and any(result.length > self.cap for result in results):
                self._waiting.append(index)
                del self._played[index]

    @property
    def done(self) -> bool:
        return not self._waiting and not self._playing

    def score(self) -> Score:
        episodes = [result for index in sorted(self._played) for result in self._played[index][1]]
        successes = [episode.success for episode in episodes if episode.success is not None]
        by_agent = defaultdict(list)
        for name, value in (item for e in episodes for item in e.agent_returns.items()):
            by_agent[name].append(value)
        keys = dict.fromkeys(name for episode in episodes for name in episode.info)
        return Score(
            returns=[episode.total for episode in episodes],
            lengths=[episode.length for episode in episodes],
            seeds=self._seeds[: len(episodes)],
            success_rate=sum(successes) / len(episodes) if successes else None,
            capped=sum(episode.capped for episode in episodes),
            agent_returns={name: statistics.fmean(values) for name, values in by_agent.items()},
            info={name: [e.info.get(name, math.nan) for e in episodes] for name in keys},
        )
