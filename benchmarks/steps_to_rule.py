"""How many steps each example needs at each effort, to get 95% of the way from random to its rule.

Schedules follow the budget, so each budget is a training of its own. It keeps what it has measured.
"""

import argparse
import functools
import statistics
import tempfile

from common import Kept, publish
from own_problems import EPISODES, PROBLEMS, SEEDS

import paramserver

BUDGETS = [250 * 2**doublings for doublings in range(10)]
EFFORTS, WANTED = ("low", "medium", "high"), 0.95


def share(cluster, name, effort, steps, seed, **more):
    with tempfile.TemporaryDirectory() as out:
        cluster.train(name, effort=effort, steps=steps, seed=seed, out=out, quiet=True, **more)
        players = "random", name.partition(":")[0] + ":rule", out
        scores = (cluster.evaluate(one, name, episodes=EPISODES) for one in players)
        random, rule, ours = (score.mean_return for score in scores)
    return round((ours - random) / (rule - random), 3)


def needed(kept, cluster, name, effort):
    """The first budget at which the median seed is there."""
    for steps in BUDGETS:
        one = functools.partial(share, cluster, name, effort, steps)
        shares = [kept(f"{name} {effort} {steps} {s}", functools.partial(one, s)) for s in SEEDS]
        if statistics.median(shares) >= WANTED:
            return f"{steps:,}"
    return f"over {BUDGETS[-1]:,}"


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    kept = Kept("steps_to_rule")
    with paramserver.LocalCluster(explorers=1) as cluster:
        rows = [[f"`{n}`", *(needed(kept, cluster, n, e) for e in EFFORTS)] for n in PROBLEMS]
    publish("slow-simulators.md", "steps to rule", ["Env", *map("`{}`".format, EFFORTS)], rows)
