"""Trains well-known tasks on their presets, and scores each saved policy on fresh episodes."""

import argparse
import json
import tempfile

from common import COMMAND, mpiexec, summary, table, timed

# Name: (launcher, flags, episodes).
TASKS = {
    **{f"pendulum-{a}": ([], f"--env Pendulum-v1 --algo {a}", 100) for a in ("ddpg", "td3", "sac")},
    **{f"cartpole-{a}": ([], f"--env CartPole-v1 --algo {a}", 100) for a in ("ppo", "dqn")},
    **{f"lander-{a}": ([], f"--env LunarLander-v3 --algo {a}", 100) for a in ("ppo", "dqn")},
    "mountaincar": ([], "--env MountainCarContinuous-v0 --algo ddpg --action-noise parameter", 100),
    "reach": (mpiexec(9), "--env FetchReach-v4 --algo ddpg --envs-per-explorer 2", 100),
    "pendulum-learners": ([], "--env Pendulum-v1 --learners 2", 100),
    "cheetah": ([], "--env HalfCheetah-v5", 20),
    "cheetah-tqc": ([], "--env HalfCheetah-v5 --algo tqc --max-seconds 150", 20),
    # These have no preset, and the defaults were not tuned on them.
    "acrobot": ([], "--env Acrobot-v1", 100),
    "taxi": ([], "--env Taxi-v4 --algo dqn", 100),
    "double-pendulum": ([], "--env InvertedDoublePendulum-v5 --steps 50000", 20),
    "reacher": ([], "--env Reacher-v5 --steps 50000", 100),
}


def rows(names, seeds):
    for name in names:
        launcher, flags, episodes = TASKS[name]
        for seed in range(seeds):
            with tempfile.TemporaryDirectory() as out:
                train = [*launcher, *COMMAND, "train", *flags.split(), "--seed", seed, "--out", out]
                seconds, _ = timed(train)
                _, printed = timed([*COMMAND, "eval", out, "--episodes", episodes, "--json"])
                score, steps = json.loads(printed), summary(out)["env_steps"]
            success = "" if score["success_rate"] is None else f"{score['success_rate']:.0%}"
            yield [
                name,
                seed,
                f"{steps:,}",
                f"{seconds:.0f}",
                f"{score['mean_return']:.1f}",
                success,
            ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", metavar="TASK", help=", ".join(TASKS))
    parser.add_argument("--seeds", type=int, default=1)
    options = parser.parse_args()
    heads = ["Task", "Seed", "Steps", "Seconds", "Return", "Success"]
    table(heads, rows(options.tasks or TASKS, options.seeds))


if __name__ == "__main__":
    main()
