"""The spaces of a run without an env, as its tables show them."""

from pathlib import Path

import numpy as np

from learner.demos import reader, table
from paramserver.core.arrays import Array
from paramserver.core.config.declarations import Settings
from paramserver.core.errors import InputError
from paramserver.core.spaces.env_description import EnvDescription
from paramserver.core.spaces.space import Space

# Whole numbers are taken for choices if they span at most this many values.
_MOST_CHOICES = 16
# The fewest bytes that a row of the replay takes.
_LEAST_ROW_BYTES = 46


def describe(settings: Settings) -> EnvDescription:
    paths, ranges, widths = reader.paths(settings), [], set()
    if others := [path for path in paths if not table.is_table(path)]:
        raise InputError(
            f"{others[0]} is not a .csv or .parquet table, so its spaces must come from an env. "
            "Name that with --env."
        )
    for path in paths:
        with table.opened(path, settings.demo_columns or {}) as file:
            width = len(file.places("observation"))
            table.require_room([path], _LEAST_ROW_BYTES + 8 * (width - 1))
            ranges.append(file.ranges("action"))
            widths.add((width, len(ranges[-1])))
            if len(widths) > 1:
                raise InputError(
                    f"{path} has other columns than {paths[0]}. Name those of the observation and "
                    "the action in demo_columns."
                )
            if np.isnan(ranges[-1]).any():
                raise InputError(f"a column for the action has no number in {path}. Name another.")
    lows, highs, are_whole = np.moveaxis(np.array(ranges), 2, 0)
    unbounded = np.full(width, np.inf)
    action = action_space(lows.min(axis=0), highs.max(axis=0), bool(are_whole.all()))
    return EnvDescription(Path(paths[0]).stem, Space("Box", -unbounded, unbounded), action)


def action_space(low: Array, high: Array, is_whole: bool) -> Space:
    if not is_whole or (high - low).max() >= _MOST_CHOICES:
        return Space("Box", low.astype(np.float32), high.astype(np.float32))
    low, high = low.astype(np.int64), high.astype(np.int64)
    if len(low) > 1:
        return Space("MultiDiscrete", low, high)
    return Space("Discrete", low.reshape(()), high.reshape(()))
