"""Which explorer plays which evaluation episode."""

from collections import deque
from collections.abc import Iterable

from paramserver.core.comm.messages import EvalEpisode, EvalEpisodeResult
from paramserver.core.score import Score


class EvalTask:
    """One evaluation of one frozen policy. An explorer gets an episode whenever it is free."""

    def __init__(
        self,
        number: int,
        policy: bytes,
        episode_seeds: list[int],
        explorers: Iterable[int],
        at_random: bool = False,
    ) -> None:
        self.policy, self.at_random = policy, at_random
        self._number, self._seeds = number, episode_seeds
        self._free = deque(explorers)
        self._has_policy: set[int] = set()
        self._handed_out, self.seconds = 0, 0.0
        self._played: dict[int, EvalEpisodeResult] = {}

    def hand_out(self) -> list[tuple[int, EvalEpisode]]:
        episodes = []
        while self._free and self._handed_out < len(self._seeds):
            explorer, index = self._free.popleft(), self._handed_out
            policy = None if explorer in self._has_policy else self.policy
            episode = EvalEpisode(self._number, index, self._seeds[index], policy, self.at_random)
            episodes.append((explorer, episode))
            self._has_policy.add(explorer)
            self._handed_out += 1
        return episodes

    def record(self, explorer: int, played: EvalEpisodeResult) -> None:
        if played.evaluation == self._number:
            self._played[played.index] = played
            self._free.append(explorer)
            self.seconds += played.seconds

    @property
    def done(self) -> bool:
        return len(self._played) == len(self._seeds)

    def score(self) -> Score:
        episodes = [self._played[index] for index in range(len(self._seeds))]
        successes = [episode.success for episode in episodes if episode.success is not None]
        return Score(
            returns=[episode.total for episode in episodes],
            lengths=[episode.length for episode in episodes],
            seeds=self._seeds,
            success_rate=sum(successes) / len(episodes) if successes else None,
            capped=sum(episode.capped for episode in episodes),
        )
