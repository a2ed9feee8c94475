"""For on-policy algorithms: each round's rows go to the algorithm whole, once."""

import math
from dataclasses import replace
from fractions import Fraction

import numpy as np

from learner.replay.buffer import ReplayBuffer
from learner.replay.capacity import require_room
from learner.replay.sampler import Sampler, SavedSampler, shaped
from learner.replay.transitions import Sample
from learner.server.update_ratio import UpdateRatio
from paramserver.core.arrays import Array, Columns


class RolloutSampler(Sampler):
    on_policy = True

    def __post_init__(self) -> None:
        super().__post_init__()
        settings = self.settings
        self.round_steps = steps = settings.rollout_steps
        length = settings.sequence_length
        self.round_rows = math.ceil(steps * settings.envs * self.rows_per_step / length) * length
        # Frame stacks and the burn-in reach back into the rounds before.
        reach = settings.frame_stack - 1 + settings.burn_in
        rows = self.round_rows * (1 + math.ceil(reach / steps))
        require_room(settings, self._columns, rows, "rollout_steps", math.ceil(rows / steps))
        self.buffer = ReplayBuffer(self._columns, rows)
        call = self._updates_in(self.round_rows)
        ratio = Fraction(call, steps * settings.envs)
        self.update_ratio = UpdateRatio(ratio, ratio, call, rollout_rows=rows)
        self._traces = np.zeros((2, settings.envs))
        # The rows that no update has had yet.
        self.fresh = 0

    @property
    def is_ready(self) -> bool:
        return 2 * self.fresh >= self.round_rows

    def _added(self, rows: Columns, slots: Array, ended: Array) -> None:
        self.fresh += len(slots)

    def next(self, progress: float) -> tuple[Sample, Array]:
        """`continues` marks the rows whose episode goes on in the row after."""
        buffer, gamma = self.buffer, self.gamma(progress)
        slots = buffer.slots(buffer.end - min(self.fresh, self.round_rows), buffer.end)
        slots, self.fresh = slots[buffer.take("env", slots).argsort(kind="stable")], 0
        slots = self._filled(slots)
        sample = self._transitions(buffer, slots, gamma)
        sample |= self._of_controller(slots, sample["action"], progress)
        sample["continues"] = buffer.next[slots] == np.roll(slots, -1)
        # The algorithm divides by the size of the returns, which `return_square` gives it.
        self._normalise(sample, gamma, rescale=False)
        sample["return_square"] = self._return_squares(slots, sample["reward"], gamma)
        return shaped(sample, (1, self.round_rows)), slots[None]

    def _filled(self, slots: Array) -> Array:
        """Exactly `round_rows`. Where one of several policies has fewer, some come twice."""
        return np.resize(slots, self.round_rows)

    def example(self) -> Sample:
        return self._zeros((1, self.round_rows), continues=bool, return_square=np.float32)

    def _return_squares(self, slots: Array, rewards: Array, gamma: float) -> Array:
        """A reward also adds to the return of each earlier step of its episode, in any round.

        So each stream carries two sums over those steps, at their distances k: `weights` of
        gamma**2k, and `returns` of gamma**k times the step's return so far.
        """
        streams = self.buffer.take("env", slots)
        places = places_in_stream(streams)
        missing = max(streams.max() + 1 - self._traces.shape[1], 0)
        traces = np.pad(self._traces, ((0, 0), (0, missing)))
        table = np.zeros((2, places.max() + 1, traces.shape[1]))
        table[:, places, streams] = rewards, gamma * (self.buffer.take("step", slots) > 0)
        (weights, returns), sums = traces, np.empty((table.shape[1], 3, traces.shape[1]))
        for t, (reward, decay) in enumerate(zip(*table, strict=True)):
            weights, earlier = 1 + decay**2 * weights, decay * returns
            returns = earlier + reward * weights
            sums[t] = weights, returns, earlier
        weights, returns, earlier = sums[places, :, streams].T
        traces[:, streams] = weights, returns  # A stream's last row counts.
        self._traces = traces
        return np.asarray(rewards * (earlier + returns), np.float32)

    def save(self) -> SavedSampler:
        return replace(super().save(), traces=self._traces, fresh=self.fresh)

    def restore(self, saved: SavedSampler) -> None:
        super().restore(saved)
        if saved.traces is not None:
            self._traces = saved.traces
        if saved.fresh is not None:
            self.fresh = min(saved.fresh, self.fresh)


def places_in_stream(streams: Array) -> Array:
    """For each row, how many earlier ones its stream has."""
    order = streams.argsort(kind="stable")
    places = np.empty_like(order)
    places[order] = np.arange(len(order)) - streams[order].searchsorted(streams[order])
    return places
