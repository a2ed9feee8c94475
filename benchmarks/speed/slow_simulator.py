"""How much sooner more explorers reach a score, where the simulator takes the time."""

import functools
import statistics
from concurrent.futures import ThreadPoolExecutor

from benchmarks.peers import launch
from benchmarks.runs import SEEDS, steady_rate, train
from benchmarks.tables import numbers, publish

ENV, EXPLORERS = "benchmarks.envs.slow:pendulum", (1, 4, 16)


def race(explorers, seed):
    run = train(f"--env {ENV} --stop-at-return -200 --explorers {explorers} --seed {seed}")
    assert run["summary"]["status"] == "target_reached"
    return [run["seconds"], run["summary"]["env_steps"], run["summary"]["effort"]]


def races(explorers):
    """One explorer leaves the cores mostly idle, so its seeds run side by side."""
    with ThreadPoolExecutor(len(SEEDS) if explorers == 1 else 1) as pool:
        return list(pool.map(functools.partial(race, explorers), SEEDS))


def rates():
    run = train(f"--env {ENV} --explorers 16 --max-seconds 12 --eval-every 0")
    theirs = launch.run(launch.SB3, measure="subprocesses", env=ENV, envs=16, seconds=8)[1]
    return [steady_rate(run["train"], 3000), theirs]


def measurements(found):
    yield "rates", rates
    for explorers in reversed(EXPLORERS):
        yield f"{explorers} explorers", functools.partial(races, explorers)


def report(found):
    ours, theirs = found["rates"]
    rows = [
        ["paramserver on 16 explorers, while it trains", f"{ours:,.0f}", ""],
        ["`SubprocVecEnv` of 16, with no policy at all", f"{theirs:,.0f}", f"{ours / theirs:.1f}x"],
    ]
    publish("performance.md", "slow rates", ["Collector", "Steps a second", "Our lead"], rows)

    rows, alone = [], statistics.median(run[0] for run in found["1 explorers"])
    for explorers in EXPLORERS:
        seconds, steps, efforts = zip(*found[f"{explorers} explorers"], strict=True)
        chosen = ", ".join(f"`{effort}`" for effort in sorted(set(efforts)))
        sooner = f"{alone / statistics.median(seconds):.1f}x"
        rows.append([explorers, chosen, numbers(seconds), numbers(steps), sooner])
    heads = ["Explorers", "Effort", "Seconds, by seed", "Steps", "Sooner than one"]
    publish("performance.md", "slow races", heads, rows)
