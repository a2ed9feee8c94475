"""For off-policy algorithms: random batches, with priorities, hindsight and demonstrations."""

import math
from dataclasses import replace
from fractions import Fraction

import jax
import numpy as np

from learner.replay.buffer import ReplayBuffer
from learner.replay.capacity import require_room
from learner.replay.demos import NO_MASKS
from learner.replay.hindsight import Hindsight
from learner.replay.prioritized import Priorities
from learner.replay.ring import Ring, complete, row_bytes
from learner.replay.sampler import Sampler, SavedSampler, shaped
from learner.replay.transitions import Sample
from learner.server.update_ratio import UpdateRatio
from paramserver.core.arrays import Array, Columns
from paramserver.core.config.declarations import Settings
from paramserver.core.errors import InputError

_MOST_UPDATES_PER_CALL = 32
_BYTES_PER_CALL = 8 * 2**20
_LONGEST_ROUND = 1000


def demo_share(settings: Settings) -> int:
    """How many transitions at the end of each batch come from demonstrations."""
    length = settings.sequence_length
    return max(settings.batch_size // 8 // length, 1) * length if settings.demos else 0


class ReplaySampler(Sampler):
    def __post_init__(self) -> None:
        super().__post_init__()
        settings, goals = self.settings, self._goals
        size = settings.buffer_size
        require_room(settings, self._columns, size, "buffer_size")
        self.buffer = ReplayBuffer(self._columns, size)
        self._hindsight = Hindsight(self.buffer, goals) if goals else None
        self._priorities = Priorities(size) if settings.prioritized else None
        self._demos: tuple[Ring, Hindsight | None] | None = None
        self.update_ratio = ratio = self._update_ratio()
        if settings.deterministic:
            steps = min(ratio.steps_for(ratio.call), _LONGEST_ROUND)
            self.round_steps = math.ceil(steps / settings.envs)

    def _update_ratio(self) -> UpdateRatio:
        settings = self.settings
        low, high = (Fraction(str(ratio)) for ratio in settings.updates_per_step)
        batch_bytes = 2 * row_bytes(self._columns) * settings.frame_stack * settings.batch_size
        call = min(_MOST_UPDATES_PER_CALL, _BYTES_PER_CALL / batch_bytes)
        if settings.deterministic:
            high = low
        elif settings.steps is not None:
            # Updates come in whole calls, so a short run takes short ones.
            call = min(call, float(low or high) * (settings.steps - settings.learning_starts) / 50)
        return UpdateRatio(low, high, 2 ** int(math.log2(max(call, 1))), settings.learning_starts)

    def add(self, rows: Columns) -> None:
        super().add(rows if self._goals is None else self._goals.trimmed(rows))

    def add_demos(self, rows: Columns) -> None:
        rows = complete(rows, self.buffer.schema)
        demos = Ring(self.buffer.schema, len(rows["reward"]))
        slots, ended = demos.add(rows)
        hindsight = Hindsight(demos, self._goals) if self._goals else None
        if hindsight is not None:
            hindsight.added(rows, slots, ended)
        self._demos = demos, hindsight

    def add_masks(self, choices: int) -> None:
        if self._demos is not None:
            raise InputError(
                f"the demonstrations do not fit this env: {NO_MASKS}. To go on without them, add: "
                "--resume --unset demos"
            )
        super().add_masks(choices)

    def _added(self, rows: Columns, slots: Array, ended: Array) -> None:
        if self._hindsight is not None:
            self._hindsight.added(rows, slots, ended)
        if self._priorities is not None:
            self._priorities.set(slots, self._priorities.highest)

    def next(self, progress: float) -> tuple[Sample, Array]:
        updates, demos = self.update_ratio.call, demo_share(self.settings)
        shape, gamma = (updates, self.settings.batch_size - demos), self.gamma(progress)
        if self._priorities is None:
            sample, slots = self._uniform(self.buffer, self._hindsight, shape, gamma)
        else:
            slots, weight = self._draw_by_priority(shape, progress)
            sample = {**self._gather(self.buffer, self._hindsight, slots, gamma), "weight": weight}
        if self._demos is not None:
            shown, _ = self._uniform(*self._demos, (updates, demos), gamma)
            sample = jax.tree.map(lambda *parts: np.concatenate(parts, axis=1), sample, shown)
        self._normalise(sample, gamma, rescale=True)
        return sample, slots

    def _draw(self, rows: Ring, shape: tuple[int, int]) -> Array:
        """Demonstrations are drawn evenly."""
        return rows.draw(self.rng, shape, self.settings.recency if rows is self.buffer else 0)

    def _draw_by_priority(self, shape: tuple[int, int], progress: float) -> tuple[Array, Array]:
        """Slots and their importance weights."""
        assert self._priorities is not None
        slots = self._priorities.draw(self.rng, shape)
        return slots, self._priorities.weights(self._priorities.get(slots), progress)

    def _uniform(
        self, rows: Ring, hindsight: Hindsight | None, shape: tuple[int, int], gamma: float
    ) -> tuple[Sample, Array]:
        slots = self._draw(rows, shape)
        if hindsight is not None:
            hindsight.favour_underway(slots, self.rng)
        sample = self._gather(rows, hindsight, slots, gamma)
        return {**sample, "weight": np.ones(shape, np.float32)}, slots

    def _gather(
        self, rows: Ring, hindsight: Hindsight | None, slots: Array, gamma: float
    ) -> Sample:
        if hindsight is None:
            return shaped(self._transitions(rows, slots.ravel(), gamma), slots.shape)
        sample = hindsight.transitions(slots.ravel(), self.rng, *self._form(gamma))
        return shaped(sample, slots.shape)

    def example(self) -> Sample:
        return self._zeros((self.update_ratio.call, self.settings.batch_size), weight=np.float32)

    def set_priorities(self, slots: Array, errors: Array) -> None:
        if self._priorities is not None:
            self._priorities.learn(slots.ravel(), errors[:, : slots.shape[1]].ravel())

    def save(self) -> SavedSampler:
        saved = replace(super().save(), goals=dict(self._goals.closest if self._goals else {}))
        if (priorities := self._priorities) is None:
            return saved
        slots = self.buffer.slots(self.buffer.start, self.buffer.end)
        return replace(saved, priorities=priorities.get(slots), highest=priorities.highest)

    def restore(self, saved: SavedSampler) -> None:
        super().restore(saved)
        if self._goals is not None:
            self._goals.closest.update(saved.goals)
        if self._priorities is not None and saved.priorities is not None:
            kept, end = min(len(self.buffer), len(saved.priorities)), self.buffer.end
            newest = saved.priorities[len(saved.priorities) - kept :]
            self._priorities.highest = saved.highest
            self._priorities.set(self.buffer.slots(end - kept, end), newest)
