"""The defaults on 12 control tasks with no presets, on a scale from random (0) to published (1).

It keeps each finished run, so it can be stopped and continued. dm_control needs the extra `suite`.
"""

import argparse
import functools
import itertools
import statistics

from common import ENVIRONMENT, Kept, publish, scored
from scipy import stats

STEPS, SEEDS, EPISODES = 500_000, (0, 1, 2), 10
# Each task's return with random actions, and that of a published SAC. For MuJoCo and dm_control
# that is SimbaV2's baseline at 500,000 steps, and for the others RL Zoo's tuned run.
TUNED_ON = {
    "HalfCheetah-v5": (-250, 9838),
    "Hopper-v5": (31, 2887),
    "Ant-v5": (-24, 4970),
    "Swimmer-v5": (-2, 346),
    "BipedalWalker-v3": (-101, 298),
    "MountainCarContinuous-v0": (-33, 95),
    "shimmy:dm_control/cartpole-swingup_sparse-v0": (0, 810),
}
HELD_OUT = {
    "shimmy:dm_control/ball_in_cup-catch-v0": (89, 974),
    "shimmy:dm_control/reacher-hard-v0": (14, 967),
    "shimmy:dm_control/cheetah-run-v0": (4, 586),
    "shimmy:dm_control/walker-walk-v0": (33, 942),
    "LunarLanderContinuous-v3": (-238, 260),
}
# With RL Zoo's scores. They do not count towards the mean.
DISCRETE = {"LunarLander-v3": 242, "MountainCar-v0": -110, "Acrobot-v1": -77}
# These get more seeds, to show whether a single run gets lost.
MANY_SEEDS = dict.fromkeys(("HalfCheetah-v5", "BipedalWalker-v3"), range(10))


def measure(env, seed):
    run = scored(f"--env {env} --no-presets --steps {STEPS} --seed {seed}", EPISODES)
    figures = {"return": run["score"]["mean_return"], "seconds": run["seconds"]}
    return {**figures, "updates": run["summary"]["updates"]}


def report(kept):
    rows, shares = [], {}
    for env in (*TUNED_ON, *HELD_OUT, *DISCRETE):
        runs = [kept.found[key] for seed in SEEDS if (key := f"{env} {seed}") in kept.found]
        if not runs:
            continue
        returns, share, published = [run["return"] for run in runs], "", DISCRETE.get(env)
        if published is None:
            random, published = (TUNED_ON | HELD_OUT)[env]
            shares[env] = [(value - random) / (published - random) for value in returns]
            share = f"{statistics.median(shares[env]):.2f}"
        name = env.removeprefix("shimmy:") + (", held out" if env in HELD_OUT else "")
        seconds = f"{min(run['seconds'] for run in runs):.0f}"
        scores = "; ".join(f"{round(value):,}" for value in returns)
        rows.append([name, f"{published:,}", scores, share, seconds])
    for name, envs in {
        "tuned on": TUNED_ON,
        "held out": HELD_OUT,
        "all": TUNED_ON | HELD_OUT,
    }.items():
        if envs.keys() <= shares.keys():
            mean = stats.trim_mean([share for env in envs for share in shares[env]], 0.25)
            rows.append([f"Interquartile mean, {name}", "", "", f"{mean:.2f}", ""])
    heads = ["Task", "Published", "Returns, by seed", "Median share", "Fewest seconds"]
    publish("scores.md", "suite", heads, rows)


def report_seeds(kept):
    rows = []
    for env, seeds in MANY_SEEDS.items():
        keys = (f"{env} {seed}" for seed in seeds)
        if returns := sorted(kept.found[key]["return"] for key in keys if key in kept.found):
            lowest = f"{returns[0] / statistics.median(returns):.0%}"
            rows.append([env, "; ".join(f"{value:,.0f}" for value in returns), lowest])
    publish("scores.md", "seeds", ["Task", "Returns, sorted", "Lowest, of the median"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--afresh", action="store_true", help="drop what has been measured")
    parser.add_argument("--only", default="", metavar="TEXT", help="the tasks whose id has this")
    parser.add_argument("--page", action="store_true", help="only write the table")
    options = parser.parse_args()
    ENVIRONMENT.setdefault("MUJOCO_GL", "disable")
    kept = Kept("suite", options.afresh)
    runs = list(itertools.product(SEEDS, (*TUNED_ON, *HELD_OUT, *DISCRETE)))
    runs += [(seed, env) for env, seeds in MANY_SEEDS.items() for seed in seeds]
    for seed, env in runs:
        if options.only in env and not options.page:
            kept(f"{env} {seed}", functools.partial(measure, env, seed))
    report(kept)
    report_seeds(kept)
