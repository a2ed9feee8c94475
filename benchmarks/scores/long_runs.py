"""Longer runs on the defaults and an effort, beside published scores."""

import functools
import statistics
from typing import NamedTuple

from benchmarks.runs import SEEDS, scored
from benchmarks.tables import numbers, publish

EPISODES = 50


class Task(NamedTuple):
    effort: str
    steps: int
    published: str


TASKS = {
    "HalfCheetah-v5": Task("medium", 300_000, "TQC 12,090, TD3 9,656, SAC 9,535"),
    "Hopper-v5": Task("medium", 100_000, "TQC 3,754, TD3 3,606, SAC 2,326"),
    "Walker2d-v5": Task("medium", 200_000, "TD3 4,718, TQC 4,381, SAC 3,863"),
    "FetchPush-v4": Task("low", 400_000, "100% after 1.9 million steps, on 19 processes"),
}


def measure(env, seed):
    effort, steps, _ = TASKS[env]
    flags = f"--env {env} --no-presets --effort {effort} --steps {steps} --seed {seed}"
    run = scored(flags, EPISODES)
    score = {name: run["score"][name] for name in ("mean_return", "success_rate")}
    return score | {"seconds": run["seconds"], "updates": run["summary"]["updates"]}


def measurements(found):
    for env in TASKS:
        for seed in SEEDS:
            yield f"{env} {seed}", functools.partial(measure, env, seed)


def report(found):
    rows = []
    for env, (effort, steps, published) in TASKS.items():
        runs = [found[f"{env} {seed}"] for seed in SEEDS]
        if runs[0]["success_rate"] is None:
            scores = numbers(run["mean_return"] for run in runs)
        else:
            scores = "; ".join(f"{run['success_rate']:.0%}" for run in runs)
        minutes = statistics.median(run["seconds"] for run in runs) / 60
        rows.append([env, f"`{effort}`", f"{steps:,}", scores, f"{minutes:.1f}", published])
    heads = ["Task", "`effort`", "Steps", "Score, by seed", "Minutes", "Published"]
    publish("scores.md", "long runs", heads, rows)
