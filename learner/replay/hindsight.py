"""Hindsight experience replay with `future` goals (Andrychowicz et al., 2017)."""

import numpy as np

from learner.replay.goals import Goals
from learner.replay.ring import NONE, Ring
from learner.replay.transitions import Sample, transitions
from paramserver.core.arrays import Array, Columns

RELABELLED = 0.8
# Goals come from stretches that have ended. A long episode is cut into stretches of this length.
_STRETCH = 1000
# This bounds how much more often than others a rare transition is replayed.
_REDRAWS = 32


class Hindsight:
    def __init__(self, ring: Ring, goals: Goals) -> None:
        self._ring, self._goals = ring, goals
        # The slots of each ended stretch side by side, so that a later row is one lookup away.
        self._order = np.zeros(2 * ring.capacity, np.int32)
        self._filled = 0
        self._place = np.zeros(ring.capacity, np.int32)
        self._left = np.zeros(ring.capacity, np.int16)
        # Whether the goal that a row's stretch ends on had still to be reached.
        self._underway = np.zeros(ring.capacity, bool)

    def added(self, rows: Columns, slots: Array, ended: Array) -> None:
        self._goals.observe(rows)
        self._left[slots], self._underway[slots] = 0, False
        last = rows["terminated"] | rows["truncated"] | (rows["step"] % _STRETCH == _STRETCH - 1)
        for slot in [*slots[last].tolist(), *ended.tolist()]:
            self._close(slot)

    def _close(self, slot: int) -> None:
        if self._left[slot]:
            return
        stretch, previous = [slot], self._ring.previous.item
        for _ in range(self._ring.columns["step"][slot] % _STRETCH):
            if (slot := previous(slot)) == NONE:
                break
            stretch.append(slot)
        stretch.reverse()
        places = (self._filled + np.arange(len(stretch))) % len(self._order)
        self._filled += len(stretch)
        self._order[places], self._place[stretch] = stretch, places
        self._left[stretch] = np.arange(len(stretch), 0, -1)
        ring, span, slots = self._ring, self._goals.achieved.span, np.array(stretch)
        last = ring.columns["next_vector"][slots[-1], span]
        before, infos = ring.columns["vector"][slots, span], ring.take("info", slots)
        self._underway[slots] = ~self._goals.reached(before, np.tile(last, (len(slots), 1)), infos)

    def favour_underway(self, slots: Array, rng: np.random.Generator) -> None:
        """Draws half of each batch again, in place, until it has rows where something is achieved.

        Until an arm finds its block, nearly every hindsight goal is where the block lies anyway.
        Those teach it only to keep away.
        """
        half = slots[:, : slots.shape[1] // 2]
        for _ in range(_REDRAWS):
            idle = ~self._underway[half]
            half[idle] = self._ring.draw(rng, int(idle.sum()))

    def transitions(
        self, slots: Array, rng: np.random.Generator, gamma: float, n_step: int, frames: int
    ) -> Sample:
        ring, goals = self._ring, self._goals
        achieved = ring.columns["next_vector"][:, goals.achieved.span]
        desired = ring.columns["vector"][:, goals.desired.span]
        chosen = np.flatnonzero((rng.random(len(slots)) < RELABELLED) & (self._left[slots] > 0))
        ahead = rng.integers(self._left[slots[chosen]])
        goal = achieved[self._order[(self._place[slots[chosen]] + ahead) % len(self._order)]]

        def outcome(at: Array) -> tuple[Array, Array]:
            reward, terminated = ring.take("reward", at), ring.take("terminated", at)
            if len(at := at[chosen]):
                reached, infos = achieved[at], ring.take("info", at)
                reward[chosen] = goals.reward(reached, goal, infos)
                # A termination that the real goal does not explain, such as a fall, still holds.
                other = terminated[chosen]
                if other.any():
                    other[other] = ~goals.ends(reached[other], desired[at[other]], infos[other])
                terminated[chosen] = other | goals.ends(reached, goal, infos)
            return reward, terminated

        sample = transitions(ring, slots, outcome, gamma, n_step, frames)
        for stack in (sample["obs"], sample["next_obs"]):
            stack["vector"][chosen, :, goals.desired.span] = goal[:, None]
        return sample
