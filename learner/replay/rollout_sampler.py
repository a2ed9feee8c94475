"""For on-policy algorithms: each round's rows go to the algorithm whole, once."""

import math
from fractions import Fraction

from learner.replay.buffer import ReplayBuffer
from learner.replay.sampler import Sampler, shaped
from learner.replay.transitions import Sample
from learner.server.update_ratio import UpdateRatio
from paramserver.core.arrays import Array


class RolloutSampler(Sampler):
    whole_batches, replay_size = True, 0

    def __post_init__(self) -> None:
        super().__post_init__()
        settings = self._settings
        self.round_steps = steps = settings.rollout_steps
        self._rows = steps * settings.envs
        # Frame stacks reach back into the rounds before.
        capacity = self._rows * (1 + math.ceil((settings.frame_stack - 1) / steps))
        self._require_room(capacity, "rollout_steps", capacity // steps)
        self.buffer, call = ReplayBuffer(self._columns, capacity), self._updates_in(self._rows)
        ratio = Fraction(call, self._rows)
        self.update_ratio = UpdateRatio(ratio, ratio, call, rollout_rows=capacity)

    def next(self, progress: float) -> tuple[Sample, Array]:
        """`continues` marks the rows whose episode goes on in the row after."""
        buffer = self.buffer
        slots = buffer.slots(buffer.end - self._rows, buffer.end)
        sample = self._transitions(buffer, slots)
        sample["continues"] = buffer.next[slots] == (slots + 1) % buffer.capacity
        return shaped(sample, (1, self._rows)), slots[None]

    def example(self) -> Sample:
        return self._zeros((1, self._rows), continues=bool)
