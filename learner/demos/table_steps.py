"""Makes steps of a table's rows. A row's next observation is that of the next row."""

import contextlib
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np

from learner.demos import roles, table
from learner.demos.source import MASKS, Counts, Source, Steps, nested
from paramserver.core.arrays import Array
from paramserver.core.config.parsers import COLUMN_ROLES
from paramserver.core.config.run_plan import PolicyPlan
from paramserver.core.errors import InputError
from paramserver.core.spaces.space import Path, Space

# A time between two rows is a gap if it is this many times the usual one, or that much shorter.
_GAP = 1.5
MISSING = "step(s) with a missing value, or before one"
BEFORE_GAP = "step(s) before a gap in time"
LAST = "last row(s) of an episode, with no next observation"
_FIXES = {
    MISSING: "Fill the values in, or leave such columns out",
    BEFORE_GAP: "If the steps are uneven on purpose, add time= to demo_columns",
    LAST: "Check the column for episode, and sort the rows by episode and time",
}


def usable(
    rows: Array, places: dict[str, list[int]], usual: float | None, dropped: Counter[str]
) -> tuple[Array, Array]:
    """For each row but the last: whether it gives a step, and whether the next one carries on.

    `usual` is the time between two rows. A step that terminates needs no next observation.
    """
    is_known, now, then = np.isfinite(rows), rows[:-1], rows[1:]
    situation = places["observation"] + places["episode"] + places["time"]
    is_placed: Any = is_known[:, situation].all(axis=1)
    is_whole = is_placed & is_known[:, places["action"] + places["reward"] + places["info"]].all(1)
    terminated, truncated = (flags(now, places[role]) for role in ("terminated", "truncated"))
    episodes = np.nan_to_num(now[:, places["episode"]] - then[:, places["episode"]])
    is_last = episodes.any(axis=1) | terminated | truncated | ~is_known[1:].any(axis=1)
    has_gap = np.zeros(len(now), bool)
    if usual is not None:
        ratio = (then - now)[:, places["time"][0]] / usual
        has_gap = (ratio > _GAP) | (ratio < 1 / _GAP)
    goes_on = ~is_last & is_placed[1:] & ~has_gap
    kept = is_whole[:-1] & (goes_on | terminated)
    dropped[LAST] += int((~kept & is_last & ~terminated).sum())
    dropped[BEFORE_GAP] += int((~kept & ~is_last & has_gap).sum())
    dropped[MISSING] += int((~kept & np.where(is_last, terminated, ~has_gap)).sum())
    return kept, goes_on


def flags(rows: Array, places: list[int]) -> Array:
    """An empty cell is false."""
    return np.asarray(np.nan_to_num(rows[:, places]).any(axis=1))


def load(path: str, given: roles.Roles, policy: PolicyPlan, counts: Counts) -> Source:
    pieces = _pieces(path, given, policy, counts)
    return Source(next(pieces)["count"], pieces)


def _pieces(path: str, given: roles.Roles, policy: PolicyPlan, counts: Counts) -> Iterator[Steps]:
    """The first has only the `count` of rows."""
    with table.opened(path, given) as file:
        counts.columns = file.columns
        observed = _Parts(file, "observation", [(x.path, x.space) for x in policy.layout.leaves])
        acted = _Parts(file, "action", policy.env.action_space.leaves())
        count = file.load()
        yield {"count": count}
        places = {role: file.places(role) for role in COLUMN_ROLES}
        infos = dict(zip(_info_keys(file.columns), places["info"], strict=True))
        usual, dropped, is_empty = None, Counter[str](), np.ones(len(file.names), bool)
        for rows in file.pieces(count):
            usual = usual or _usual_time(rows, places)
            is_empty &= np.isnan(rows).all(axis=0)
            kept, goes_on = usable(rows, places, usual, dropped)
            now, then = rows[:-1][kept], np.where(goes_on[:, None], rows[1:], rows[:-1])[kept]
            if len(now):
                steps = {
                    "observations": observed.of(now),
                    "next_observations": observed.of(then),
                    "actions": acted.of(now),
                    "rewards": now[:, places["reward"]],
                    "terminations": flags(now, places["terminated"]),
                    "truncations": np.zeros(len(now), bool),
                    "infos": {key: now[:, i] for key, i in infos.items()},
                }
                yield steps | _masks(steps, policy.env.mask_key)
        is_empty[places["terminated"] + places["truncated"]] = False
        if count and is_empty.any():
            name = file.names[is_empty.argmax()]
            raise table.TableError(f"the column {name} of {path} has no number. Name another.")
        _require_most(path, count, dropped)
        counts.dropped += dropped


def _require_most(path: str, count: int, dropped: Counter[str]) -> None:
    if not count:
        raise table.TableError(f"{path} has no row below its header. Check the file.")
    if 2 * dropped.total() > count:
        ((why, most),) = dropped.most_common(1)
        raise table.TableError(
            f"most of the {count:,} rows of {path} give no step: it has {most:,} {why}. "
            f"{_FIXES[why]}."
        )


def _usual_time(rows: Array, places: dict[str, list[int]]) -> float | None:
    if not places["time"]:
        return None
    times = np.diff(rows[:, places["time"][0]])
    return float(np.median(times[times > 0])) if (times > 0).any() else np.inf


def _info_keys(columns: roles.Roles) -> Iterator[str]:
    """The role `info.KEY` gives its column that key. Any other column is named after its own."""
    for name, own in columns.items():
        role, _, key = name.partition(".")
        for column in own if role == "info" else ():
            yield key or re.sub(r"(?i)^infos?[\W_]+", "", column.strip())


def _masks(steps: Steps, key: str | None) -> Steps:
    with contextlib.suppress(LookupError):
        if key is not None:
            both = steps["observations"][key], steps["next_observations"][key]
            return dict(zip(MASKS, both, strict=True))
    return {}


class _Parts:
    """Takes an observation or an action out of rows, in the env's form."""

    def __init__(self, file: table.Table, role: str, parts: list[tuple[Path, Space]]) -> None:
        try:
            names = roles.by_part(role, file.columns, parts)
        except InputError as error:
            raise table.TableError(f"{file.path} {error}") from None
        self._parts = [
            (path, space.shape, list(map(file.names.index, names[path]))) for path, space in parts
        ]

    def of(self, rows: Array) -> Any:
        return nested(
            {path: rows[:, own].reshape(len(rows), *shape) for path, shape, own in self._parts}
        )
