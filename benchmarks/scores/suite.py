"""The defaults on twelve control tasks, on a scale from random actions (0) to published (1).

dm_control needs the extra `suite`.
"""

import functools
import itertools
import statistics

from scipy import stats

from benchmarks.runs import scored
from benchmarks.tables import numbers, publish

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


def measure(env, seed):
    run = scored(f"--env {env} --no-presets --steps {STEPS} --seed {seed}", EPISODES)
    figures = {"return": run["score"]["mean_return"], "seconds": run["seconds"]}
    return {**figures, "updates": run["summary"]["updates"]}


def measurements(found):
    for seed, env in itertools.product(SEEDS, TUNED_ON | HELD_OUT | DISCRETE):
        yield f"{env} {seed}", functools.partial(measure, env, seed)


def report(found):
    rows, shares = [], {}
    for env in (*TUNED_ON, *HELD_OUT, *DISCRETE):
        runs = [found[f"{env} {seed}"] for seed in SEEDS]
        returns, share, published = [run["return"] for run in runs], "", DISCRETE.get(env)
        if published is None:
            random, published = (TUNED_ON | HELD_OUT)[env]
            shares[env] = [(value - random) / (published - random) for value in returns]
            share = f"{statistics.median(shares[env]):.2f}"
        name = env.removeprefix("shimmy:") + (", held out" if env in HELD_OUT else "")
        rows.append([name, f"{published:,}", numbers(returns), share])
    for name, envs in {"tuned on": TUNED_ON, "held out": HELD_OUT, "all": shares}.items():
        mean = stats.trim_mean([share for env in envs for share in shares[env]], 0.25)
        rows.append([f"Interquartile mean, {name}", "", "", f"{mean:.2f}"])
    heads = ["Task", "Published", "Returns, by seed", "Median share"]
    publish("scores.md", "suite", heads, rows)
