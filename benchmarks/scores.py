"""Trains well-known tasks on their presets, and scores each saved policy on fresh episodes."""

import argparse
import functools

from common import Kept, mpiexec, publish, scored

# Name: (launcher, flags, episodes).
TASKS = {
    **{f"pendulum-{a}": ([], f"--env Pendulum-v1 --algo {a}", 100) for a in ("ddpg", "td3", "sac")},
    **{f"cartpole-{a}": ([], f"--env CartPole-v1 --algo {a}", 100) for a in ("ppo", "dqn")},
    **{f"lander-{a}": ([], f"--env LunarLander-v3 --algo {a}", 100) for a in ("ppo", "dqn")},
    "mountaincar": ([], "--env MountainCarContinuous-v0 --algo ddpg --action-noise parameter", 100),
    "reach": (mpiexec(9), "--env FetchReach-v4 --algo ddpg --envs-per-explorer 2", 100),
    "pendulum-learners": ([], "--env Pendulum-v1 --learners 2", 100),
    "cheetah-tqc": ([], "--env HalfCheetah-v5 --algo tqc --stop-at-return 3500", 20),
    # These have no preset.
    "acrobot": ([], "--env Acrobot-v1", 100),
    "taxi": ([], "--env Taxi-v4 --algo dqn", 100),
    "double-pendulum": ([], "--env InvertedDoublePendulum-v5", 20),
    "reacher": ([], "--env Reacher-v5", 100),
    "lander-continuous": ([], "--env LunarLanderContinuous-v3", 50),
    "pusher": ([], "--env Pusher-v5", 50),
}


def row(name):
    launcher, flags, episodes = TASKS[name]
    run = scored(flags, episodes, launcher)
    success = run["score"]["success_rate"]
    score = f"{run['score']['mean_return']:,.1f}" if success is None else f"{success:.0%} success"
    flags = f"`{flags}`" + (f", on {launcher[-1]} ranks" if launcher else "")
    return [flags, f"{run['summary']['env_steps']:,}", f"{run['seconds']:.0f}", score]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--resume", action="store_true", help="keep what has been measured")
    kept = Kept("scores", afresh=not parser.parse_args().resume)
    rows = [kept(name, functools.partial(row, name)) for name in TASKS]
    publish("performance.md", "scores", ["Flags", "Steps", "Seconds", "Score"], rows)
