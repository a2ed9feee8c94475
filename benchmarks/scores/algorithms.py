"""Each algorithm's score on its defaults."""

import functools
import statistics

from benchmarks.runs import SEEDS, scored
from benchmarks.tables import numbers, publish

STEPS, EPISODES = 300_000, 20
TASKS = {
    "HalfCheetah-v5": ("sac", "tqc", "td3", "ddpg", "ppo"),
    "LunarLander-v3": ("ppo", "dqn", "sac"),
}
PAIRS = [(env, algo) for env, algos in TASKS.items() for algo in algos]


def measure(env, algo, seed):
    run = scored(f"--env {env} --algo {algo} --no-presets --steps {STEPS} --seed {seed}", EPISODES)
    return [run["score"]["mean_return"], run["seconds"]]


def measurements(found):
    for env, algo in PAIRS:
        for seed in SEEDS:
            yield f"{env} {algo} {seed}", functools.partial(measure, env, algo, seed)


def report(found):
    rows = []
    for env, algo in PAIRS:
        returns, seconds = zip(*(found[f"{env} {algo} {seed}"] for seed in SEEDS), strict=True)
        rows.append([env, f"`{algo}`", numbers(returns), f"{statistics.median(seconds):.0f}"])
    publish("scores.md", "algorithms", ["Env", "`algo`", "Returns, by seed", "Seconds"], rows)
