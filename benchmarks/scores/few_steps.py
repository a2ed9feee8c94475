"""The return after 50,000 steps at each effort, beside published figures.

dm_control needs the extra `suite`.
"""

import functools
import itertools
import json
import statistics
from pathlib import Path

import gymnasium

import paramserver
from benchmarks import kept
from benchmarks.envs import control, episodes
from benchmarks.runs import SEEDS, train
from benchmarks.tables import DOCS, numbers, publish

STEPS, EVERY = 50_000, 10_000
EPISODES, CURVE_EPISODES = 10, 2
# An episode of this task gets nearly all or nothing, so it plays ten times as many.
ALL_OR_NOTHING = "finger-turn_hard"
# One update a step is all that `low` makes of a slow simulator's time.
EFFORTS = {
    "low": "--effort low --updates-per-step 1",
    "medium": "--effort medium",
    "high": "--effort high",
}
# SimbaV2 with 8 updates a step, after 50,000 steps: the result files of dojeon-ai/SimbaV2.
TUNED_ON = {
    "HalfCheetah-v5": 6622,
    "Hopper-v5": 3231,
    "Walker2d-v5": 2584,
    "Ant-v4": 1797,
    "quadruped-run": 813,
}
HELD_OUT = {"cheetah-run": 602, "walker-run": 693, "finger-turn_hard": 533}
PUBLISHED = kept.FOLDER / "published_curves.json"


def mean_return(file, task, count):
    count *= 10 if task == ALL_OR_NOTHING else 1
    env = gymnasium.make(task) if task[0].isupper() else control.control(task)
    return round(episodes.mean_return(env, paramserver.load(file).act, count), 1)


def measure(task, effort, seed):
    def curve(out):
        earlier = [Path(out, f"policies/{n}.msgpack") for n in range(EVERY, STEPS, EVERY)]
        returns = [mean_return(file, task, CURVE_EPISODES) for file in earlier]
        return {"curve": [*returns, mean_return(out, task, EPISODES)]}

    env = task if task[0].isupper() else f"benchmarks.envs.control:control --env-kwargs task={task}"
    flags = f"--env {env} --no-presets --explorers 1 --eval-every 0 --save-every {EVERY}"
    run = train(f"{flags} --steps {STEPS} --seed {seed} {EFFORTS[effort]}", then=curve)
    return {"curve": run["curve"]}


def seeds_of(effort):
    """`low` is only the mark to beat."""
    return SEEDS[:1] if effort == "low" else SEEDS


def measurements(found):
    for effort, task in itertools.product(EFFORTS, TUNED_ON | HELD_OUT):
        for seed in seeds_of(effort):
            yield f"{task} {effort} {seed}", functools.partial(measure, task, effort, seed)


def curves(found, task, effort):
    return [found[f"{task} {effort} {seed}"]["curve"] for seed in seeds_of(effort)]


def report(found):
    published, rows, shares = TUNED_ON | HELD_OUT, [], {}
    for task, theirs in published.items():
        cells = []
        for effort in EFFORTS:
            returns = [curve[-1] for curve in curves(found, task, effort)]
            cells.append(numbers(returns))
            shares[task, effort] = statistics.fmean(returns) / theirs
        rows.append([task + (", held out" if task in HELD_OUT else ""), f"{theirs:,}", *cells])
    for name, tasks in {"tuned on": TUNED_ON, "held out": HELD_OUT, "all": published}.items():
        means = (statistics.fmean(shares[task, effort] for task in tasks) for effort in EFFORTS)
        rows.append([f"Mean share, {name}", "1", *(f"{mean:.2f}" for mean in means)])
    publish("scores.md", "few steps", ["Task", "SimbaV2", *map("`{}`".format, EFFORTS)], rows)
    plot(found)


def plot(found):
    import matplotlib.pyplot as plt
    import numpy as np

    figure, grid = plt.subplots(2, 4, figsize=(12, 5.5), sharex=True, layout="constrained")
    theirs, lines = json.loads(PUBLISHED.read_text())["curves"], {}
    for axes, task in zip(grid.flat, TUNED_ON | HELD_OUT, strict=True):
        for color, effort in enumerate(EFFORTS):
            mean = np.mean(curves(found, task, effort), axis=0)
            (lines[effort],) = axes.plot(range(EVERY, STEPS + 1, EVERY), mean, color=f"C{color}")
        for marker, (method, points) in zip("o^s", theirs[task].items(), strict=True):
            style = {"marker": marker, "color": "0.4", "linestyle": ":", "fillstyle": "none"}
            (lines[method],) = axes.plot(*zip(*points, strict=True), **style)
        axes.set(title=task, xlim=(0, STEPS * 1.04), xticks=[0, STEPS // 2, STEPS])
    figure.supxlabel("Env steps")
    figure.supylabel("Return")
    figure.legend(lines.values(), lines, loc="outside upper center", ncols=len(lines))
    figure.savefig(DOCS / "few-steps.png", dpi=80)
