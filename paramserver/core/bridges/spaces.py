"""Spaces as a config writes them, and their values as numbers on a line."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from paramserver.core.errors import InputError

_LEAVES = spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary
_FORMS = (
    "Give a count of choices, such as 3; the bounds of one number, such as [0, 100]; or a table "
    "such as {low = [0, -1], high = [9, 1]} or {low = -inf, high = inf, shape = 4}."
)


def parse(name: str, given: Any) -> spaces.Space[Any]:
    if isinstance(given, spaces.Space):
        return given
    try:
        if type(given) is int and given > 0:
            return spaces.Discrete(given)
        return _box(**given) if isinstance(given, Mapping) else _box(*_bounds(given))
    except (TypeError, ValueError):
        raise InputError(
            f"{name} is {repr(given)[:200]}, which is no clear space. {_FORMS}"
        ) from None


def _bounds(given: Any) -> Any:
    """Two lists of two could be either the lows and the highs, or each number's bounds."""
    bounds = np.array(given, float)
    if bounds.shape == (2, 2) or 2 not in bounds.shape:
        raise ValueError
    return bounds if len(bounds) == 2 else bounds.T


def _box(low: Any, high: Any, shape: Any = 1) -> spaces.Box:
    low, high, _ = np.broadcast_arrays(np.array(low, float), np.array(high, float), np.empty(shape))
    if not (low <= high).all():
        raise ValueError
    return spaces.Box(low.copy(), high.copy(), dtype=np.float64)


def size(space: Any) -> int:
    if isinstance(space, _LEAVES):
        return math.prod(space.shape or ())
    if not isinstance(space, spaces.Dict | spaces.Tuple):
        raise InputError(f"a program's line cannot hold a {space}. Describe it as a Box.")
    return sum(size(space[key]) for key in _keys(space))


def _keys(space: Any) -> Any:
    return space.keys() if isinstance(space, spaces.Dict) else range(len(space))


def from_numbers(space: Any, numbers: list[float]) -> Any:
    """A Dict's parts follow each other in its own order. Raises ValueError for a fraction."""
    if isinstance(space, _LEAVES):
        if np.dtype(space.dtype).kind != "f" and not all(x.is_integer() for x in numbers):
            raise ValueError(f"{space} takes whole numbers")
        return np.array(numbers).astype(space.dtype).reshape(space.shape or ())[()]
    parts, first = {}, 0
    for key in _keys(space):
        end = first + size(space[key])
        parts[key], first = from_numbers(space[key], numbers[first:end]), end
    return parts if isinstance(space, spaces.Dict) else tuple(parts.values())


def to_numbers(space: Any, value: Any) -> Iterator[float]:
    if isinstance(space, _LEAVES):
        is_whole = np.dtype(space.dtype).kind != "f"
        yield from np.asarray(value, np.int64 if is_whole else None).ravel().tolist()
        return
    for key in _keys(space):
        yield from to_numbers(space[key], value[key])
