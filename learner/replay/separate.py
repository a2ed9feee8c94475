"""For a policy for each agent: a rollout sampler for each, behind one."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from learner.replay import ring
from learner.replay.buffer import ReplayBuffer
from learner.replay.rollout_sampler import RolloutSampler
from learner.replay.sampler import Sampler
from learner.replay.transitions import Sample
from paramserver.core.arrays import Array, Columns, take
from paramserver.core.spaces import padding


class SeparateSamplers(Sampler):
    """Its own `buffer` has the rows of all agents, padded as they came, for checkpoints."""

    whole_batches, replay_size = True, 0

    def __init__(self, samplers: dict[str, RolloutSampler], round_rows: int) -> None:
        self._samplers, first = samplers, next(iter(samplers.values()))
        self._examples = [ring.zeros(sampler.buffer.schema, 0) for sampler in samplers.values()]
        padded = padding.widest(self._examples, 0)
        columns = {name: (column.shape[1:], column.dtype) for name, column in padded.items()}
        super().__init__(first._settings, columns, first._updates_in)
        self.round_steps, self.round_rows = first.round_steps, round_rows
        capacity = sum(sampler.buffer.capacity for sampler in samplers.values())
        self._require_room(
            2 * capacity, "rollout_steps", math.ceil(capacity / (first.round_steps or 1))
        )
        self.buffer = ReplayBuffer(columns, capacity)
        self.update_ratio = replace(first.update_ratio, rollout_rows=capacity)

    def add_masks(self, choices: list[int]) -> None:
        super().add_masks(choices)
        for agent, sampler in enumerate(self._samplers.values()):
            if choices[agent]:
                sampler.add_masks([choices[agent]])
                self._examples[agent] = ring.zeros(sampler.buffer.schema, 0)

    def _added(self, rows: Columns, slots: Array, ended: Array) -> None:
        agents = rows["env"] % len(self._samplers)
        for agent, sampler in enumerate(self._samplers.values()):
            own = take(padding.crop(rows, self._examples[agent]), np.flatnonzero(agents == agent))
            sampler.add(own | {"env": own["env"] // len(self._samplers)})

    def next(self, progress: float) -> tuple[Sample, Array]:
        """A policy whose agent has acted too seldom waits, and keeps its rows."""
        due = {name: s for name, s in self._samplers.items() if 2 * s.fresh >= s.round_rows}
        return {name: sampler.next(progress)[0] for name, sampler in due.items()}, np.zeros(0)

    def example(self) -> Sample:
        return {name: sampler.example() for name, sampler in self._samplers.items()}

    def save(self) -> dict[str, Any]:
        saved = super().save()
        saved["memory"]["policies"] = [s.save()["memory"] for s in self._samplers.values()]
        return saved

    def restore(self, saved: Mapping[str, Any]) -> None:
        super().restore(saved)
        memories = saved.get("memory", {}).get("policies", [])
        for sampler, memory in zip(self._samplers.values(), memories, strict=False):
            sampler.remember(memory)
