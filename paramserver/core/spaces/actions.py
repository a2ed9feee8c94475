"""An action's two forms: the learner's, and the env's own.

The learner sees a Box as float32 in [-1, 1], and any discrete space as indices from 0.
"""

from typing import Any

import numpy as np

from paramserver.core.arrays import Array, Columns
from paramserver.core.spaces import convert
from paramserver.core.spaces.space import Space

# Envs write "no bound" as inf, or as the largest float32.
_NO_BOUND = 1e30

# Some defaults differ for actions of more entries than this.
FEW_ENTRIES = 4


class ActionLayout:
    def __init__(self, space: Space) -> None:
        self.space = space
        self.continuous = space.kind == "Box"
        self.size = space.size
        self.dtype = np.float32 if self.continuous else np.int32
        self.counts = [] if self.continuous else space.counts
        self.outputs = self.size if self.continuous else sum(self.counts)
        ends = np.cumsum(self.counts, dtype=int).tolist()
        self.spans = [slice(end - count, end) for end, count in zip(ends, self.counts, strict=True)]

        self._low, self._high = (bound.ravel().astype(np.float64) for bound in space.bounds)
        self._dtype, self._shape = space.dtype, space.shape
        self._whole, self._is_number = space.dtype.kind != "f", space.kind == "Discrete"
        bounded = np.maximum(abs(self._low), abs(self._high)) < _NO_BOUND
        low, high = np.where(bounded, self._low, -1), np.where(bounded, self._high, 1)
        self.bounded = self.continuous and bool(bounded.all())
        self._centre = (low + high) / 2
        # The extra half gives the outermost integers as much room as the others.
        self._radius = (high - low) / 2 + (0.5 if self._whole else 0)

    def to_env(self, actions: Array) -> Array:
        """(batch, size) in the learner's form to (batch, *shape) in the space's dtype."""
        if self.continuous:
            values = actions * self._radius + self._centre
            if self._whole:
                values = np.rint(values)
            values = np.minimum(np.maximum(values, self._low), self._high)
        else:
            values = actions + self._low
        result: Array = values.astype(self._dtype).reshape(len(actions), *self._shape)
        return result

    def single(self, batch: Array, row: int) -> Any:
        """One env's action, as `space.sample()` would give it."""
        return int(batch[row]) if self._is_number else batch[row, ...]

    def from_env(self, actions: Array) -> Array:
        """The inverse of `to_env`. Values outside a Box are clipped."""
        values = actions.reshape(len(actions), self.size)
        result: Array = values - self._low
        if self.continuous:
            result = np.clip((values - self._centre) / np.maximum(self._radius, 1e-30), -1, 1)
        return result.astype(self.dtype)

    def best(self, scores: Array, mask: Array | None = None) -> Array:
        """The allowed index of the highest score, for each entry of a discrete space."""
        if mask is not None:
            scores = np.where(mask, scores, -np.inf)
        if len(self.spans) == 1:
            best: Array = scores.argmax(axis=1, keepdims=True)
            return best
        parts = [scores[:, span].argmax(axis=1, keepdims=True) for span in self.spans]
        return np.concatenate(parts, axis=1)

    def uniform(self, rng: np.random.Generator, batch: int, mask: Array | None) -> Array:
        if self.continuous:
            return rng.random((batch, self.size), np.float32) * 2 - 1
        return self.best(rng.random((batch, self.outputs)), mask)

    def mask(self, value: Any, batch: tuple[int, ...] = ()) -> Array:
        """A user's action mask as (*batch, outputs) booleans. Raises ValueError if it is bad."""
        if isinstance(value, tuple) and not batch:  # Gymnasium's form for a MultiDiscrete.
            value = np.concatenate([np.ravel(part) for part in value])
        mask = convert.flags("the action mask", value)
        if mask.shape[: len(batch)] != batch or mask.size != np.prod([*batch, self.outputs]):
            raise ValueError(
                f"the action mask has shape {mask.shape}, but {self.space} needs "
                f"{(*batch, self.outputs)}"
            )
        return mask.reshape(*batch, self.outputs)

    def empty_mask(self, batch: int) -> Columns:
        """A column for masks that allow everything, if these actions can have masks."""
        return {} if self.continuous else {"mask": np.ones((batch, self.outputs), bool)}

    def playable(self, mask: Array) -> bool:
        return all(mask[..., span].any(axis=-1).all() for span in self.spans)
