"""Each algorithm's score on its defaults. It can be stopped and continued."""

import argparse
import functools
import statistics

from common import Kept, publish, scored

SEEDS, STEPS, EPISODES = (10, 11, 12), 300_000, 20
TASKS = {
    "HalfCheetah-v5": ("sac", "tqc", "td3", "ddpg", "ppo"),
    "LunarLander-v3": ("ppo", "dqn", "sac"),
}


def measure(env, algo, seed):
    run = scored(f"--env {env} --algo {algo} --no-presets --steps {STEPS} --seed {seed}", EPISODES)
    return [run["score"]["mean_return"], run["seconds"]]


def row(kept, env, algo):
    runs = (kept(f"{env} {algo} {s}", functools.partial(measure, env, algo, s)) for s in SEEDS)
    returns, seconds = zip(*runs, strict=True)
    shown = "; ".join(f"{value:,.0f}" for value in returns)
    return [env, f"`{algo}`", shown, f"{statistics.median(seconds):.0f}"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--afresh", action="store_true", help="drop what has been measured")
    kept = Kept("scores", parser.parse_args().afresh)
    rows = [row(kept, env, algo) for env, algos in TASKS.items() for algo in algos]
    publish("algorithms.md", "algorithms", ["Env", "`algo`", "Returns, by seed", "Seconds"], rows)
