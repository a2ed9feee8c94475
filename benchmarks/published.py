"""Trains the tasks that have published scores, and writes their part of docs/scores.md.

Finished runs are kept in results/published.json, and are repeated only if their command or their
preset has changed. With task names, it trains only those.
"""

import argparse
import contextlib
import functools
import json
import tempfile
from dataclasses import dataclass

import fetch_demos
from common import DOCS, Kept, publish, scored

from paramserver import presets

EPISODES, DEMOS = 50, "pick.npz"


@dataclass
class Task:
    env: str
    algo: str
    target: str
    published: str
    flags: str = ""
    minutes: int = 20
    seeds: int = 3

    @property
    def preset(self):
        _, found = presets.find(self.env)
        shared = {name: value for name, value in found.items() if not isinstance(value, dict)}
        return shared | found.get(self.algo, {})

    @property
    def command(self):
        limits = f"--steps {self.preset['steps']} --max-seconds {60 * self.minutes}"
        return f"--env {self.env} --algo {self.algo} {self.flags} {limits}".replace("  ", " ")


_DDPG = "CleanRL 10,374 at 1M, with action noise"
_PICK = "RL Zoo: a return of -9.3 at 1M, with TQC and no demonstrations"
TASKS = {
    "cheetah": Task(
        "HalfCheetah-v5", "tqc", "9,600", "RL Zoo: TQC 12,090, TD3 9,656, SAC 9,535 at 1M", seeds=1
    ),
    "hopper": Task("Hopper-v5", "tqc", "3,100", "RL Zoo: TQC 3,754, TD3 3,606, SAC 2,326 at 1M"),
    "walker": Task("Walker2d-v5", "tqc", "4,000", "RL Zoo: TD3 4,718, TQC 4,381, SAC 3,863 at 1M"),
    "ddpg-parameter": Task(
        "HalfCheetah-v5", "ddpg", "5,000", _DDPG, "--action-noise parameter", seeds=1
    ),
    "ddpg-action": Task("HalfCheetah-v5", "ddpg", "", _DDPG, "--action-noise normal"),
    "hopper-ppo": Task(
        "Hopper-v5", "ppo", "2,400", "RL Zoo 2,410, CleanRL 2,383 at 1M", "--explorers 2"
    ),
    "bullet": Task(
        "Walker2DBulletEnv-v0",
        "tqc",
        "1,500",
        "RL Zoo: TQC 2,509, SAC 2,292, TD3 2,214 at 1M",
        seeds=1,
    ),
    "push": Task(
        "FetchPush-v4", "ddpg", "90%", "baselines 100% at 1.9M, on 19 processes", minutes=40
    ),
    "pick": Task("FetchPickAndPlace-v4", "ddpg", "90%", _PICK, f"--demos {DEMOS}", minutes=40),
    "slime": Task(
        "SlimeVolley-v0",
        "ppo",
        "",
        "slimevolleygym: above 0 at 3M, 1.38 at best",
        "--explorers 2",
        seeds=1,
    ),
    "pen": Task("HandManipulatePen-v1", "ddpg", "", "", seeds=1),
}


def measure(task, seed):
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        if DEMOS in task.flags:
            fetch_demos.record(DEMOS)
        run = scored(f"{task.command} --seed {seed}", EPISODES)
    name = "mean_return" if run["score"]["success_rate"] is None else "success_rate"
    return {
        "seconds": run["seconds"],
        "steps": run["summary"]["env_steps"],
        "updates": run["summary"]["updates"],
        "measure": name,
        "score": round(run["score"][name], 2),
        "curve": [[record["env_steps"], round(record[name], 2)] for record in run["eval"][:-1]],
    }


def runs(task, kept, may_train):
    found = []
    for seed in range(task.seeds):
        key = f"{task.command} --seed {seed}, with the preset {json.dumps(task.preset)}"
        if not (may_train or key in kept.found):
            break
        found.append(kept(key, functools.partial(measure, task, seed)))
    return found


def draw(results):
    from matplotlib import pyplot, ticker

    panels = {}
    for name, found in results.items():
        if found:
            panels.setdefault((TASKS[name].env, TASKS[name].algo), []).append(name)
    lines = -(-len(panels) // 4)
    figure = pyplot.figure(figsize=(12, 2.6 * lines), dpi=85, layout="constrained")
    for place, ((env, algo), names) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(lines, 4, place)
        for colour, name in enumerate(names):
            for seed, run in enumerate(results[name]):
                label = None if seed else name
                axes.plot(*zip(*run["curve"], strict=True), f"C{colour}", linewidth=1, label=label)
        axes.set_title(f"{env}, {algo.upper()}", fontsize="medium")
        axes.set(xlabel="steps", ylabel=run["measure"].replace("_", " "))
        axes.xaxis.set_major_formatter(ticker.EngFormatter(sep=""))
        if len(names) > 1:
            axes.legend(fontsize="small")
    figure.savefig(DOCS / "scores.png")


def row(name, found):
    task = TASKS[name]
    title = f"`{name}`: {task.env}, {task.algo.upper()}"
    if not found:
        return [title, task.target, "not run yet", "", "", "", task.published]
    form = "{:.0%}" if found[0]["measure"] == "success_rate" else "{:,.4g}"
    scores = [
        (form if abs(run["score"]) < 100 else "{:,.0f}").format(run["score"]) for run in found
    ]
    return [
        title,
        task.target,
        "; ".join(scores),
        f"{found[0]['steps'] / 1e6:.2f}M",
        "; ".join(f"{run['seconds']:.0f}" for run in found),
        f"{sum(run['steps'] for run in found) / sum(run['seconds'] for run in found):,.0f}",
        task.published,
    ]


def write(kept):
    results = {name: runs(task, kept, may_train=False) for name, task in TASKS.items()}
    heads = ["Task", "Target", "Score, by seed", "Steps", "Seconds", "Steps a second", "Published"]
    publish("scores.md", "scores", heads, [row(name, found) for name, found in results.items()])
    commands = [
        [f"`{name}`", f"`paramserver train {task.command}`"] for name, task in TASKS.items()
    ]
    publish("scores.md", "commands", ["Task", "Command, with `--seed` 0, 1 or 2"], commands)
    if any(results.values()):
        draw(results)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", metavar="TASK", help=", ".join(TASKS))
    parser.add_argument("--page", action="store_true", help="only write the page")
    options, kept = parser.parse_args(), Kept("published")
    for name in [] if options.page else options.tasks or TASKS:
        runs(TASKS[name], kept, may_train=True)
    write(kept)
