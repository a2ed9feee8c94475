"""A run's rows: they come from the explorers, and go to the sampler of each policy."""

import math
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

import numpy as np

from learner.replay import capacity, ring
from learner.replay.buffer import ReplayBuffer
from learner.replay.origin import Origin
from learner.replay.sampler import Sampler, SavedSampler
from learner.replay.transitions import Sample
from paramserver.core.arrays import Array, Columns, take
from paramserver.core.spaces import padding


@dataclass(frozen=True)
class SavedReplay:
    """All but the rows, whose oldest has the number `first_row`."""

    first_row: int = 0
    origin: Array = field(default_factory=lambda: np.array(np.nan))
    # For each policy, whether the env has given it action masks. Empty if that is not known.
    masked: list[bool] = field(default_factory=list)
    samplers: list[SavedSampler] = field(default_factory=list)


class Replay:
    """Checkpoints copy `buffer`. With several policies, it has all their rows, padded as they came.

    `choices` are those of each policy's actions.
    """

    def __init__(
        self, samplers: list[Sampler], choices: list[int], origin: Origin, masked: list[bool]
    ) -> None:
        self.samplers, self._choices, self.origin = samplers, choices, origin
        self.masked = list(masked or [False] * len(samplers))
        first = samplers[0]
        self.buffer, self.update_ratio = first.buffer, first.update_ratio
        # The transitions that a round must have.
        self.round_rows = first.round_rows
        # The slots behind the batches of each call that is still running.
        self._drawn: deque[list[Array | None]] = deque()
        if len(samplers) > 1:
            padded = padding.widest([ring.zeros(one.buffer.schema, 0) for one in samplers], 0)
            columns = {name: (column.shape[1:], column.dtype) for name, column in padded.items()}
            rows = sum(sampler.buffer.capacity for sampler in samplers)
            per_step = math.ceil(rows / first.settings.rollout_steps)
            capacity.require_room(first.settings, columns, 2 * rows, "rollout_steps", per_step)
            self.buffer = ReplayBuffer(columns, rows)
            steps = first.settings.rollout_steps * first.settings.envs
            self.round_rows = steps * round(first.rows_per_step * len(samplers))
            self.update_ratio = replace(first.update_ratio, rollout_rows=rows)

    @property
    def demos(self) -> ring.Ring | None:
        return self.samplers[0].demos

    def add(self, rows: Columns) -> None:
        """An env may give its first action mask at any step. The replay gets its columns then."""
        found = [rows[name] for name in ring.MASKS if name in rows]
        if found and "mask" not in self.buffer.schema:
            self._add_masks()
        for masks in found if not all(self.masked) else ():
            # Agents share the columns, so only a mask that forbids something is surely an agent's.
            for policy in set((rows["env"][~masks.all(axis=1)] % len(self.samplers)).tolist()):
                self.masked[policy] = True
        if "mask" in self.buffer.schema and len(found) < len(ring.MASKS):
            columns = {name: self.buffer.schema[name] for name in ring.MASKS}
            rows = rows | ring.complete(rows, columns)
        self._store(self.origin.subtract(rows))

    def _add_masks(self) -> None:
        for sampler, choices in zip(self.samplers, self._choices, strict=True):
            if choices:
                sampler.add_masks(choices)
        if "mask" not in self.buffer.schema:
            self.buffer.add_masks(max(self._choices))

    def _store(self, rows: Columns) -> None:
        count = len(self.samplers)
        if count == 1:
            self.samplers[0].add(rows)
            return
        for part in self.buffer.pieces(rows):
            self.buffer.add(part)
        for policy, sampler in enumerate(self.samplers):
            own = padding.crop(rows, ring.zeros(sampler.buffer.schema, 0))
            own = take(own, np.flatnonzero(rows["env"] % count == policy))
            sampler.add(own | {"env": own["env"] // count})

    def next(self, progress: float) -> list[Sample | None]:
        """Each policy's batches. One whose agent has acted too seldom waits, and keeps its rows."""
        drawn = [one.next(progress) if one.is_ready else (None, None) for one in self.samplers]
        self._drawn.append([slots for _, slots in drawn])
        return [sample for sample, _ in drawn]

    def learnt(self, errors: list[Array | None]) -> None:
        """Takes each policy's TD errors, if it has them, for the oldest batches of `next`."""
        for sampler, slots, own in zip(self.samplers, self._drawn.popleft(), errors, strict=True):
            if slots is not None and own is not None:
                sampler.set_priorities(slots, own)

    def save(self) -> SavedReplay:
        samplers = [sampler.save() for sampler in self.samplers]
        return SavedReplay(self.buffer.start, self.origin.values.copy(), [*self.masked], samplers)

    def restore(self, saved: SavedReplay, rows: Iterable[Columns]) -> None:
        self.buffer.start = self.buffer.end = saved.first_row
        for part in rows:
            self._store(ring.complete(part, self.buffer.schema))
        for sampler, own in zip(self.samplers, saved.samplers, strict=False):
            sampler.restore(own)
