"""The suite's tasks with one default undone at a time. Run `suite.py` first."""

import argparse
import functools

import suite
from common import ENVIRONMENT, Kept, publish

SWING_UP = "shimmy:dm_control/cartpole-swingup_sparse-v0"
# Each on a task that calls for that default.
UNDONE = [
    ("Swimmer-v5", "--gamma 0.99"),
    ("Swimmer-v5", "--tau 0.05 --entropy-annealing 0"),
    ("HalfCheetah-v5", "--n-step 3"),
    ("HalfCheetah-v5", "--layer-norm-depth all"),
    ("MountainCarContinuous-v0", "--held-actions 0"),
    (SWING_UP, "--n-critics 2 --updates-per-step 0.125 1"),
    (SWING_UP, "--no-layer-norm"),
    ("LunarLander-v3", "--gamma 0.99"),
]


def returns(runs):
    return "; ".join(f"{round(run['return']):,}" for run in runs)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--afresh", action="store_true", help="drop what has been measured")
    ENVIRONMENT.setdefault("MUJOCO_GL", "disable")
    kept, defaults = Kept("ablation", parser.parse_args().afresh), Kept("suite").found
    runs = {change: [] for change in UNDONE}
    for seed in suite.SEEDS:
        for env, flags in UNDONE:
            measure = functools.partial(suite.measure, f"{env} {flags}", seed)
            runs[env, flags].append(kept(f"{env} {flags} {seed}", measure))
    rows = []
    for (env, flags), changed in runs.items():
        usual = [defaults[f"{env} {seed}"] for seed in suite.SEEDS]
        rows.append([env.removeprefix("shimmy:"), f"`{flags}`", returns(changed), returns(usual)])
    heads = ["Task", "Change", "Returns, by seed", "On the defaults"]
    publish("scores.md", "ablation", heads, rows)
