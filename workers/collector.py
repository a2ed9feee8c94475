"""Steps a batch of envs together, with one forward pass for each policy."""

import math
from contextlib import suppress

import numpy as np

from paramserver.core import seeds
from paramserver.core.arrays import Array, Params, take
from paramserver.core.comm.job_session import JobEnded
from paramserver.core.comm.messages import Call, Guidance, OpenEpisode, Start
from paramserver.core.config.phases import held_until
from paramserver.core.errors import Error
from paramserver.core.policy.actor import Actor
from paramserver.core.spaces import observations
from paramserver.core.spaces.observations import ObservationLayout
from workers.chunk_builder import DROPPED, ChunkBuilder
from workers.envs.batch import EnvBatch
from workers.episode_info import EpisodeInfo
from workers.exploration import Exploration, spread
from workers.fallback import Fallback
from workers.held_actions import HeldActions
from workers.last_rows import LastRows
from workers.leash import Leash
from workers.players import Player, Players
from workers.self_play import SelfPlay


class Collector:
    def __init__(
        self, envs: EnvBatch, numbers: list[int], start: Start, seed: int, total_envs: int
    ) -> None:
        """`numbers` are those of the batch's envs in the whole job."""
        self._envs, self._numbers, self._seed, self._setup = envs, numbers, seed, start.setups[0]
        self._agents = agents = envs.description.streams_per_env
        self._streams = (np.array(numbers)[:, None] * agents + np.arange(agents)).ravel()
        # For each stream: its number, or DROPPED while an opponent plays it; and its episode's.
        self._rows = {"env": self._streams, "episode": np.zeros_like(self._streams)}
        self._scored: dict[int, Array] = {}
        # The steps that were taken again, to bring an open episode back.
        self.replayed = 0
        self._info = EpisodeInfo(envs, self._setup.log_info)

        self._last_rows = LastRows(envs.size, agents) if agents > 1 else None
        self._actors = [Actor(spec) for spec in start.policy_specs]
        self._scales = spread(start.noise_scale, numbers, total_envs).repeat(agents)
        noise_seed = seeds.derive(seed, "noise", numbers[0], start.episodes[0].number)
        self._rng = np.random.default_rng(noise_seed)
        self._starts_at_random = start.starts_at_random
        self._explorations: list[Exploration] = []
        self._leash = None
        if start.guidance is not None:
            fallback = Fallback([start.shortfalls[number] for number in numbers])
            self._leash = Leash(envs, self._actors[0].actions, self._rng, fallback, start.guidance)
        each = [self._player(actor, start.noise, start.held_actions) for actor in self._actors]
        self._players = Players(envs, each, np.arange(len(self._streams)) % len(each))
        self.self_play = None
        if start.self_play and (sides := envs.description.sides):
            self.self_play = SelfPlay(self._players, sides, self._add_opponent)

    def _player(self, actor: Actor, noise: str, held_actions: float | str) -> Player:
        until = held_until(has_controller=self._leash is not None)
        held = HeldActions(actor.actions, held_actions, len(self._streams), until)
        how = noise, self._scales, self._rng, held, self._starts_at_random
        self._explorations.append(Exploration(actor, *how))
        return Player(actor, self._explorations[-1].act, len(self._streams), self._leash)

    def _add_opponent(self) -> Exploration:
        self._players.each.append(self._player(self._actors[0], "none", 0))
        return self._explorations[-1]

    @property
    def is_concurrent(self) -> bool:
        return self._envs.is_concurrent

    @property
    def step_bytes(self) -> int:
        return 2 * sum(column.nbytes for column in self._envs.seen.values())

    def set_progress(self, progress: float, guidance: Guidance | None) -> None:
        if self._leash is not None and guidance is not None:
            self._leash.follow(guidance)
        for exploration in self._explorations:
            exploration.set_progress(progress)

    def use(self, weights: list[Params]) -> None:
        """Those of each policy."""
        for exploration, own in zip(self._explorations, weights, strict=False):
            exploration.use(own)

    def begin(self, episodes: list[OpenEpisode], calls: list[Call]) -> bool:
        """Puts every env where `episodes` says. False if an open episode did not replay."""
        first = episodes[0]
        later = [call for call in calls if first.at is not None and call.at >= first.at]
        earlier = calls[: len(calls) - len(later)]
        # Calls first came after a reset, and may rely on one.
        for due in (earlier, []) if earlier else ([],):
            self._envs.start(self._number(dict(enumerate(e.number for e in episodes))))
            self.call(due)
        if first.at is None or first.actions is None or not len(first.actions):
            self.call(later)
            return True

        # Only exact runs replay, and there each env has a collector of its own.
        for at, action in enumerate(first.actions, first.at):
            while later and later[0].at <= at:
                self.call([later.pop(0)])
            self.step(ChunkBuilder(), action[None])
            self.replayed += 1
        self.call(later)
        checksum = observations.checksum(ObservationLayout(*self._setup.spaces), self._envs.seen, 0)
        reached = self._episode_number(0), self._envs.episode(0).length, checksum
        if reached == (first.number, len(first.actions), first.checksum):
            if first.carry is not None:  # It came from weights that are gone.
                self._players.each[0].state["carry"] = first.carry[None]
            return True
        self._envs.start(self._number({0: first.number + 1}))
        return False

    def call(self, calls: list[Call]) -> None:
        for call in calls:
            self._envs.call(call)

    def close(self, chunk: ChunkBuilder) -> None:
        """Adds the steps that have finished meanwhile."""
        if self._envs.is_concurrent:
            self._envs.close()
            with suppress(Error, JobEnded):
                self.step(chunk, room=0)

    def step(
        self,
        chunk: ChunkBuilder,
        forced: Array | None = None,
        room: float = math.inf,
        may_wait: bool = True,
    ) -> None:
        """It goes on until an env has taken a step, and not only been reset or rebuilt.

        Concurrent envs begin at most `room` steps, and are waited for briefly, if at all.
        """
        envs, steps = self._envs, 0
        while not steps:
            envs.allow(room, may_wait)
            if self._setup.exact:
                place = self._numbers[0], self._episode_number(0), envs.episode(0).length
                rng = np.random.default_rng([self._seed, *place])
                self._rng.bit_generator.state = rng.bit_generator.state
            before, chosen = envs.seen, self._players.act(forced)
            result = envs.step(chosen["action"])
            streams, reward, terminated, truncated, step, info, steps, ended, failed, _ = result
            if envs.is_concurrent and not (steps or failed):
                return
            for exploration in self._explorations:
                exploration.observe(streams, reward)
            rows = {"reward": reward, "terminated": terminated, "truncated": truncated}
            rows |= take(chosen | self._rows, streams) | {"step": step}
            before, after = take(before, streams), take(envs.seen, streams)
            if self._last_rows is None:
                chunk.add(before, after, rows, info)
            else:
                self._last_rows.add(chunk, before, after, rows, result, envs.acting)
            chunk.steps += steps
            self._info.add(result)
            for env in ended:
                episode, scored = envs.episode(env), self._scored.get(env)
                episode = episode if scored is None else episode.of(scored)
                shortfall = self._leash.fallback.end_episode(env, episode) if self._leash else 0.0
                sums = self._info.pop(env, scored)
                chunk.add_episode(self._numbers[env], episode, sums, shortfall)
            # The episode of an env that failed gets no further row, which truncates it.
            if over := ended + failed:
                envs.reset(over, self._number({env: self._episode_number(env) + 1 for env in over}))

    def _episode_number(self, env: int) -> int:
        return int(self._rows["episode"][env * self._agents])

    def _number(self, episodes: dict[int, int]) -> list[int]:
        """Prepares, in each of these envs, the episode of that number. Returns their seeds."""
        starts, numbers = [], self._rows["episode"].copy()
        for env, number in episodes.items():
            starts.append(seed := seeds.derive(self._seed, "episode", self._numbers[env], number))
            self._info.pop(env)
            first, policies = env * self._agents, len(self._actors)
            for place in range(self._agents):
                numbers[first + place] = number
                self._explorations[place % policies].begin_episode(first + place, seed + 1 + place)
            if self.self_play is not None:
                streams = slice(first, first + self._agents)
                self._scored[env] = self.self_play.begin_episode(streams, seed + 1 + self._agents)
        self._rows["episode"] = numbers
        if self.self_play is not None:
            self._rows["env"] = np.where(self._players.mapping == 0, self._streams, DROPPED)
        return starts
