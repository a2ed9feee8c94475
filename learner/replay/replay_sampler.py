"""For off-policy algorithms: random batches, with priorities, hindsight and demonstrations."""

import math
from collections.abc import Iterable
from dataclasses import replace
from fractions import Fraction

import jax
import numpy as np

from learner.replay.buffer import ReplayBuffer
from learner.replay.capacity import require_room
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
NO_MASKS = (
    "it has action masks, and they have none. Add the arrays action_masks and next_action_masks, "
    "or in a Minari dataset the info action_mask"
)


def demo_share(settings: Settings) -> int:
    """How many transitions at the end of each batch come from demonstrations, at the least."""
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
        self._demo_hindsight: Hindsight | None = None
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
            updates = float(low or high) * (settings.steps - settings.learning_starts)
            call = min(call, (updates or settings.demo_updates or 0) / 50)
        return UpdateRatio(low, high, 2 ** int(math.log2(max(call, 1))), settings.learning_starts)

    def add(self, rows: Columns) -> None:
        super().add(rows if self._goals is None else self._goals.trimmed(rows))

    def add_demos(self, pieces: Iterable[Columns], most: int) -> None:
        """The pieces have at most `most` rows in all."""
        schema = {name: kind for name, kind in self.buffer.schema.items() if name != "shown"}
        self.demos = Ring(schema, most)
        self._demo_hindsight = Hindsight(self.demos, self._goals) if self._goals else None
        for rows in (complete(piece, schema) for piece in pieces):
            slots, ended = self.demos.add(rows)
            if self._demo_hindsight is not None:
                self._demo_hindsight.added(rows, slots, ended)
            if self.settings.demo_updates:
                self._note_lengths(rows)

    def add_masks(self, choices: int) -> None:
        if self.demos is not None:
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
        updates, demos = self.update_ratio.call, self._demo_rows(progress)
        own, gamma = self.settings.batch_size - demos, self.gamma(progress)
        parts, slots = [], np.zeros((updates, 0), np.intp)
        if own:
            sample, slots = self._of_replay((updates, own), gamma, progress)
            parts.append(sample | self._of_controller(slots, sample["action"], progress))
        if self.demos is not None:
            sample, _ = self._uniform(self.demos, self._demo_hindsight, (updates, demos), gamma)
            leeway = self.handover(progress).leeway if self.settings.demo_updates else math.inf
            parts.append(sample | self._shown(sample["action"], sample["action"], leeway))
        if len(parts) > 1:
            parts = [jax.tree.map(lambda *both: np.concatenate(both, axis=1), *parts)]
        self._normalise(parts[0], gamma, rescale=True)
        return parts[0], slots

    def _demo_rows(self, progress: float) -> int:
        """During the handover, demonstrations fill more of a batch while the replay is small."""
        settings, least = self.settings, demo_share(self.settings)
        if self.demos is None or not settings.demo_updates:
            return least
        share = len(self.demos) / (len(self.demos) + len(self.buffer))
        share = min(share, 1 - self.handover(progress).done) if len(self.buffer) else 1
        length = settings.sequence_length
        return max(int(share * settings.batch_size) // length * length, least)

    def _of_replay(
        self, shape: tuple[int, int], gamma: float, progress: float
    ) -> tuple[Sample, Array]:
        if self._priorities is None:
            return self._uniform(self.buffer, self._hindsight, shape, gamma)
        slots, weight = self._draw_by_priority(shape, progress)
        return self._gather(self.buffer, self._hindsight, slots, gamma) | {"weight": weight}, slots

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
        if self._priorities is not None and slots.size:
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
