"""Draws learning curves."""

import contextlib
import difflib
import io
import os
import statistics
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from paramserver.core import seeds
from paramserver.core.config import parsers
from paramserver.core.config.declarations import Code
from paramserver.core.config.settings import UNSAVED
from paramserver.core.errors import InputError
from paramserver.core.formats import files
from paramserver.core.system import extras
from paramserver.experiments import comparison
from paramserver.keywords import PolicyLike, StrPath
from paramserver.tools import curves

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# Without parse_math, a dollar sign in a user's text would start a formula.
_STYLE = {"text.parse_math": False, "svg.fonttype": "none", "axes.grid": True, "grid.alpha": 0.3}


def plot(
    *runs: StrPath,
    x: str = "steps",
    y: str = "return",
    evaluations: bool = False,
    out: StrPath | None = None,
    baseline: PolicyLike | float | None = None,
    env: Code | None = None,
) -> "Figure":
    """Draws runs, finished or not. Seeds of one setting become their mean and their range.

    `x` is steps or seconds. `y` is return, success, or any number in the log: that of the training
    episodes, or of the `evaluations`. `out` names a .png or .svg file to write.
    A `baseline` is drawn as a line: a number, or the score of a rule or a run in the runs' `env`.
    """
    if x not in curves.X_FIELDS:
        raise InputError(f"x must be steps or seconds, not {x!r}.")
    path = None if out is None else Path(out).expanduser()
    if path is not None and path.suffix.lower() not in (".png", ".svg"):
        raise InputError(f"the file to write must end in .png or .svg, and {out} does not.")
    kind = "eval" if evaluations else "train"
    groups = curves.grouped(_read(runs, x, y, kind))
    limited = (key for group in groups for key in _limits(group) if y in ("return", "success"))
    keys = list(dict.fromkeys(limited))
    pyplot = extras.require("matplotlib.pyplot", "plot", "plot")
    level = None if baseline is None else _level(baseline, y, groups[0], env, evaluations)
    from matplotlib.ticker import EngFormatter, PercentFormatter

    with pyplot.rc_context(_STYLE):
        figure: Figure = pyplot.figure(
            figsize=(7, 4.2 + 2 * len(keys)), dpi=130, layout="constrained"
        )
        pyplot.close(figure)  # A notebook shows the returned figure, and would show it twice.
        sizes: Any = {"height_ratios": [2, *[1] * len(keys)], "sharex": True, "squeeze": False}
        axes, *panels = figure.subplots(1 + len(keys), **sizes)[:, 0]
        lines = [_draw(axes, group, f"C{i}") for i, group in enumerate(groups)]
        for panel, key in zip(panels, keys, strict=True):
            panel.set_ylabel(key)
            for i, group in enumerate(groups):
                costs = [curves.read(run.folder, x, f"cost/{key}", kind) for run in group]
                if costs := [curve for curve in costs if len(curve.x)]:
                    _draw(panel, costs, f"C{i}")
                if key in _limits(group):
                    panel.axhline(_limits(group)[key], color=f"C{i}", linestyle="--", linewidth=1)
        labels = curves.labels(groups)
        if level is not None:
            lines.append(axes.axhline(level[1], color="black", linestyle="--", linewidth=1))
            labels.append(level[0])
        axes.legend(lines, labels, fontsize="small")
        envs = {str(group[0].settings.get("env")) for group in groups} - {UNSAVED}
        episodes = f" in {'evaluation' if evaluations else 'training'}"
        axes.set(title=envs.pop() if len(envs) == 1 else "", ylabel=y + episodes)
        figure.axes[-1].set_xlabel(x)
        axes.set_xlim(left=0)
        axes.xaxis.set_major_formatter(EngFormatter(sep="") if x == "steps" else "{x:g}")
        if y == "success":
            axes.set_ylim(-0.03, 1.03)
            axes.yaxis.set_major_formatter(PercentFormatter(1))
        if path is not None:
            figure.savefig(image := io.BytesIO(), format=path.suffix[1:].lower())
            files.save(path, image.getvalue())
    return figure


def _draw(axes: Any, group: list[curves.Curve], color: str) -> Any:
    xs, mean, low, high = curves.band(group)
    axes.fill_between(xs, low, high, color=color, alpha=0.2, linewidth=0)
    return axes.plot(xs, mean, color=color, marker="o" if len(xs) < 15 else None, markersize=4)[0]


def _limits(group: list[curves.Curve]) -> dict[str, float]:
    return dict(group[0].settings.get("limits", {}))


def _level(
    baseline: Any, y: str, runs: list[curves.Curve], env: Code | None, evaluations: bool
) -> tuple[str, float]:
    """The baseline's name and its height. Beside evaluations, it plays the same episodes."""
    with contextlib.suppress(ValueError):
        return "baseline", parsers.number()(baseline)
    if y not in ("return", "success"):
        raise InputError(f"a baseline for {y} must be a number. Give one, or plot the return.")
    each: list[dict[str, Any]] = [{}]
    purpose = None
    if evaluations:
        purpose = seeds.SHARED
        each = [{"seed": run.seed, "episodes": run.episodes} for run in runs]
    rows = [comparison.scored([baseline], None, env, o, runs[0].folder, purpose)[0] for o in each]
    values = [row["mean_return" if y == "return" else "success_rate"] for row in rows]
    if None in values:
        raise InputError("the baseline's episodes reported no success. Plot the return.")
    return rows[0]["name"], statistics.fmean(values)


def _read(runs: tuple[StrPath, ...], x: str, y: str, kind: str) -> list[curves.Curve]:
    if not runs or not all(isinstance(run, str | os.PathLike) for run in runs):
        raise InputError('plot takes run folders, as in plot("runs/a", result.out).')
    found = {f.resolve(): f for run in runs for f in curves.folders(Path(run).expanduser())}
    read = [curves.read(folder, x, y, kind) for folder in found.values()]
    empty = ", ".join(str(curve.folder) for curve in read if not len(curve.x))
    lack = f"no {y} has been logged in {'an evaluation of ' if kind == 'eval' else ''}{empty}"
    if not (drawn := [curve for curve in read if len(curve.x)]):
        near = difflib.get_close_matches(y, {name for curve in read for name in curve.logged})
        if near and y not in ("return", "success"):
            raise InputError(f"{lack}. Did you mean {near[0]}?")
        fix = "Put is_success in the env's info" if y == "success" else "Let the run go on"
        raise InputError(f"{lack}. {fix}, or plot something else.")
    if empty:
        print(f"notice: {lack}, which is left out.", file=sys.stderr)
    return drawn
