"""Trains the examples that are in natural units on the defaults, beside their rules."""

import argparse
import functools
import sys
import tempfile

from common import HERE, Kept, publish

import paramserver

sys.path.append(str(HERE.parent / "examples"))
PROBLEMS = {"stock:Shop": "dqn", "heating:House": "sac", "battery:Battery": "sac"}
SEEDS, EPISODES = (10, 11, 12), 30


def measure(cluster, name, algo, seed):
    """The returns of random actions, the rule and the policy, on the same episodes."""
    with tempfile.TemporaryDirectory() as out:
        cluster.train(name, algo=algo, seed=seed, out=out, quiet=True)
        players = "random", name.partition(":")[0] + ":rule", out
        return [cluster.evaluate(one, name, episodes=EPISODES).mean_return for one in players]


def rows(kept):
    with paramserver.LocalCluster() as cluster:
        for name, off_policy in PROBLEMS.items():
            for algo in (off_policy, "ppo"):
                one = functools.partial(measure, cluster, name, algo)
                runs = [kept(f"{name} {algo} {s}", functools.partial(one, s)) for s in SEEDS]
                shares = [(ours - random) / (rule - random) for random, rule, ours in runs]
                figures = (f"{value:,.0f}" for value in runs[0][:2])
                yield [f"`{name}`", algo, *figures, ", ".join(f"{share:.0%}" for share in shares)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--resume", action="store_true", help="keep what has been measured")
    kept = Kept("own_problems", afresh=not parser.parse_args().resume)
    heads = ["Env", "Algorithm", "Random", "Rule", "Share of the way to the rule, for each seed"]
    publish("scores.md", "own_problems", heads, list(rows(kept)))
