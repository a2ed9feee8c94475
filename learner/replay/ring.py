"""One append-only ring of one-step rows, and the links between rows of one episode."""

import math
from typing import Any

import numpy as np

from learner.replay.frames import SharedFrames
from paramserver.core.arrays import Array, Columns, take
from paramserver.core.formats import codec

Schema = dict[str, tuple[tuple[int, ...], Any]]
NONE = -1
MAX_CAPACITY = 2**30
MASKS = ("mask", "next_mask")


def zeros(columns: Schema, rows: int) -> Columns:
    return {name: np.zeros((rows, *shape), dtype) for name, (shape, dtype) in columns.items()}


def observation_names(columns: Columns) -> list[str]:
    """The columns that hold a row's own observation."""
    return [name for name in columns if name == "vector" or name.startswith("image")]


def _stored(columns: Schema) -> Schema:
    return {name: kind for name, kind in columns.items() if not name.startswith("next_image")}


def row_bytes(columns: Schema) -> int:
    sizes = (math.prod(shape) * np.dtype(of).itemsize for shape, of in _stored(columns).values())
    return sum(sizes) + 2 * np.dtype(np.int32).itemsize


class Ring:
    """Holds the rows numbered `start` up to `end`. Row number n lies in slot n % capacity.

    `next` and `previous` give the slot of a row's neighbour in its episode, or NONE.
    """

    def __init__(self, columns: Schema, capacity: int) -> None:
        self.schema, self.capacity = columns, capacity
        self.start = self.end = 0
        # The operating system commits these pages only as rows reach them.
        self.columns = zeros(_stored(columns), capacity)
        self.next = np.zeros(capacity, np.int32)
        self.previous = np.zeros(capacity, np.int32)
        self._frames = {
            f"next_{name}": SharedFrames(column, self.next)
            for name, column in self.columns.items()
            if name.startswith("image")
        }
        self._tails = np.zeros(0, np.int32)

    def __len__(self) -> int:
        return self.end - self.start

    def slots(self, start: int, end: int) -> Array:
        return np.arange(start, end) % self.capacity

    def draw(
        self, rng: np.random.Generator, shape: int | tuple[int, int], recency: float = 0
    ) -> Array:
        """A row's chance grows as its place from the oldest, to the power `recency`."""
        if not recency:
            return rng.integers(self.start, self.end, shape) % self.capacity
        places: Array = (len(self) * rng.random(shape) ** (1 / (1 + recency))).astype(np.intp)
        return np.asarray((self.start + places.clip(max=len(self) - 1)) % self.capacity)

    def take(self, name: str, slots: Array) -> Array:
        if name in self._frames:
            return self._frames[name].take(slots)
        return self.columns[name].take(slots, axis=0)

    def add_masks(self, choices: int) -> None:
        """Gives it columns for masks. Those of the rows so far allow everything."""
        new: Schema = dict.fromkeys(MASKS, ((choices,), np.bool_))
        self.schema, self.columns = self.schema | new, self.columns | zeros(new, self.capacity)
        for name in MASKS:
            self.columns[name][self.slots(self.start, self.end)] = True

    def pieces(self, rows: Columns) -> list[Columns]:
        """The rows, in parts that `add` can take."""
        count, most = len(rows["reward"]), self.capacity
        if 0 < count <= most:
            return [rows]
        return [take(rows, slice(first, first + most)) for first in range(0, count, most)]

    def add(self, rows: Columns) -> tuple[Array, Array]:
        """Appends at most `capacity` rows, which are in order of time for each env.

        Returns their slots, and the slots of rows that are now known to end their episode.
        """
        count = len(rows["reward"])
        slots = self.slots(self.end, self.end + count)
        self._forget(slots[self.capacity - len(self) :])
        first = self.end % self.capacity
        head = min(count, self.capacity - first)
        for name, column in self.columns.items():
            column[first : first + head] = rows[name][:head]
            if head < count:
                column[: count - head] = rows[name][head:]
        self.end += count
        self.start = max(self.start, self.end - self.capacity)

        continued, ended = self._link(rows["env"], slots)
        for name, frames in self._frames.items():
            frames.update(slots, rows[name], continued)
        return slots, ended

    def _forget(self, slots: Array) -> None:
        if len(slots):
            following = self.next[slots]
            self.previous[following[following != NONE]] = NONE
            for frames in self._frames.values():
                frames.forget(slots)

    def _link(self, envs: Array, slots: Array) -> tuple[Array, Array]:
        order = envs.argsort(kind="stable")
        envs, slots = envs[order], slots[order]
        if (missing := envs[-1] + 1 - len(self._tails)) > 0:
            self._tails = np.append(self._tails, np.full(missing, NONE, np.int32))
        lasts = np.append(np.flatnonzero(envs[1:] != envs[:-1]), len(envs) - 1)
        firsts = np.append(0, lasts[:-1] + 1)
        before = np.append(NONE, slots[:-1])
        before[firsts] = self._tails[envs[firsts]]
        self._tails[envs[lasts]] = slots[lasts]

        # A tail may have been overwritten since, so the rows themselves have the last word.
        env, episode, step = (self.columns[name] for name in ("env", "episode", "step"))
        same_env = (before != NONE) & (env[before] == envs)
        follows = same_env & (episode[before] == episode[slots]) & (step[before] + 1 == step[slots])
        self.next[slots] = NONE
        self.next[before[follows]] = slots[follows]
        self.previous[slots] = np.where(follows, before, NONE)
        return before[follows], before[same_env & (episode[before] < episode[slots])]

    def export(self, start: int, end: int) -> Columns:
        """A copy of these rows. It has a next image only where no other row of it has that."""
        slots = self.slots(start, end)
        rows = {name: self.take(name, slots) for name in self.columns}
        if self._frames:
            offsets = (self.next[slots] - slots[0]) % self.capacity
            inside = (self.next[slots] != NONE) & (offsets < len(slots))
            rows["successor"] = np.where(inside, offsets, NONE)
            rows |= {name: self.take(name, slots[~inside]) for name in self._frames}
        return rows


def expand(exported: Columns) -> Columns:
    """The whole rows that `Ring.export` stands for."""
    rows = dict(exported)
    successor = rows.pop("successor", None)
    for name in [name for name in rows if name.startswith("image")]:
        whole = rows[name][successor]
        whole[successor == NONE] = rows[f"next_{name}"]
        rows[f"next_{name}"] = whole
    return rows


def complete(rows: Columns, columns: Schema) -> Columns:
    """Rows from elsewhere, with columns that say nothing in place of those that they lack."""
    count = len(rows["reward"])
    rows = dict(rows)
    for name in columns.keys() - rows.keys():
        if name == "info":
            rows[name] = codec.blobs([codec.encode({})] * count)
        elif name == "shown":
            rows[name] = np.full(rows["action"].shape, np.nan)
        elif name.startswith("cost/"):  # Only past rollouts, which are not learnt from again.
            rows[name] = np.zeros(count)
        elif name == "drawn":
            rows[name] = rows["action"]
        elif name.endswith("mask") or name == "carry":
            rows[name] = np.full((count, *columns[name][0]), name != "carry")
    return {name: np.asarray(rows[name], kind) for name, (_, kind) in columns.items()}
