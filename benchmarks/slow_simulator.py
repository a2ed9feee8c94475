"""What more explorers give where the simulator takes the time."""

import functools
import statistics
from concurrent.futures import ThreadPoolExecutor

import peers
from common import publish, steady_rate, train

ENV = "slow_env:pendulum"
TASKS = {
    "Pendulum-v1 to -200, SAC": f"--env {ENV} --stop-at-return -200",
    "CartPole-v1 to 475, PPO": "--env slow_env:cartpole --stop-at-return 475",
}
SEEDS = (0, 1, 2)


def race(flags, explorers, seed):
    run = train(f"{flags} --explorers {explorers} --seed {seed}")
    assert run["summary"]["status"] == "target_reached"
    return [run["seconds"], run["summary"]["env_steps"]]


def races(flags, explorers):
    """One explorer leaves the cores nearly idle, so its seeds run side by side."""
    with ThreadPoolExecutor(len(SEEDS) if explorers == 1 else 1) as pool:
        return list(pool.map(functools.partial(race, flags, explorers), SEEDS))


def rates():
    run = train(f"--env {ENV} --explorers 16 --max-seconds 14 --eval-every 0")
    theirs = peers.run(peers.SB3, measure="subprocesses", env=ENV, envs=16, seconds=8)[1]
    return [steady_rate(run["train"], 3000), theirs]


def report(kept):
    ours, theirs = kept("slow simulator, rates", rates)
    rows = [
        ["paramserver on 16 explorers, while it trains", f"{ours:,.0f}", ""],
        ["`SubprocVecEnv` of 16, with no policy at all", f"{theirs:,.0f}", f"{ours / theirs:.1f}x"],
    ]
    publish("performance.md", "slow rates", ["Collector", "Steps a second", "Our lead"], rows)

    rows = []
    for task, flags in TASKS.items():
        found = {n: kept(f"{task}, {n}", functools.partial(races, flags, n)) for n in (16, 4, 1)}
        middle = {n: statistics.median(seconds for seconds, _ in runs) for n, runs in found.items()}
        rows += [
            [
                task if n == 1 else "",
                n,
                ", ".join(f"{seconds:.0f}" for seconds, _ in found[n]),
                ", ".join(f"{steps / 1000:.0f}k" for _, steps in found[n]),
                "" if n == 1 else f"{middle[1] / middle[n]:.1f}x",
            ]
            for n in sorted(found)
        ]
    heads = ["Task", "Explorers", "Seconds, by seed", "Steps", "Sooner than one"]
    publish("performance.md", "slow races", heads, rows)
