"""Keeps the detail of observations that vary little beside their size, such as timestamps.

Explorers send float64. The replay and the networks have float32, which would round 1.7e9 + 30 to
1.7e9. So such an entry is stored as its distance from the first value that the run saw.
"""

from collections.abc import Sequence

import numpy as np

from learner.replay.goals import goal_leaves
from paramserver.core.arrays import Array, Columns, Params
from paramserver.core.config.declarations import Settings
from paramserver.core.spaces.observations import ObservationLayout

# An entry whose first values span more than this share of their size keeps the origin 0.
_NARROW = 2**-10
_VECTORS = ("vector", "next_vector")


class Origin:
    """`values` has a row for each policy's vector, which is NaN until its first rows have come."""

    def __init__(
        self, layouts: Sequence[ObservationLayout], settings: Settings, saved: Array
    ) -> None:
        shape = len(layouts), max(layout.width for layout in layouts)
        self._movable, self._is_float32 = np.zeros(shape, bool), np.zeros(shape, bool)
        for policy, layout in enumerate(layouts):
            for leaf in layout.leaves:
                if leaf.column == "vector" and leaf.space.kind == "Box":
                    # Without a normaliser, the networks must get the values as they are.
                    self._movable[policy, leaf.span] = settings.normalize_observations
                    self._is_float32[policy, leaf.span] = leaf.space.dtype == np.float32
        self._goals = [leaf.span for leaf in goal_leaves(layouts[0])] if settings.her else []
        self.values = np.full(shape, saved)
        self._unsettled = set(np.flatnonzero(np.isnan(self.values).any(axis=1)).tolist())

    def subtract(self, rows: Columns) -> Columns:
        """The rows as the replay holds them. A policy's first rows settle its origin."""
        policies = rows["env"] % len(self.values)
        for policy in self._unsettled and self._unsettled.intersection(policies.tolist()):
            vectors = [rows[name][policies == policy] for name in _VECTORS]
            self._settle(policy, np.concatenate(vectors))
        origins = self.values[policies] if len(self.values) > 1 else self.values
        return rows | {name: (rows[name] - origins).astype(np.float32) for name in _VECTORS}

    def _settle(self, policy: int, vectors: Array) -> None:
        first, low, high = vectors[0].copy(), vectors.min(axis=0), vectors.max(axis=0)
        if self._goals:  # Hindsight copies one goal over the other, so they share their origin.
            achieved, desired = self._goals
            first[desired] = first[achieved]
            low[desired] = low[achieved] = np.minimum(low[achieved], low[desired])
            high[desired] = high[achieved] = np.maximum(high[achieved], high[desired])
        is_narrow = high - low < _NARROW * abs(first)
        # A Box is float32 unless it is told otherwise, and many an env gives float64 in it.
        is_whole = self._is_float32[policy] & (vectors == vectors.astype(np.float32)).all(axis=0)
        if self._goals:
            is_whole[desired] = is_whole[achieved] = is_whole[achieved] & is_whole[desired]
        self.values[policy] = np.where(self._movable[policy] & is_narrow & ~is_whole, first, 0)
        self._unsettled.remove(policy)

    def add(self, stored: Array, first: int = 0, policy: int = 0) -> Array:
        """The env's own values, for the stored entries from `first` on."""
        origin = self.values[policy, first : first + stored.shape[-1]]
        return np.asarray(stored + (np.float64(0) if policy in self._unsettled else origin))

    def for_explorers(self, weights: Params, policy: int) -> Params:
        """The weights, with a normaliser that takes the env's own values."""
        if (normalizer := weights["normalizer"]) is None:
            return weights
        mean = self.add(normalizer["mean"], policy=policy)
        return weights | {"normalizer": normalizer | {"mean": mean}}


def added_back(rows: Columns, origin: Array) -> Columns:
    """Another run's rows with the env's own values. `origin` is that run's."""
    return rows | {name: rows[name] + origin for name in _VECTORS}
