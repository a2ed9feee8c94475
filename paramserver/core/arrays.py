"""The kinds of arrays that every package passes around."""

from collections.abc import Sequence
from typing import Any

import numpy as np

Array = np.ndarray[Any, Any]
# Arrays by name, with one row for each env or each transition.
Columns = dict[str, Array]
# Nested dicts and lists of a network's arrays.
Params = Any
# Some rows of an array: their indices, or ALL.
Rows = slice | Array
ALL = slice(None)


def where(chosen: Array) -> Rows:
    """The rows that are true. `ALL` spares whoever takes them a copy."""
    return ALL if np.count_nonzero(chosen) == len(chosen) else np.flatnonzero(chosen)


def take(columns: Columns, rows: Rows) -> Columns:
    return columns if rows is ALL else {name: column[rows] for name, column in columns.items()}


def copy(columns: Columns) -> Columns:
    return {name: column.copy() for name, column in columns.items()}


def concatenate(parts: Sequence[Columns]) -> Columns:
    """Masks are the only columns that a part may lack. They then allow everything."""
    joined = {}
    for name in dict.fromkeys(name for part in parts for name in part):
        try:
            joined[name] = np.concatenate([part[name] for part in parts])
        except KeyError:
            width = next(part[name].shape[1] for part in parts if name in part)
            filled = [p.get(name, np.ones((len(p["vector"]), width), bool)) for p in parts]
            joined[name] = np.concatenate(filled)
    return joined
