"""The return after 50,000 steps at each effort, beside published figures.

It keeps each finished run, so it can be stopped and continued. Each run needs one core, so several
copies can run side by side, each with its own --only. dm_control needs the extra `suite`.
"""

import argparse
import functools
import itertools
import os
import statistics
from pathlib import Path

import few_steps_envs
import gymnasium
from common import DOCS, ENVIRONMENT, Kept, publish, train

import paramserver

STEPS, EVERY, SEEDS = 50_000, 10_000, (10, 11, 12)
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
OTHERS = ("Ant-v5", "LunarLander-v3")
PUBLISHED = Path(__file__).with_name("results") / "published_curves.json"


def mean_return(file, task, episodes):
    policy, total = paramserver.load(file), 0.0
    episodes *= 10 if task == ALL_OR_NOTHING else 1
    env = gymnasium.make(task) if task[0].isupper() else few_steps_envs.control(task)
    for episode in range(episodes):
        observation, ended = env.reset(seed=1000 + episode)[0], False
        while not ended:
            observation, reward, terminated, truncated, _ = env.step(policy.act(observation))
            total, ended = total + reward, terminated or truncated
    return round(float(total) / episodes, 1)


def measure(task, effort, seed, more=""):
    def curve(out):
        earlier = [Path(out, f"policies/{n}.msgpack") for n in range(EVERY, STEPS, EVERY)]
        returns = [mean_return(file, task, CURVE_EPISODES) for file in earlier]
        return {"curve": [*returns, mean_return(out, task, EPISODES)]}

    env = task if task[0].isupper() else f"few_steps_envs:control --env-kwargs task={task}"
    flags = f"--env {env} --no-presets --explorers 1 --eval-every 0 --save-every {EVERY}"
    run = train(f"{flags} --steps {STEPS} --seed {seed} {EFFORTS[effort]} {more}", then=curve)
    summary = run["summary"]
    learner = summary["busy"]["learner"] * summary["seconds"] / summary["env_steps"]
    return {"curve": run["curve"], "learner_ms": round(1000 * learner, 2)}


def curves(kept, task, effort):
    keys = (f"{task} {effort} {seed}" for seed in SEEDS)
    return [kept.found[key]["curve"] for key in keys if key in kept.found]


def report(kept):
    published, rows, shares = TUNED_ON | HELD_OUT, [], {}
    for task in (*published, *OTHERS):
        cells = []
        for effort in EFFORTS:
            returns = [curve[-1] for curve in curves(kept, task, effort)]
            cells.append("; ".join(f"{value:,.0f}" for value in returns))
            if returns and task in published:
                shares[task, effort] = statistics.fmean(returns) / published[task]
        name = task + (", held out" if task in HELD_OUT else "")
        rows.append([name, f"{published[task]:,}" if task in published else "", *cells])
    for name, tasks in {"tuned on": TUNED_ON, "held out": HELD_OUT, "all": published}.items():
        found = ([shares.get((task, effort)) for task in tasks] for effort in EFFORTS)
        means = ("" if None in each else f"{statistics.fmean(each):.2f}" for each in found)
        rows.append([f"Mean share, {name}", "1", *means])
    publish(
        "slow-simulators.md", "few steps", ["Task", "SimbaV2", *map("`{}`".format, EFFORTS)], rows
    )


def plot(kept):
    import json

    import matplotlib.pyplot as plt
    import numpy as np

    figure, grid = plt.subplots(2, 4, figsize=(12, 5.5), sharex=True, layout="constrained")
    theirs, lines = json.loads(PUBLISHED.read_text())["curves"], {}
    for axes, task in zip(grid.flat, TUNED_ON | HELD_OUT, strict=True):
        for color, effort in enumerate(EFFORTS):
            if found := curves(kept, task, effort):
                steps = range(EVERY, STEPS + 1, EVERY)
                (lines[effort],) = axes.plot(steps, np.mean(found, axis=0), color=f"C{color}")
        for marker, (method, points) in zip("o^s", theirs[task].items(), strict=True):
            style = {"marker": marker, "color": "0.4", "linestyle": ":", "fillstyle": "none"}
            (lines[method],) = axes.plot(*zip(*points, strict=True), **style)
        axes.set(title=task, xlim=(0, STEPS * 1.04), xticks=[0, STEPS // 2, STEPS])
    figure.supxlabel("Env steps")
    figure.supylabel("Return")
    figure.legend(lines.values(), lines, loc="outside upper center", ncols=len(lines))
    figure.savefig(DOCS / "few-steps.png", dpi=80)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", metavar="TEXT", help='such as "Ant-v4 high 10"')
    parser.add_argument("--page", action="store_true", help="only write the table and the plot")
    options = parser.parse_args()
    for variables in (ENVIRONMENT, os.environ):
        variables.setdefault("MUJOCO_GL", "disable")
    kept = Kept("few_steps")
    for seed, effort, task in itertools.product(SEEDS, EFFORTS, (*TUNED_ON, *HELD_OUT, *OTHERS)):
        if options.only in (key := f"{task} {effort} {seed}") and not options.page:
            kept(key, functools.partial(measure, task, effort, seed))
    if options.page or not options.only:
        report(kept)
        plot(kept)
