"""How collecting scales with explorers."""

import functools
import shlex
import subprocess
import tempfile
import time

import psutil

from benchmarks.runs import COMMAND, ONE_THREAD, mpiexec, records, start, summary
from benchmarks.tables import publish

# The explorers run the policy, and no update is made.
ONLY_COLLECT = "--effort low --updates-per-step 0 --learning-starts 0 --eval-every 0"
# The explorers to try, by the seconds that a step sleeps.
EXPLORERS = {0.01: (1, 16, 64), 0.1: (1, 64)}
_SETTLING_RECORDS = 3


def observe(flags, explorers, seconds=6):
    """Steps a second, and the share of the machine's time that was in use meanwhile."""
    with tempfile.TemporaryDirectory() as out:
        train = [*COMMAND, "train", *shlex.split(flags), "--steps", 1e9, "--out", out]
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        job = start([*mpiexec(explorers + 1), *train], ONE_THREAD, **quiet)
        while len({record["env_steps"] for record in records(out, "train")}) <= _SETTLING_RECORDS:
            assert job.poll() is None, summary(out)["error"]
            time.sleep(0.2)
        skipped = len(records(out, "train"))
        used = psutil.cpu_percent(seconds) / 100
        first, *_, last = records(out, "train")[skipped - 1 :]
        job.terminate()
        job.wait()
    return [(last["env_steps"] - first["env_steps"]) / (last["seconds"] - first["seconds"]), used]


def measurements(found):
    for sleep, counts in EXPLORERS.items():
        flags = f"--env benchmarks.envs.synthetic:Synthetic --env-kwargs sleep={sleep}"
        flags += f" --envs-per-explorer 1 {ONLY_COLLECT}"
        for count in counts:
            yield f"{sleep} s, {count} explorers", functools.partial(observe, flags, count, 10)


def report(found):
    rows = []
    for sleep, counts in EXPLORERS.items():
        alone, _ = found[f"{sleep} s, 1 explorers"]
        for count in counts:
            rate, used = found[f"{sleep} s, {count} explorers"]
            shown = f"{rate:,.0f}", f"{rate / alone:.0f}x", f"{used:.0%}"
            rows.append([f"{1000 * sleep:g} ms", count, *shown])
    heads = ["A step", "Explorers", "Steps a second", "Against one", "Processor in use"]
    publish("performance.md", "explorers", heads, rows)
