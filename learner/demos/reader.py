"""Reads the files of `demos` into rows of the replay, a piece at a time."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from learner.demos import arrays, roles, table, table_steps
from learner.demos.source import MASKS, Counts, Source, Steps
from learner.replay import capacity
from learner.replay.replay_sampler import NO_MASKS
from learner.replay.ring import observation_names
from paramserver.core.arrays import Array, Columns, take
from paramserver.core.config.declarations import Settings
from paramserver.core.config.run_plan import PolicyPlan
from paramserver.core.errors import InputError
from paramserver.core.formats import codec
from paramserver.core.spaces import convert
from paramserver.core.spaces.actions import ActionLayout
from paramserver.core.spaces.space import label

# Of any one number of the actions, at most this share may lie outside the bounds. It is clipped.
_TRACE = 0.01


@dataclass
class Demos:
    """`pieces` have at most `most` rows in all, and `counts` is whole once they have been read.

    They are new if the run's folder has no copy of them yet.
    """

    pieces: Iterator[Columns]
    most: int
    counts: Counts
    masked: bool
    is_new: bool = True

    @classmethod
    def of(cls, pieces: Iterator[Columns], most: int, counts: Counts, is_new: bool) -> "Demos":
        first = next(pieces)
        counted = _counted(itertools.chain([first], pieces), counts)
        return cls(counted, most, counts, "mask" in first, is_new)


def paths(settings: Settings) -> tuple[str, ...]:
    return (settings.demos,) if isinstance(settings.demos, str) else settings.demos or ()


def read(settings: Settings, policy: PolicyPlan, masked: bool) -> Demos:
    """`masked` says that the env gives masks."""
    counts, names = Counts(), paths(settings)
    if settings.demo_columns and not any(map(table.is_table, names)):
        raise InputError("demo_columns needs a .csv or .parquet file in demos. Leave it out.")
    row_bytes = capacity.row_bytes(settings, capacity.columns(settings, policy, masked))
    table.require_room(filter(table.is_table, names), row_bytes)
    sources = [_open(name, settings, policy, counts) for name in names]
    each = zip(names, sources, strict=True)
    pieces = (_pieces(name, source, policy, masked, settings) for name, source in each)
    most = sum(source.most for source in sources)
    return Demos.of(_numbered(itertools.chain.from_iterable(pieces)), most, counts, is_new=True)


def read_through(settings: Settings, policy: PolicyPlan, masked: bool) -> Demos:
    """Finds any fault in the files, and their `counts`. It keeps no rows."""
    demos = read(settings, policy, masked)
    for _ in demos.pieces:
        pass
    return demos


def _open(name: str, settings: Settings, policy: PolicyPlan, counts: Counts) -> Source:
    if table.is_table(name):
        return table_steps.load(name, settings.demo_columns or {}, policy, counts)
    return arrays.load(name, policy.layout, policy.actions, policy.env.mask_key)


def _pieces(
    name: str, source: Source, policy: PolicyPlan, masked: bool, settings: Settings
) -> Iterator[Columns]:
    actions, outside, count = policy.actions, np.zeros(policy.actions.numbers), 0
    try:
        for steps in source.pieces:
            rows = _rows(steps, policy, masked)
            rows |= {f"cost/{key}": _costs(steps, key) for key in settings.limits or ()}
            if settings.her:
                rows["info"] = _infos(steps, len(rows["reward"]))
            outside += len(rows["reward"]) * actions.share_outside(rows["action"])
            count += len(rows["reward"])
            yield rows | {"action": np.asarray(actions.clipped(rows["action"]), actions.dtype)}
        if not count:
            raise ValueError("they have no step")
        _require_inside(outside / count, actions)
    except table.TableError:
        raise
    except (ValueError, TypeError, LookupError) as error:
        raise InputError(f"the demonstrations {name} do not fit this env: {error}.") from None


def _require_inside(shares: Array, actions: ActionLayout) -> None:
    if shares.max(initial=0) > _TRACE:
        part = next(part for part in actions.parts if shares.argmax() < part.span.stop)
        raise ValueError(
            f"{shares.max():.0%} of {label('actions', part.path)} lie outside {part.space}. Give "
            "them in the env's own units. If the env itself clipped them, clip them likewise"
        )


def _rows(steps: Steps, policy: PolicyPlan, masked: bool) -> Columns:
    rows = {
        "action": policy.actions.from_env(steps["actions"]),
        "reward": convert.numbers("rewards", steps["rewards"]).astype(np.float64).ravel(),
        "terminated": convert.flags("terminations", steps["terminations"]).ravel(),
        "truncated": convert.flags("truncations", steps["truncations"]).flatten(),
    }
    for prefix in ("", "next_"):
        seen, _ = policy.layout.convert(steps[f"{prefix}observations"])
        rows |= {prefix + name: column for name, column in seen.items()}
    count = len(rows["action"])
    if {len(column) for column in rows.values()} != {count}:
        raise ValueError(f"there are {count} actions, so every array needs {count} rows")
    if not (abs(rows["reward"]) <= convert.FLOAT32_MAX).all():
        raise ValueError("a reward is not finite")
    has_masks = all(steps.get(name) is not None for name in MASKS)
    if masked and not has_masks:
        raise ValueError(NO_MASKS)
    if has_masks and not policy.actions.continuous:
        rows |= _masks(steps, rows["action"], policy.actions)
    return rows


def _costs(steps: Steps, key: str) -> Array:
    named = {roles.plain(name): values for name, values in steps.get("infos", {}).items()}
    if (values := steps.get("infos", {}).get(key, named.get(roles.plain(key)))) is None:
        raise ValueError(
            f"they have no costs for the limit on {key}. Name their column in demo_columns, as "
            f"info.{key}=COLUMN, or add the array infos/{key}"
        )
    costs = convert.numbers(f"infos/{key}", values).astype(np.float32).ravel()
    if len(costs) != np.size(steps["rewards"]) or not np.isfinite(costs).all():
        raise ValueError(f"infos/{key} needs one finite number for each step")
    return costs


def _infos(steps: Steps, count: int) -> Array:
    infos = steps.get("infos", {})
    each = ({key: values[i] for key, values in infos.items()} for i in range(count))
    return codec.blobs([codec.encode(info) for info in each])


def _masks(steps: Steps, taken: Array, actions: ActionLayout) -> Columns:
    mask, next_mask = (actions.mask(steps[name], (len(taken),)) for name in MASKS)
    if not (allowed := actions.allows(mask, taken)).all():
        raise ValueError(f"action_masks forbids the action of row {allowed.argmin()}")
    # An episode's last mask may allow nothing.
    return {"mask": mask, "next_mask": next_mask | ~actions.playable(next_mask)[:, None]}


def _numbered(pieces: Iterator[Columns]) -> Iterator[Columns]:
    """Where the next row does not carry on from this one, an episode was cut, flagged or not."""
    episode, step = 0, 0
    for rows, following in itertools.pairwise(itertools.chain(pieces, [{}])):
        rows["truncated"][:-1] |= _jumps(take(rows, slice(-1)), take(rows, slice(1, None)))
        last, first = take(rows, slice(-1, None)), take(following, slice(1))
        rows["truncated"][-1] |= not following or _jumps(last, first)[0]
        ends = rows["terminated"] | rows["truncated"]
        within = np.append(0, ends[:-1].cumsum())
        firsts = np.append(-step, np.flatnonzero(ends) + 1)
        steps = np.arange(len(ends)) - firsts[within]
        yield rows | {"episode": episode + within, "step": steps, "env": np.zeros_like(within)}
        episode, step = episode + int(ends.sum()), 0 if ends[-1] else int(steps[-1]) + 1


def _jumps(rows: Columns, following: Columns) -> Array:
    found = np.zeros(len(rows["reward"]), bool)
    for name in observation_names(following):
        after, seen = rows[f"next_{name}"], following[name]
        if name == "vector":  # One of the two arrays may have been saved as float32.
            after, seen = after.astype(np.float32), seen.astype(np.float32)
        found |= (after != seen).any(axis=tuple(range(1, after.ndim)))
    return found


def _counted(pieces: Iterable[Columns], counts: Counts) -> Iterator[Columns]:
    for rows in pieces:
        counts.steps += len(rows["reward"])
        counts.episodes += int((rows["step"] == 0).sum())
        counts.rewards += float(rows["reward"].sum())
        yield rows
