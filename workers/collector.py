"""Steps a batch of envs together, with one forward pass for all of them."""

from dataclasses import dataclass

import numpy as np

from paramserver.core import seeds
from paramserver.core.comm.messages import Call, OpenEpisode, Start
from paramserver.core.formats.codec import Array
from paramserver.core.policy.actor import Actor
from paramserver.core.spaces import observations
from paramserver.core.spaces.observations import Columns, ObservationLayout
from workers.chunk_builder import ChunkBuilder
from workers.envs import infos
from workers.envs.supervised import SupervisedEnv
from workers.exploration import Exploration, spread


@dataclass
class _Episode:
    number: int
    steps: int = 0
    total: float = 0.0
    success: bool | None = None


class Collector:
    def __init__(self, envs: list[SupervisedEnv], start: Start, seed: int, total_envs: int) -> None:
        self.envs = envs
        self._seed, self._exact = seed, start.exact
        self._layout = ObservationLayout(*start.spaces)
        actor = Actor(start.policy_spec, self._layout)
        self._actions, self._frames = actor.actions, start.policy_spec.frame_stack
        numbers = [env.slot.number for env in envs]
        scales = spread(start.noise_scale, numbers, total_envs)
        stream = seeds.derive(seed, "noise", numbers[0], start.episodes[0].number)
        self.exploration = Exploration(actor, start.noise, scales, stream)

        self._episodes = [_Episode(0) for _ in envs]
        self._seen = self._layout.empty(len(envs))
        if not self._actions.continuous:
            self._seen["mask"] = np.ones((len(envs), self._actions.outputs), bool)
        self._stack = self._layout.empty(len(envs), self._frames)
        for env in envs:
            env.configure(start.spaces, start.exact)

    @property
    def step_bytes(self) -> int:
        return 2 * sum(column.nbytes for column in self._seen.values())

    def begin(self, episodes: list[OpenEpisode], calls: list[Call]) -> bool:
        """Puts every env where `episodes` says. False if an open episode did not replay."""
        first = episodes[0]
        later = [call for call in calls if first.at is not None and call.at >= first.at]
        earlier = calls[: len(calls) - len(later)]
        # Calls first came after a reset, and may rely on one.
        for due in (earlier, []) if earlier else ([],):
            for row, episode in enumerate(episodes):
                self._reset(row, episode.number)
            self.call(due)
        if not self.envs[0].masked:
            self._seen.pop("mask", None)
        if first.at is None or first.actions is None or not len(first.actions):
            self.call(later)
            return True

        # Only exact runs replay, and there each env has a collector of its own.
        scratch = ChunkBuilder()
        for at, action in enumerate(first.actions, first.at):
            while later and later[0].at <= at:
                self.call([later.pop(0)])
            self.step(scratch, action[None])
            scratch.take(0, 0, 0)
        self.call(later)
        now = self._episodes[0]
        reached = now.number, now.steps, observations.checksum(self._layout, self._seen, 0)
        if reached == (first.number, len(first.actions), first.checksum):
            return True
        self._reset(0, first.number + 1)
        return False

    def call(self, calls: list[Call]) -> None:
        for call in calls:
            for env in self.envs:
                env.call(call)

    def step(self, chunk: ChunkBuilder, forced: Array | None = None) -> None:
        actions = self._choose()
        actions = actions if forced is None else forced.copy()
        moves = self._actions.to_env(actions)
        after = {name: np.empty_like(column) for name, column in self._seen.items()}
        ended = []
        for row, env in enumerate(self.envs):
            while (outcome := env.step(self._actions.single(moves, row), after, row)) is None:
                # The env was restarted. Its old episode has no further row, which truncates it.
                self._seen = _copy(self._seen)
                self._reset(row, self._episodes[row].number + 1)
                actions[row] = self._choose()[row]
                moves = self._actions.to_env(actions)
            reward, terminated, truncated, info = outcome
            episode, number = self._episodes[row], env.slot.number
            chunk.rows.append(
                (reward, terminated, truncated, number, episode.number, episode.steps)
            )
            episode.steps += 1
            episode.total += reward
            if info:
                episode.success = infos.success(info, episode.success)
            if chunk.reads_info:
                chunk.read(info)
            if terminated or truncated:
                success = -1 if episode.success is None else episode.success
                chunk.episodes.append((number, episode.total, episode.steps, success))
                ended.append(row)

        chunk.steps.append((self._seen, actions, after))
        self._seen = _copy(after) if ended else after
        if self._frames > 1:
            self._stack = observations.push(self._stack, after)
        for row in ended:
            self._reset(row, self._episodes[row].number + 1)

    def _choose(self) -> Array:
        if self._exact:
            place = self.envs[0].slot.number, self._episodes[0].number, self._episodes[0].steps
            self.exploration.rng = np.random.default_rng([self._seed, *place])
        stack = self._stack
        if self._frames == 1:
            stack = {name: self._seen[name][:, None] for name in stack}
        actions = self.exploration.act(stack, self._seen.get("mask"))
        return actions.astype(self._actions.dtype, copy=False)

    def _reset(self, row: int, number: int) -> None:
        env = self.envs[row]
        seed = seeds.derive(self._seed, "episode", env.slot.number, number)
        env.reset(seed, self._seen, row)
        self._episodes[row] = _Episode(number)
        self.exploration.begin_episode(row, seed + 1)
        if self._frames > 1:
            for name, column in self._stack.items():
                column[row] = self._seen[name][row]


def _copy(columns: Columns) -> Columns:
    return {name: column.copy() for name, column in columns.items()}
