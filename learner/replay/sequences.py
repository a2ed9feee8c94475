"""For recurrent networks: batches whose rows come in sequences, with the steps before them.

The policy begins each sequence from the carry that its explorer had, and a critic from zeros.
The first `burn_in` steps only bring that carry up to date (Kapturowski et al., 2019).
"""

from typing import Any

import numpy as np

from learner.replay.hindsight import Hindsight
from learner.replay.replay_sampler import ReplaySampler
from learner.replay.ring import NONE, Ring
from learner.replay.rollout_sampler import RolloutSampler, places_in_stream
from learner.replay.sampler import Sampler, shaped
from learner.replay.transitions import Sample, earlier, stacked
from paramserver.core.arrays import Array
from paramserver.core.config.declarations import Settings


def later(ring: Ring, slots: Array, length: int) -> Array:
    """The `length` rows from each slot on. The last row of an episode repeats."""
    rows = np.empty((len(slots), length), np.intp)
    for i in range(length):
        rows[:, i] = slots
        following = ring.next[slots]
        slots = np.where(following == NONE, slots, following)
    return rows


def around(ring: Ring, anchors: Array, length: int) -> Array:
    """(len(anchors), length): the rows of the sequence that each anchor lies in.

    Episodes are cut at multiples of `length`, and a short piece goes round again from its anchor.
    So uniform anchors give uniform rows, the first and last of an episode included.
    """
    step: Any = ring.columns["step"]
    each = np.arange(len(anchors))
    first = earlier(ring, anchors, length)[each, length - 1 - step[anchors] % length]
    rows = later(ring, first, length)
    count = np.minimum(step[rows[:, -1]] - step[first] + 1, length - step[first] % length)
    places = (step[anchors] - step[first])[:, None] + np.arange(length)
    return np.take_along_axis(rows, places % count[:, None], axis=1)


def history(ring: Ring, steps: Array, places: Array, lasts: Array, settings: Settings) -> Sample:
    """`steps` are the slots of each sequence, without its burn-in.

    A row lies at `places` among them, and the step before its next observation at `lasts`.
    """
    burn_in, step = settings.burn_in, ring.columns["step"]
    slots = np.hstack([earlier(ring, steps[:, 0], burn_in + 1)[:, :-1], steps])
    now, last = (step[np.take_along_axis(steps, at, axis=1)] for at in (places, lasts))
    return {
        "obs": shaped(stacked(ring, slots.ravel(), settings.frame_stack), slots.shape),
        "action": ring.take("action", slots),
        "is_first": step[slots] == 0,
        "carry": ring.take("carry", slots[:, 0]),
        "places": np.where(now == 0, -1, burn_in + places).astype(np.int32),
        "next_places": (burn_in + lasts + 1).astype(np.int32),
        "elapsed": now.astype(np.float32),
        "next_elapsed": (last + 1).astype(np.float32),
    }


class ReplaySequences(ReplaySampler):
    def _draw(self, rows: Ring, shape: tuple[int, int]) -> Array:
        length = self.settings.sequence_length
        anchors = super()._draw(rows, (1, shape[0] * shape[1] // length))[0]
        return around(rows, anchors, length).reshape(shape)

    def _draw_by_priority(self, shape: tuple[int, int], progress: float) -> tuple[Array, Array]:
        assert self._priorities is not None
        length = self.settings.sequence_length
        anchors = self._priorities.draw(self.rng, shape[0] * shape[1] // length)
        slots = around(self.buffer, anchors, length)
        # A row is as likely as the mean priority of its sequence.
        chances = self._priorities.get(slots).mean(axis=1).repeat(length).reshape(shape)
        return slots.reshape(shape), self._priorities.weights(chances, progress)

    def _gather(
        self, rows: Ring, hindsight: Hindsight | None, slots: Array, gamma: float
    ) -> Sample:
        return super()._gather(rows, None, slots, gamma) | self._history(rows, slots, gamma)

    def _history(self, rows: Ring, slots: Array, gamma: float) -> Sample:
        settings, step = self.settings, rows.columns["step"]
        sequences = slots.reshape(-1, settings.sequence_length)
        first = sequences[np.arange(len(sequences)), step[sequences].argmin(axis=1)]
        # Shapes stay the same while `n_step` grows with the discount.
        steps = later(rows, first, settings.sequence_length + self._form(1.0)[1] - 1)
        places = step[sequences] - step[first, None]
        newest = step[steps[:, -1:]] - step[first, None]
        lasts = np.minimum(places + self._form(gamma)[1] - 1, newest)
        found = history(rows, steps, places, lasts, settings)
        return {"history": shaped(found, (len(slots), len(steps) // len(slots)))}

    def example(self) -> Sample:
        sample = super().example()
        return sample | self._history(self.buffer, np.zeros(sample["reward"].shape, np.intp), 0)


class RolloutSequences(RolloutSampler):
    """Each stream's rows are cut into sequences, inside which episodes may end.

    A short piece at a stream's end goes round again. The shortest pieces are left out first.
    """

    def _filled(self, slots: Array) -> Array:
        length = self.settings.sequence_length
        firsts = np.flatnonzero(places_in_stream(self.buffer.take("env", slots)) % length == 0)
        counts = np.diff(firsts, append=len(slots))
        wanted = self.round_rows // length
        kept = np.resize(np.sort((-counts).argsort(kind="stable")[:wanted]), wanted)
        self._places = np.arange(length) % counts[kept, None]
        return np.asarray(slots[firsts[kept, None] + self._places].ravel())

    def next(self, progress: float) -> tuple[Sample, Array]:
        sample, slots = super().next(progress)
        return sample | self._history(slots.reshape(self._places.shape), self._places), slots

    def _history(self, steps: Array, places: Array) -> Sample:
        found = history(self.buffer, steps, places, places, self.settings)
        return {"history": shaped(found, (1, len(steps)))}

    def example(self) -> Sample:
        zeros = np.zeros(self.round_rows, np.intp).reshape(-1, self.settings.sequence_length)
        return super().example() | self._history(zeros, zeros)


IN_SEQUENCES: dict[type[Sampler], type[Sampler]] = {
    ReplaySampler: ReplaySequences,
    RolloutSampler: RolloutSequences,
}
