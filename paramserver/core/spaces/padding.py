"""Agents with unlike spaces share one set of columns. Each uses the first entries of each axis."""

from collections.abc import Sequence

import numpy as np

from paramserver.core.arrays import ALL, Columns


def widest(examples: Sequence[Columns], rows: int) -> Columns:
    """Zeros, each row of which can hold a row of any of `examples`."""
    padded = {}
    for name in dict.fromkeys(name for example in examples for name in example):
        columns = [example[name] for example in examples if name in example]
        _, *shape = np.max([column.shape for column in columns], axis=0)
        dtypes = {column.dtype for column in columns}
        dtype = dtypes.pop() if len(dtypes) == 1 else np.float32  # It holds any index or pixel.
        padded[name] = np.zeros((rows, *shape), dtype)
    return padded


def crop(columns: Columns, like: Columns) -> Columns:
    """Views of those columns that `like` has, with its widths."""
    return {
        name: columns[name][ALL, *map(slice, example.shape[1:])]
        for name, example in like.items()
        if name in columns
    }
