"""The steps that each example needs at each effort, to get 95% of the way to its rule.

Schedules follow the budget, so each budget is a training of its own.
"""

import functools
import itertools
import statistics
import tempfile

import paramserver
from benchmarks.envs import examples
from benchmarks.runs import SEEDS
from benchmarks.tables import publish

BUDGETS = [250 * 2**doublings for doublings in range(10)]
EFFORTS, WANTED = ("low", "medium", "high"), 0.95


def share(name, effort, steps, seed):
    with tempfile.TemporaryDirectory() as out, paramserver.LocalCluster(1) as cluster:
        cluster.train(name, effort=effort, steps=steps, seed=seed, out=out, quiet=True)
        players = "random", examples.rule(name), out
        random, rule, ours = (cluster.evaluate(x, name, episodes=30).mean_return for x in players)
    return round((ours - random) / (rule - random), 3)


def is_enough(found, name, effort, steps):
    shares = (found.get(f"{name} {effort} {steps} {seed}", 0) for seed in SEEDS)
    return statistics.median(shares) >= WANTED


def measurements(found):
    for name, effort in itertools.product(examples.DETUNED, EFFORTS):
        for steps in BUDGETS:
            for seed in SEEDS:
                measure = functools.partial(share, name, effort, steps, seed)
                yield f"{name} {effort} {steps} {seed}", measure
            if is_enough(found, name, effort, steps):
                break


def report(found):
    def needed(name, effort):
        enough = (f"{steps:,}" for steps in BUDGETS if is_enough(found, name, effort, steps))
        return next(enough, f"over {BUDGETS[-1]:,}")

    rows = [[f"`{name}`", *(needed(name, x) for x in EFFORTS)] for name in examples.DETUNED]
    publish("scores.md", "steps to rule", ["Env", *map("`{}`".format, EFFORTS)], rows)
