"""The replay as the loop sees it: rows go in, and batches for one compiled call come out."""

import json
import threading
from typing import Any

import jax
import numpy as np

from learner.replay.goals import Goals
from learner.replay.hindsight import Hindsight
from learner.replay.prioritized import Priorities
from learner.replay.ring import Ring, Schema
from learner.replay.transitions import Sample, recorded, transitions
from paramserver.core import seeds
from paramserver.core.config.settings import Settings
from paramserver.core.formats.codec import Array
from paramserver.core.spaces.observations import Columns


def demo_share(settings: Settings) -> int:
    """How many transitions at the end of each batch come from demonstrations."""
    return max(settings.batch_size // 8, 1) if settings.demos else 0


class _Store:
    def __init__(self, columns: Schema, capacity: int, goals: Goals | None) -> None:
        self.ring = Ring(columns, capacity)
        self._hindsight = None if goals is None else Hindsight(self.ring, goals)

    def add(self, rows: Columns) -> Array:
        slots, ended = self.ring.add(rows)
        if self._hindsight is not None:
            self._hindsight.added(rows, slots, ended)
        return slots

    def draw(self, rng: np.random.Generator, shape: tuple[int, int]) -> Array:
        slots = self.ring.draw(rng, shape)
        if self._hindsight is not None:
            self._hindsight.favour_underway(slots, rng)
        return slots

    def gather(self, slots: Array, rng: np.random.Generator, settings: Settings) -> Sample:
        form = settings.gamma, settings.n_step, settings.frame_stack
        if self._hindsight is None:
            flat = transitions(self.ring, slots.ravel(), recorded(self.ring), *form)
        else:
            flat = self._hindsight.transitions(slots.ravel(), rng, *form)
        sample: Sample = jax.tree.map(lambda x: x.reshape(*slots.shape, *x.shape[1:]), flat)
        return sample


class ReplayBuffer:
    def __init__(
        self, settings: Settings, columns: Schema, capacity: int, goals: Goals | None = None
    ) -> None:
        self._settings, self._goals = settings, goals
        self._main = _Store(columns, capacity, goals)
        self._demos: _Store | None = None
        self._priorities = Priorities(capacity) if settings.prioritized else None
        self.ring = self._main.ring
        self.rng = np.random.default_rng(seeds.derive(settings.seed, "replay"))
        # A checkpoint's writer reads rows from its own thread. Rows from `_held` on must stay.
        self._turns = threading.Condition()
        self._held: int | None = None

    def add(self, rows: Columns) -> None:
        rows = rows if self._goals is None else self._goals.trimmed(rows)
        count, most = len(rows["reward"]), self.ring.capacity
        for first in range(0, count, most):
            part = rows if count <= most else {k: v[first : first + most] for k, v in rows.items()}
            with self._turns:
                end = self.ring.end + len(part["reward"])
                while self._held is not None and end - most > self._held:
                    self._turns.wait()
                slots = self._main.add(part)
            if self._priorities is not None:
                self._priorities.set(slots, self._priorities.highest)

    def hold(self, first: int | None) -> None:
        with self._turns:
            self._held = first
            self._turns.notify_all()

    def export(self, start: int, end: int) -> Columns:
        with self._turns:
            return self.ring.export(start, end)

    def keep_demos(self, rows: Columns) -> Ring:
        self._demos = _Store(self.ring.schema, len(rows["reward"]), self._goals)
        self._demos.add(rows)
        return self._demos.ring

    def sample(self, updates: int, progress: float) -> tuple[Sample, Array]:
        """Batches of shape (updates, batch_size, ...), and the slots that they came from."""
        settings, demos = self._settings, demo_share(self._settings)
        shape = updates, settings.batch_size - demos
        if self._priorities is None:
            slots, weight = self._main.draw(self.rng, shape), np.ones(shape, np.float32)
        else:
            slots, weight = self._priorities.draw(self.rng, shape, progress)
        sample = {**self._main.gather(slots, self.rng, settings), "weight": weight}
        if self._demos is not None:
            picked = self._demos.draw(self.rng, (updates, demos))
            shown = self._demos.gather(picked, self.rng, settings)
            shown["weight"] = np.ones(picked.shape, np.float32)
            sample = jax.tree.map(lambda *parts: np.concatenate(parts, axis=1), sample, shown)
        return sample, slots

    def rollout(self, size: int) -> tuple[Sample, Array]:
        """The newest `size` rows as one batch. `continues` marks rows that the next row follows."""
        slots = self.ring.slots(self.ring.end - size, self.ring.end)[None]
        sample = self._main.gather(slots, self.rng, self._settings)
        sample["continues"] = self.ring.next[slots] == (slots + 1) % self.ring.capacity
        return sample, slots

    def blank(self, shape: tuple[int, int], rollout: bool) -> Sample:
        """Zeros in the form that `sample` or `rollout` gives. It needs no rows."""
        settings = self._settings
        form = settings.gamma, settings.n_step, settings.frame_stack
        empty = transitions(self.ring, np.zeros(0, np.intp), recorded(self.ring), *form)
        empty |= (
            {"continues": np.zeros(0, bool)} if rollout else {"weight": np.zeros(0, np.float32)}
        )
        blank: Sample = jax.tree.map(lambda x: np.zeros((*shape, *x.shape[1:]), x.dtype), empty)
        return blank

    def learn(self, slots: Array, errors: Array | None) -> None:
        if self._priorities is not None and errors is not None:
            self._priorities.learn(slots.ravel(), errors[:, : slots.shape[1]].ravel())

    def save(self) -> dict[str, Any]:
        """Everything but the rows."""
        saved: dict[str, Any] = {"rng": json.dumps(self.rng.bit_generator.state)}
        if self._goals is not None:
            saved["goals"] = dict(self._goals.seen)
        if self._priorities is not None:
            saved["priorities"] = self._priorities.get(self._all_slots())
            saved["highest"] = self._priorities.highest
        return saved

    def restore(self, saved: dict[str, Any], rows_are_whole: bool) -> None:
        self.rng.bit_generator.state = json.loads(saved["rng"])
        if self._goals is not None:
            self._goals.seen.update(saved.get("goals", {}))
        if self._priorities is not None and "priorities" in saved and rows_are_whole:
            slots = self._all_slots()[-len(saved["priorities"]) :]
            self._priorities.highest = saved["highest"]
            self._priorities.set(
                slots, saved["priorities"][len(saved["priorities"]) - len(slots) :]
            )

    def _all_slots(self) -> Array:
        return self.ring.slots(self.ring.start, self.ring.end)
