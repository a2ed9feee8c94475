"""An action's two forms: the learner's, and the env's own.

The learner sees one row: the `numbers` of every Box, in [-1, 1], and then an index from 0 for each
discrete entry. The values that those entries can take are the `choices`.
"""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from paramserver.core.arrays import Array, Columns
from paramserver.core.spaces import convert
from paramserver.core.spaces.space import OUTSIDE, Path, Space, label, pick

# Envs write "no bound" as inf, or as the largest float32.
_NO_BOUND = 1e30

# Some defaults differ for actions of more entries than each of these.
FEW_ENTRIES, _SEVERAL_ENTRIES = 4, 6


class Part:
    """One leaf of the action space, which lies at `span` of the learner's row."""

    def __init__(self, path: Path, space: Space, first: int) -> None:
        self.path, self.space, self.span = path, space, slice(first, first + space.size)
        self.continuous = space.kind == "Box"
        self._low, self._high = (bound.ravel().astype(np.float64) for bound in space.bounds)
        self._dtype, self._shape = space.dtype, space.shape
        self._whole, self._is_number = space.dtype.kind != "f", space.kind == "Discrete"
        bounded = np.maximum(abs(self._low), abs(self._high)) < _NO_BOUND
        low, high = np.where(bounded, self._low, -1), np.where(bounded, self._high, 1)
        self.bounded = bool(bounded.all())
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
        return int(batch[row]) if self._is_number else batch[row, ...]

    def from_env(self, actions: Any) -> Array:
        """The inverse of `to_env`, for a user's values. Those outside a Box pass -1 or 1."""
        name = label("actions", self.path)
        taken = convert.numbers(name, pick("actions", actions, self.path))
        if not taken.ndim or not len(taken) or taken.size != len(taken) * self.space.size:
            raise ValueError(f"{name} has shape {taken.shape}, not {self.space}")
        if not self.continuous:
            taken = convert.exactly(name, taken, np.int64)
        values: Array = taken.astype(np.float64).reshape(len(taken), -1)
        if not np.isfinite(values).all():
            raise ValueError("an action is not finite")
        if self.continuous:
            return np.asarray((values - self._centre) / np.maximum(self._radius, 1e-30))
        if ((values < self._low) | (values > self._high)).any():
            raise ValueError(f"an action is outside {self.space}")
        return np.asarray(values - self._low)


class ActionLayout:
    def __init__(self, space: Space) -> None:
        self.space, self.size = space, 0
        self.parts: list[Part] = []
        for path, leaf in sorted(space.leaves(), key=lambda found: found[1].kind != "Box"):
            self.parts.append(Part(path, leaf, self.size))
            self.size += leaf.size
        self._only = self.parts[0] if space.low is not None else None
        self._discrete = [part for part in self.parts if not part.continuous]
        self.counts = [count for part in self._discrete for count in part.space.counts]
        self.numbers, self.choices = self.size - len(self.counts), sum(self.counts)
        # A mixed action is neither continuous nor discrete.
        self.continuous, self.discrete = not self.counts, not self.numbers
        self.bounded = all(part.bounded for part in self.parts)
        self.few, self.many = self.size <= FEW_ENTRIES, self.size > _SEVERAL_ENTRIES
        # With more entries, a wild action leads nowhere, or flips a robot over.
        self.very_few = self.size <= 2
        self.dtype = np.int32 if self.discrete else np.float32
        # The width of `encode`'s rows.
        self.width = self.numbers + self.choices
        # Where each discrete entry's choices lie among all.
        ends = itertools.accumulate(self.counts, initial=0)
        self.spans = [slice(*pair) for pair in itertools.pairwise(ends)]
        self._entries = np.repeat(np.arange(len(self.counts)), self.counts)
        self._starts = np.array([span.start for span in self.spans], int)
        self._indices = (np.arange(self.choices) - self._starts[self._entries]).astype(np.int32)
        self._groups, self._group_order = _grouped(np.array(self.counts, int), self._starts)

    def to_env(self, actions: Array) -> Any:
        """(batch, size) as a batch in the env's form. A Dict or Tuple has one of each part."""
        if self._only is not None:
            return self._only.to_env(actions)
        return self.space.assemble({p.path: p.to_env(actions[:, p.span]) for p in self.parts})

    def single(self, batch: Any, row: int) -> Any:
        """One env's action, as `space.sample()` would give it."""
        if self._only is not None:
            return self._only.single(batch, row)
        leaves = {p.path: p.single(pick("action", batch, p.path), row) for p in self.parts}
        return self.space.assemble(leaves)

    def each(self, actions: Array) -> list[Any]:
        """(batch, size) as one action for each env, as `space.sample()` would give it."""
        batch = self.to_env(actions)
        if self._only is not None and self._only.space.bounds[0].ndim:
            return list(batch)
        return [self.single(batch, row) for row in range(len(actions))]

    def from_env(self, actions: Any) -> Array:
        """The inverse of `to_env`, not yet clipped. Raises ValueError for what does not fit."""
        parts = [part.from_env(actions) for part in self.parts]
        if len(set(map(len, parts))) > 1:
            raise ValueError("the parts of actions differ in their number of rows")
        return np.concatenate(parts, axis=1).astype(self.dtype)

    def share_outside(self, actions: Array) -> Array:
        """For each of the `numbers`, the share of the rows in which it is outside its bounds."""
        return np.asarray((abs(actions[:, : self.numbers]) > 1 + OUTSIDE).mean(axis=0))

    def per_entry(self, xp: Any, values: Any, reduce: Callable[[Any], Any], neutral: float) -> Any:
        """(batch, choices) as (batch, discrete entries), by `reduce` over the last axis.

        Entries of about one size are reduced together, so that hundreds compile as soon as a few.
        """
        if len(set(self.counts)) == 1:
            return reduce(values.reshape(len(values), len(self.counts), self.counts[0]))
        results = []
        for places, is_choice in self._groups:
            table = values.take(places.ravel(), axis=1).reshape(len(values), *places.shape)
            results.append(reduce(xp.where(is_choice, table, neutral)))
        return xp.concatenate(results, axis=1).take(self._group_order, axis=1)

    def per_choice(self, values: Any) -> Any:
        """(batch, discrete entries) as an array that broadcasts to (batch, choices)."""
        return values if len(self.counts) == 1 else values[:, self._entries]

    def one_hot(self, xp: Any, chosen: Any) -> Any:
        """(..., discrete entries) as (..., choices)."""
        return (chosen[..., self._entries] == self._indices).astype(xp.float32)

    def encode(self, xp: Any, actions: Any) -> Any:
        """As a network reads them: the numbers, and then the choices one-hot."""
        if self.continuous:
            return actions
        chosen = self.one_hot(xp, actions[..., self.numbers :])
        return xp.concatenate([actions[..., : self.numbers].astype(xp.float32), chosen], axis=-1)

    def clipped(self, actions: Array) -> Array:
        """With the numbers inside their bounds, as the env got them."""
        return np.where(np.arange(self.size) < self.numbers, actions.clip(-1, 1), actions)

    def best(self, scores: Array, mask: Array | None = None) -> Array:
        """For each discrete entry, the index of the allowed choice with the highest score."""
        if mask is not None:
            scores = np.where(mask, scores, -np.inf)
        if len(self.spans) == 1:
            best: Array = scores.argmax(axis=1, keepdims=True)
        else:
            best = self.per_entry(np, scores, lambda x: x.argmax(axis=2, keepdims=False), -np.inf)
        return best

    def decode(self, rows: Array, mask: Array | None) -> Array:
        """The allowed actions that are nearest to `rows` in the form of `encode`."""
        if self.continuous:
            return rows
        chosen = self.best(rows[:, self.numbers :], mask)
        return chosen if self.discrete else np.hstack([rows[:, : self.numbers], chosen])

    def uniform(self, rng: np.random.Generator, batch: int, mask: Array | None) -> Array:
        if self.continuous:
            return rng.random((batch, self.size), np.float32) * 2 - 1
        return self.decode(rng.random((batch, self.width)) * 2 - 1, mask)

    def mask(self, value: Any, batch: tuple[int, ...] = ()) -> Array:
        """A user's action mask as (*batch, choices) booleans. Raises ValueError if it is bad.

        It is one array, or has the form of a Dict or Tuple action, where None allows everything.
        """
        name, space = "the action mask", self.space
        by_place = isinstance(value, tuple | list) and len(value) == len(space.parts)
        by_place = by_place and any(item is None or np.iterable(item) for item in value)
        if not (space.parts and (isinstance(value, dict) or (by_place and space.kind == "Tuple"))):
            return _flags(name, value, space, (*batch, self.choices))
        masks = []
        for part in self._discrete:
            given, shape = value, (*batch, sum(part.space.counts))
            for depth in range(len(part.path)):
                given = None if given is None else pick(name, value, part.path[: depth + 1])
            given = np.ones(shape, bool) if given is None else given
            masks.append(_flags(label(name, part.path), given, part.space, shape))
        return np.concatenate(masks, axis=-1)

    def empty_mask(self, batch: int) -> Columns:
        """A column for masks that allow everything, if these actions can have masks."""
        return {} if self.continuous else {"mask": np.ones((batch, self.choices), bool)}

    def allows(self, mask: Array, actions: Array) -> Array:
        """For each row, whether its mask allows its action."""
        chosen = actions[:, self.numbers :].astype(int) + self._starts
        return np.asarray(np.take_along_axis(mask, chosen, axis=1).all(axis=1))

    def converted(self, actions: Array, other: "ActionLayout") -> Array:
        """The same actions for a space with other bounds, as far as they lie inside it."""
        return np.asarray(other.clipped(other.from_env(self.to_env(actions))), other.dtype)

    def playable(self, mask: Array) -> Array:
        """For each mask, whether it allows some choice of every entry."""
        return np.asarray(np.logical_or.reduceat(mask, self._starts, axis=-1).all(axis=-1))


def _grouped(counts: Array, starts: Array) -> tuple[list[tuple[Array, Array]], Array]:
    """Groups the entries by their counts, to within a factor of 2.

    Each group has a table of its entries' places among all choices, and marks the places that are
    not padding. The second result puts the groups' entries back in their order.
    """
    sizes, groups = np.ceil(np.log2(counts)), []
    for size in np.unique(sizes):
        offsets = np.arange(counts[sizes == size].max())
        is_choice = offsets < counts[sizes == size, None]
        groups.append((starts[sizes == size, None] + offsets * is_choice, is_choice))
    return groups, sizes.argsort(kind="stable").argsort()


def _flags(name: str, value: Any, space: Space, shape: tuple[int, ...]) -> Array:
    *batch, _ = shape
    is_in_parts = isinstance(value, tuple) and space.kind != "Discrete"
    if isinstance(value, list) and not batch:
        is_in_parts = any(map(np.iterable, value))
    if is_in_parts and not batch:  # Gymnasium's form for a MultiDiscrete.
        value = np.concatenate([np.ravel(part) for part in value])
    elif is_in_parts and space.kind == "MultiDiscrete":
        parts = [convert.numbers(name, part) for part in value]
        is_by_entry = [part.shape for part in parts] == [(*batch, n) for n in space.counts]
        value = np.concatenate(parts, axis=-1) if is_by_entry else value
    mask = convert.flags(name, value)
    if mask is not value and (lowest := convert.numbers(name, value).min(initial=0)) < 0:
        raise ValueError(f"{name} holds {lowest:g}. It must be 1 where allowed, and else 0")
    if mask.shape[: len(batch)] != shape[:-1] or mask.size != np.prod(shape):
        raise ValueError(f"{name} has shape {mask.shape}, but {space} needs {shape}")
    return mask.reshape(shape)
