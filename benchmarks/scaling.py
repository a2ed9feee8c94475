"""How collecting scales with explorers, and how a cluster's cores are best split."""

import functools
import math
import shlex
import subprocess
import tempfile
import time

from bench_envs import Synthetic
from common import COMMAND, ENVIRONMENT, mpiexec, publish, ranks, records, start, summary

import paramserver

STEP_SECONDS = 0.01
SETTLE, MEASURE = 3, 10
# The explorers run the policy, and no update is made.
ONLY_COLLECT = "--updates-per-step 0 --learning-starts 0 --eval-every 0"
_SLEEPER = "--env scaling:sleeper --envs-per-explorer 1"
_SAC = "--no-presets --updates-per-step 0.125 --eval-every 0"
# For each simulator: its flags, the explorers that it is measured on, and its learner's cores.
SIMULATORS = {
    "Quick: HalfCheetah, SAC": (f"--env HalfCheetah-v5 {_SAC}", 1, 1),
    "Slow: 10 ms a step, SAC": (f"{_SLEEPER} {_SAC}", 16, 1),
    "Pixels: Pong, PPO": ("--env PongNoFrameskip-v4 --overlap-rounds --eval-every 0", 1, 8),
}


def sleeper():
    return Synthetic(sleep=STEP_SECONDS)


def one_straggler():
    return Synthetic(sleep=STEP_SECONDS * (100 if paramserver.env_slot().number == 0 else 1))


def observe(flags, explorers, seconds=MEASURE):
    """Steps a second, and the shares of a core that rank 0 and rank 1 used meanwhile."""
    with tempfile.TemporaryDirectory() as out:
        train = [*COMMAND, "train", *shlex.split(flags), "--steps", 1e9, "--out", out]
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        job = start([*mpiexec(explorers + 1), *train], {**ENVIRONMENT, "PJRT_NPROC": "1"}, **quiet)
        while len({record["env_steps"] for record in records(out, "train")}) <= SETTLE:
            assert job.poll() is None, summary(out)["error"]
            time.sleep(0.2)
        watched = [ranks(job)[rank] for rank in (0, 1)]
        skipped, before = len(records(out, "train")), [sum(p.cpu_times()[:2]) for p in watched]
        time.sleep(seconds)
        used = [sum(p.cpu_times()[:2]) - then for p, then in zip(watched, before, strict=True)]
        first, *_, last = records(out, "train")[skipped - 1 :]
        job.terminate()
        job.wait()
    rate = (last["env_steps"] - first["env_steps"]) / (last["seconds"] - first["seconds"])
    return [rate, *(x / seconds for x in used)]


def rate_rows(kept):
    def rate(explorers, env=""):
        measure = functools.partial(observe, f"{_SLEEPER} {env} {ONLY_COLLECT}", explorers)
        return kept(f"{explorers} explorers {env}".strip(), measure)[0]

    for explorers in (1, 32, 64, 128):
        yield [explorers, f"{rate(explorers):,.0f}", f"{rate(explorers) / rate(1):.0f}x"]
    slowed = rate(32, "--env scaling:one_straggler")
    others = f"The others keep {slowed / 31 / (rate(32) / 32):.0%} of their rate"
    yield ["32, of which one is 100 times slower", f"{slowed:,.0f}", others]


def step_costs(flags, explorers):
    """The seconds of one core that a step takes on rank 0, and on its explorer."""
    rate, learner, explorer = observe(flags, explorers, 4 * MEASURE if "Pong" in flags else MEASURE)
    return [learner / rate, explorer * explorers / rate + STEP_SECONDS * (_SLEEPER in flags)]


def split(cores, learner, explorer, learner_cores):
    """Each training gets the explorers that keep its learner busy, as far as the cores go."""
    explorers = min(math.ceil(explorer / (learner / learner_cores)), cores - learner_cores)
    rate = min(learner_cores / learner, explorers / explorer)
    trainings = cores // (learner_cores + explorers)
    return f"{trainings} x ({learner_cores} + {explorers}), at {float(f'{rate:.2g}'):,.0f}"


def report(kept):
    heads = ["Explorers", "Steps a second", "Against one"]
    publish("performance.md", "explorers", heads, list(rate_rows(kept)))
    rows = []
    for name, (flags, explorers, learner_cores) in SIMULATORS.items():
        costs = kept(name, functools.partial(step_costs, flags, explorers))
        plans = [split(cores, *costs, learner_cores) for cores in (16, 64, 512)]
        rows.append([name, *(f"{cost * 1e3:.2f} ms" for cost in costs), *plans])
    heads = ["Simulator", "Rank 0", "Explorer", "16 cores", "64 cores", "512 cores"]
    publish("clusters.md", "split", heads, rows)
