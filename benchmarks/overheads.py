"""What lies around the updates: collecting, taking chunks in, starting up, and memory."""

import contextlib
import io
import statistics
import subprocess
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor

import gymnasium
import numpy as np
import psutil
from common import COMMAND, publish, ranks, start, steady_rate, timed, train
from scaling import ONLY_COLLECT, observe

import paramserver

ENV, CORES, SECONDS = "HalfCheetah-v5", 2, 5
ONE_CALL = {"steps": 1000 + 32, "learning_starts": 1000, "updates_per_step": 1, "eval_every": 0}
# Two observations, an action and a reward as float32, and two flags.
RAW_ROW_BYTES = 4 * (2 * 17 + 6 + 1) + 2


def bare_loop(seed):
    """Its actions are drawn beforehand, with the spread of an untrained policy's."""
    env, steps = gymnasium.make(ENV), 0
    actions = np.tanh(np.random.default_rng(seed).normal(0, 0.22, (1000, 6))).astype(np.float32)
    began = time.monotonic()
    while (passed := time.monotonic() - began) < SECONDS:
        env.reset(seed=seed)
        for action in actions:
            env.step(action)
        steps += len(actions)
    return steps / passed


def collecting():
    flags = f"--env {ENV} --explorers {CORES} --envs-per-explorer 32 --max-seconds {SECONDS + 2}"
    ours = steady_rate(train(f"{flags} {ONLY_COLLECT}")["train"], 1)
    with ProcessPoolExecutor(CORES) as pool:
        return ours / sum(pool.map(bare_loop, range(CORES)))


def intake():
    flags = f"--env bench_envs:Synthetic --envs-per-explorer 256 {ONLY_COLLECT}"
    rate, share, _ = observe(flags, 1)
    return rate / share


def first_update():
    run = train(f"--env {ENV} " + " ".join(f"--{k} {v}" for k, v in ONE_CALL.items()))
    assert run["summary"]["updates"]
    return run["seconds"]


def second_job():
    quiet = contextlib.redirect_stdout(io.StringIO())
    with quiet, tempfile.TemporaryDirectory() as out, paramserver.LocalCluster() as cluster:
        for rate in (1e-3, 2e-3):
            began = time.monotonic()
            cluster.train(ENV, learning_rate=rate, out=f"{out}/{rate}", **ONE_CALL)
        return time.monotonic() - began


def peak_memory(rows):
    flags = f"train --env bench_envs:Synthetic --steps 1.3e6 --buffer-size {rows} --eval-every 0"
    flags += " --updates-per-step 0.002 --checkpoint-seconds 2"
    with tempfile.TemporaryDirectory() as out:
        job, peak = start([*COMMAND, *flags.split(), "--out", out], stdout=subprocess.DEVNULL), 0
        while job.poll() is None:
            with contextlib.suppress(psutil.Error, KeyError):
                peak = max(peak, ranks(job)[0].memory_info().rss)
            time.sleep(0.05)
    return peak


def memory():
    peak_memory(10**4)  # Compiling takes memory too, so both runs must find the cache warm.
    return (peak_memory(10**6) - peak_memory(10**4)) / (RAW_ROW_BYTES * (10**6 - 10**4))


MEASURES = {
    "Collecting alone, against a bare `env.step` loop on each core": (collecting, 3, "{:.0%}"),
    "Transitions taken in for each second of rank 0's CPU time": (intake, 1, "{:,.0f}"),
    "A whole command that ends after its first updates": (first_update, 5, "{:.2f} s"),
    "The same as a second job on a warm `LocalCluster`": (second_job, 3, "{:.2f} s"),
    "`paramserver --help`": (lambda: timed([*COMMAND, "--help"])[0], 5, "{:.2f} s"),
    "The learner's peak memory for a million rows, over their raw bytes": (memory, 1, "{:.2f}x"),
}


def report(kept):
    rows = []
    for name, (measure, runs, form) in MEASURES.items():
        values = kept(name, lambda measure=measure, runs=runs: [measure() for _ in range(runs)])
        rows.append([name, form.format(statistics.median(values)), len(values)])
    publish("performance.md", "overheads", ["Measure", "Median", "Runs"], rows)
