"""The stored rows, shared between the learner's loop and the thread that writes checkpoints."""

import threading

from learner.replay.ring import Ring, Schema
from paramserver.core.arrays import Array, Columns


class ReplayBuffer(Ring):
    """A ring whose rows are not overwritten before a checkpoint has copied them."""

    def __init__(self, columns: Schema, capacity: int) -> None:
        super().__init__(columns, capacity)
        self._lock = threading.Condition()
        self._held: int | None = None

    def add(self, rows: Columns) -> tuple[Array, Array]:
        with self._lock:
            oldest_kept = self.end + len(rows["reward"]) - self.capacity
            self._lock.wait_for(lambda: self._held is None or oldest_kept <= self._held)
            return super().add(rows)

    def add_masks(self, choices: int) -> None:
        with self._lock:
            super().add_masks(choices)

    def hold(self, first: int | None) -> None:
        """Keeps the rows from number `first` on. None releases them."""
        with self._lock:
            self._held = first
            self._lock.notify_all()

    def export(self, start: int, end: int) -> Columns:
        with self._lock:
            return super().export(start, end)
