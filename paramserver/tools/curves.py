"""Reads runs' logs as curves, and groups the runs that differ only in their seed."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from paramserver.core.arrays import Array
from paramserver.core.config import stored_run, toml_file
from paramserver.core.errors import InputError
from paramserver.core.formats import files, migrations

X_FIELDS = {"steps": "env_steps", "seconds": "seconds"}
_Y_FIELDS = {
    "train": {"return": "episode_return", "success": "success_rate"},
    "eval": {"return": "mean_return", "success": "success_rate"},
}
_POINTS = 400


@dataclass(frozen=True)
class Curve:
    folder: Path
    seed: int
    settings: dict[str, Any]
    x: Array
    y: Array
    logged: set[str]
    env_code: str | None = None
    # Of a curve of evaluations: how many episodes the latest played.
    episodes: int | None = None


def folders(given: Path) -> list[Path]:
    if found := [run for run in files.runs_in(given) if (run / files.METRICS).exists()]:
        return found
    raise InputError(f"{given} is no run folder, and holds none. Give the out of a training.")


def read(folder: Path, x: str, y: str, kind: str) -> Curve:
    """It has no points if the run has not logged any yet."""
    path, name = folder / files.METRICS, _Y_FIELDS[kind].get(y, y)
    with files.reading(path, "log"):
        # The last line of a run in progress may be half written.
        lines = files.read_bytes(path, files.MAX_FILE_BYTES).split(b"\n")[:-1]
        records = [json.loads(line) for line in lines if line.strip()]
        versions = [record["format_version"] for record in records]
    migrations.check_version("metrics", max(versions, default=1), path)
    with files.reading(path, "log"):
        records = [migrations.migrate("metrics", r["format_version"], r) for r in records]
        # The closing evaluation plays other episodes than the rest of the curve.
        records = [r for r in records if r["kind"] == kind and not r.get("closing")]
        points = [(r[X_FIELDS[x]], r[name]) for r in records if _is_number(r.get(name))]
        xs, ys = np.array(sorted(points, key=lambda point: point[0]), float).reshape(-1, 2).T
    known = {key for record in records for key, value in record.items() if _is_number(value)}
    settings = toml_file.describe(stored_run.read(folder))
    code = stored_run.env_code(folder)
    episodes = records[-1].get("episodes") if records and kind == "eval" else None
    return Curve(folder, settings.pop("seed", 0), settings, xs, ys, known, code, episodes)


def _is_number(value: object) -> bool:
    return isinstance(value, int | float)


def grouped(curves: list[Curve]) -> list[list[Curve]]:
    """Two runs of one seed must differ in something that was not saved, so they stay apart."""
    groups: list[list[Curve]] = []
    for curve in curves:
        alike = (group for group in groups if _are_alike(group[0], curve))
        home = next((g for g in alike if all(other.seed != curve.seed for other in g)), [])
        groups += [] if home else [home]
        home.append(curve)
    return groups


def _are_alike(a: Curve, b: Curve) -> bool:
    return a.settings == b.settings and len({a.env_code, b.env_code} - {None}) <= 1


def labels(groups: list[list[Curve]]) -> list[str]:
    """Each names the algorithm, the env if envs differ, and what tells it from its namesakes."""
    every = [group[0].settings for group in groups]
    one_env = len({str(settings.get("env")) for settings in every}) == 1
    heads = [f"{s.get('algo')}" + ("" if one_env else f" on {s.get('env')}") for s in every]
    texts = []
    for head, settings, group in zip(heads, every, groups, strict=True):
        namesakes = [other for same, other in zip(heads, every, strict=True) if same == head]
        differing = [k for k, v in settings.items() if any(o.get(k) != v for o in namesakes)]
        words = [f"{name}={settings[name]}" for name in differing]
        telling = len(words) <= 3 and every.count(settings) == 1
        text = ", ".join([head, *(words if telling else [str(group[0].folder)])])
        texts.append(text + (f" ({len(group)} seeds)" if len(group) > 1 else ""))
    return texts


def band(curves: list[Curve]) -> tuple[Array, Array, Array, Array]:
    """x, and the mean, lowest and highest of the runs that have come that far."""
    if len(curves) == 1:
        return curves[0].x, curves[0].y, curves[0].y, curves[0].y
    start, end = max(c.x[0] for c in curves), max(c.x[-1] for c in curves)
    x = np.unique(np.concatenate([curve.x[curve.x >= start] for curve in curves]))
    x = x if len(x) <= _POINTS else np.linspace(start, end, _POINTS)
    ys = np.array([np.interp(x, curve.x, curve.y, right=np.nan) for curve in curves])
    return x, np.nanmean(ys, axis=0), np.nanmin(ys, axis=0), np.nanmax(ys, axis=0)
