"""Several seeds in one job, and a search that starts from settings that fail."""

import argparse
import functools
import statistics
import tempfile

from common import COMMAND, Kept, mpiexec, publish, timed

import paramserver

SLOW = "train --env slow_env:pendulum --steps 6000 --eval-every 0"
FAILING = {"learning_rate": 1e-6, "gamma": 0.3, "presets": False, "seed": 10}
SEARCHES = {"CartPole-v1": 40_000, "Pendulum-v1": 10_000}
TRIALS = 24


def seconds(ranks, *flags):
    with tempfile.TemporaryDirectory() as out:
        return timed([*mpiexec(ranks), *COMMAND, *SLOW.split(), *flags, "--out", out])[0]


def four_seeds():
    seconds(2, "--steps", 6000, "--max-seconds", 10)  # Both then find their compiled code.
    return [seconds(2), seconds(8, "--seeds", 0, 1, 2, 3)]


def search(env, steps):
    """The first trial's return, the winner's on new seeds, and the share of the steps taken."""
    with tempfile.TemporaryDirectory() as out:
        study = paramserver.tune(env, trials=TRIALS, parallel=2, steps=steps, out=out, **FAILING)
    share = statistics.fmean(trial["env_steps"] for trial in study.trials) / steps
    return [study.trials[0]["mean_return"], study.finalists[0]["mean_return"], share]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--resume", action="store_true", help="keep what has been measured")
    kept = Kept("experiments", afresh=not parser.parse_args().resume)
    one, four = kept("seeds", four_seeds)
    heads = ["One seed on 2 ranks", "Four seeds on 8 ranks", "Ratio"]
    publish(
        "performance.md", "seeds", heads, [[f"{one:.0f} s", f"{four:.0f} s", f"{four / one:.2f}"]]
    )
    rows = []
    for env, steps in SEARCHES.items():
        first, best, share = kept(env, functools.partial(search, env, steps))
        rows.append([env, f"{steps:,}", f"{first:.0f}", f"{best:.0f}", f"{share:.0%}"])
    heads = [
        "Task",
        "Steps",
        "As given",
        "The winner, on 3 new seeds",
        "Share of the trials' steps taken",
    ]
    publish("scores.md", "search", heads, rows)
