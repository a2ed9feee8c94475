"""Reads demonstrations, from an `.npz` file or a Minari dataset, into rows of the replay."""

import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from paramserver.core.arrays import Array, Columns, concatenate
from paramserver.core.errors import InputError
from paramserver.core.formats import codec
from paramserver.core.spaces import convert
from paramserver.core.spaces.actions import ActionLayout
from paramserver.core.spaces.observations import ObservationLayout
from paramserver.core.spaces.space import label
from paramserver.core.system import extras, resources

_MASKS = ("action_masks", "next_action_masks")
NO_MASKS = (
    "it has action masks, and they have none. Add the arrays action_masks and next_action_masks, "
    "or in a Minari dataset the info action_mask"
)
# Of any one number of the actions, at most this share may lie outside the bounds. It is clipped.
_TRACE = 0.01
_LAYOUT = (
    "It needs observations, next_observations, actions, rewards, terminations and truncations, "
    "with a row for each step, and observations/KEY or actions/KEY for each part of a Dict."
)


def read(
    source: str, layout: ObservationLayout, actions: ActionLayout, masked: bool, mask_key: Any
) -> Columns:
    """`masked` says that the env gives masks, and `mask_key` where its observation has them."""
    is_file = source.endswith(".npz") or Path(source).is_file()
    tables = [_npz(source, layout, actions, mask_key)] if is_file else _minari(source, mask_key)
    try:
        rows = concatenate([_rows(table, layout, actions, masked) for table in tables])
        rows["action"] = _inside_bounds(rows["action"], actions)
    except (ValueError, TypeError, LookupError) as error:
        raise InputError(f"the demonstrations {source} do not fit this env: {error}.") from None
    count = len(rows["reward"])
    starts = np.append(True, (rows["terminated"] | rows["truncated"])[:-1])
    rows["episode"] = starts.cumsum() - 1
    rows["step"] = np.arange(count) - np.flatnonzero(starts)[rows["episode"]]
    rows["env"] = np.zeros(count, np.int32)
    return rows


def _inside_bounds(taken: Array, actions: ActionLayout) -> Array:
    shares = actions.share_outside(taken)
    if shares.max(initial=0) > _TRACE:
        part = next(part for part in actions.parts if shares.argmax() < part.span.stop)
        raise ValueError(
            f"{shares.max():.0%} of {label('actions', part.path)} lie outside {part.space}. Give "
            "them in the env's own units. If the env itself clipped them, clip them likewise"
        )
    return np.asarray(actions.clipped(taken), actions.dtype)


def _rows(
    table: dict[str, Any], layout: ObservationLayout, actions: ActionLayout, masked: bool
) -> Columns:
    taken = actions.from_env(table["actions"])
    count = len(taken)
    rows = {
        "action": taken,
        "reward": convert.numbers("rewards", table["rewards"]).astype(np.float64).ravel(),
        "terminated": convert.flags("terminations", table["terminations"]).ravel(),
        "truncated": convert.flags("truncations", table["truncations"]).flatten(),
    }
    for prefix in ("", "next_"):
        seen, _ = layout.convert(table[f"{prefix}observations"])
        rows |= {prefix + name: column for name, column in seen.items()}
    if {len(column) for column in rows.values()} != {count}:
        raise ValueError(f"there are {count} actions, so every array needs {count} rows")
    if not (abs(rows["reward"]) <= convert.FLOAT32_MAX).all():
        raise ValueError("a reward is not finite")
    has_masks = all(table.get(name) is not None for name in _MASKS)
    if masked and not has_masks:
        raise ValueError(NO_MASKS)
    if has_masks and not actions.continuous:
        rows |= _masks(table, rows["action"], actions)

    # Where the next row does not carry on from this one, an episode was cut, flagged or not.
    rows["truncated"][-1] = True
    for name in layout.columns:
        after, following = rows[f"next_{name}"][:-1], rows[name][1:]
        if name == "vector":  # One of the two arrays may have been saved as float32.
            after, following = after.astype(np.float32), following.astype(np.float32)
        jumps = after != following
        rows["truncated"][:-1] |= jumps.any(axis=tuple(range(1, jumps.ndim)))
    infos = table.get("infos", {})
    each = ({key: values[i] for key, values in infos.items()} for i in range(count))
    rows["info"] = codec.blobs([codec.encode(info) for info in each])
    return rows


def _masks(table: dict[str, Any], taken: Array, actions: ActionLayout) -> Columns:
    mask, next_mask = (actions.mask(table[name], (len(taken),)) for name in _MASKS)
    chosen = taken[:, actions.numbers :].astype(int)
    allowed = np.take_along_axis(mask, chosen + [span.start for span in actions.spans], axis=1)
    if not allowed.all():
        raise ValueError(f"action_masks forbids the action of row {allowed.all(axis=1).argmin()}")
    # An episode's last mask may allow nothing.
    return {"mask": mask, "next_mask": next_mask | ~actions.playable(next_mask)[:, None]}


def _npz(
    path: str, layout: ObservationLayout, actions: ActionLayout, mask_key: str | None
) -> dict[str, Any]:
    try:
        with zipfile.ZipFile(path) as archive:
            size = sum(member.file_size for member in archive.infolist())
        if size > resources.ram() // 4:
            raise InputError(f"{path} unpacks to {size / 2**30:.1f} GiB, over a quarter of memory.")
        with np.load(path, allow_pickle=False) as file:
            if "acs" in file:
                raise InputError(
                    f"{path} has the layout of OpenAI baselines, which holds pickles. If you trust "
                    "it, convert it with: paramserver convert-demos FILE NEW.npz --env ID"
                )
            return _table(file, layout, actions, mask_key)
    except InputError:
        raise
    except KeyError as error:
        raise InputError(f"in {path}, {error.args[0]}. {_LAYOUT}") from None
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}. Check the path.") from None
    except (ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"{path} is not an .npz of plain arrays ({error}). {_LAYOUT}") from None


def _table(
    file: Any, layout: ObservationLayout, actions: ActionLayout, mask_key: str | None
) -> dict[str, Any]:
    table = {name: file[name] for name in ("rewards", "terminations", "truncations")}
    table["infos"] = {key[6:]: file[key] for key in file if key.startswith("infos/")}
    paths = [("actions", *part.path) for part in actions.parts]
    for name, masks in zip(("observations", "next_observations"), _MASKS, strict=True):
        table[masks] = file[masks] if masks in file else _below(file, f"{name}/{mask_key}")
        paths += [(name, *leaf.path) for leaf in layout.leaves]
    for path in paths:
        node = table
        for parent in path[:-1]:
            node = node.setdefault(parent, {})
        node[path[-1]] = file["/".join(map(str, path))]
    return table


def _below(file: Any, name: str) -> Any:
    """The array of this name, or the arrays of its parts side by side, or None."""
    parts = [file[key] for key in sorted(file) if key == name or key.startswith(f"{name}/")]
    return np.hstack([part.reshape(len(part), -1) for part in parts]) if parts else None


def _minari(name: str, mask_key: str | None) -> Iterator[dict[str, Any]]:
    try:
        import minari

        dataset = minari.load_dataset(name)
    except ImportError:
        raise InputError(
            f"{name} is not a file, so check the path. A Minari id needs the package minari. "
            + extras.install_extra("minari")
        ) from None
    except (OSError, ValueError, TypeError):
        raise InputError(
            f"{name} is neither a file nor a Minari dataset on this machine. Check the path, or "
            f"run: minari download {name}"
        ) from None
    return (_minari_table(episode, mask_key) for episode in dataset.iterate_episodes())


def _minari_table(episode: Any, mask_key: str | None) -> dict[str, Any]:
    steps = len(episode.rewards)
    infos = (episode.infos or {}).items()
    masks = episode.observations[mask_key] if mask_key else dict(infos).get("action_mask")
    return {
        "action_masks": jax.tree.map(lambda x: x[:-1], masks),
        "next_action_masks": jax.tree.map(lambda x: x[1:], masks),
        "observations": jax.tree.map(lambda x: x[:-1], episode.observations),
        "next_observations": jax.tree.map(lambda x: x[1:], episode.observations),
        "actions": episode.actions,
        "rewards": episode.rewards,
        "terminations": episode.terminations,
        "truncations": episode.truncations,
        "infos": {
            k: v[-steps:] for k, v in infos if isinstance(v, np.ndarray) and v.dtype != object
        },
    }
