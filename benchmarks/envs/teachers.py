"""Half-trained SAC policies that stand in for a user's controller, and the logs of their play.

Both take minutes to make, so they are kept in `runs/teachers`.
"""

import os
from pathlib import Path

import gymnasium
import numpy as np

import paramserver
from benchmarks.envs.episodes import episode_return, record
from benchmarks.runs import ROOT

FOLDER = Path(os.environ.get("TEACHERS", ROOT / "runs" / "teachers"))
_STEPS, _EVERY, _EPISODES = 250_000, 2_500, 10


def teacher(name, wanted, steady=False):
    """The path of the policy of one training whose mean return is nearest to `wanted`.

    For a `steady` one, each episode's distance counts. Some policies either run or fall at once.
    """

    def distance(policy):
        act = paramserver.load(policy).act
        errors = np.array([episode_return(env, act, 1000 + i) - wanted for i in range(_EPISODES)])
        return abs(errors).mean() if steady else abs(errors.mean())

    path, run = FOLDER / f"{name}-{wanted}.msgpack", FOLDER / name
    env = gymnasium.make(name)
    if not run.exists():
        options = {"steps": _STEPS, "save_every": _EVERY, "eval_every": 0, "explorers": 1}
        paramserver.train(name, seed=1, presets=False, effort="low", out=run, quiet=True, **options)
    if not path.exists():
        path.write_bytes(min((run / "policies").iterdir(), key=distance).read_bytes())
    return path


def logs(name, wanted, steps=200_000):
    """The path of logs of `teacher`, with its sampling noise, and their episodes' mean return."""
    path = FOLDER / f"{name}-{wanted}.npz"
    if not path.exists():
        predict = paramserver.load(teacher(name, wanted)).predict
        record(gymnasium.make(name), lambda x: predict(x, deterministic=False)[0], steps, path)
    table = np.load(path)
    episodes = (table["terminations"] | table["truncations"]).sum()
    return path, float(table["rewards"].sum() / episodes)
