"""Kills a random rank, rank 0 included, at random moments. Each run must finish by itself.

Runs take turns on a local cluster and under mpiexec, inside the manual's loop. Checkpoints follow
each other without a pause, so many kills land inside a save. The runs are deterministic, and each
must end with the very policy of a run that was never killed.
"""

import collections
import contextlib
import random
import shlex
import subprocess
import tempfile
import time
from pathlib import Path

import gymnasium
import psutil

from benchmarks.runs import COMMAND, mpiexec, ranks, records, start, summary, timed
from paramserver.core.config import stored_run

RANKS = 3
SETTINGS = shlex.split(
    "train --env benchmarks.checks.faults:Paced --algo td3 --net-arch 16 --batch-size 16 "
    "--updates-per-step 0.25 "
    "--buffer-size 3000 --deterministic --eval-every 0 --checkpoint-seconds 0.001 --explorers 2 "
    "--learning-starts 200 --learning-rate 1e-3 --steps 12000 --max-relaunches 100 --resume"
)
LOOP = """
export PARAMSERVER_RELAUNCH_FILE=$1
paramserver=$2
shift 2
while true; do "$@"; status=$?; "$paramserver" should-relaunch $status || exit $status; done
"""


class Paced(gymnasium.Wrapper):
    """Pendulum, slow for as long as the file `slow` exists, so that a run outlasts its kills."""

    def __init__(self, slow=""):
        super().__init__(gymnasium.make("Pendulum-v1"))
        self.slow = Path(slow)

    def step(self, action):
        time.sleep(0.005 if self.slow.is_file() else 0)
        return super().step(action)


def saved_steps(out):
    return (stored_run.newest_checkpoint(out) or (None, 0))[1]


def wait_for(condition, job):
    deadline = time.monotonic() + 120
    while not condition():
        if job.poll() is not None or time.monotonic() > deadline:
            raise TimeoutError("the job ended or stalled")
        time.sleep(0.02)


def alive(process):
    with contextlib.suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def kill_once(job, out, log, earlier, rng, counts):
    """Returns the job's processes. A second loss is only retried after some progress."""
    # One run in three has its first kill during start-up.
    if not earlier and rng.random() < 1 / 3:
        wait_for(lambda: len(ranks(job)) == RANKS, job)
        time.sleep(rng.uniform(0, 0.5))
        counts["during start-up"] += 1
    else:
        wait_for(lambda: log.read_text().count("Relaunch") == earlier, job)
        before = saved_steps(out)
        wait_for(lambda: saved_steps(out) > before, job)
        time.sleep(rng.uniform(0, 1))
    everyone, victim = psutil.Process(job.pid).children(recursive=True), rng.randrange(RANKS)
    process = ranks(job)[victim]
    process.kill()
    counts[f"rank {victim}"] += 1
    wait_for(lambda: not alive(process), job)
    counts["inside a write"] += any(out.rglob(".*.tmp"))
    return everyone


def run(out, kills, under_mpiexec, rng, counts):
    """One command, typed once. Returns what went wrong."""
    slow, log, seen = out.with_suffix(".slow"), out.with_suffix(".log"), []
    slow.touch()
    command = [*COMMAND, *SETTINGS, "--env-kwargs", f"slow={slow}", "--out", out]
    if under_mpiexec:
        loop = ["bash", "-c", LOOP, "loop", out.with_suffix(".relaunch"), *COMMAND]
        command = [*loop, *mpiexec(RANKS), *command]
    with log.open("w") as file:
        job = start(command, stdout=file, stderr=subprocess.STDOUT)
    try:
        for earlier in range(kills):
            seen += kill_once(job, out, log, earlier, rng, counts)
        slow.unlink()
        job.wait(120)
    except (TimeoutError, subprocess.TimeoutExpired) as error:
        with contextlib.suppress(psutil.Error):
            for process in [*psutil.Process(job.pid).children(recursive=True), job]:
                process.kill()
        return [f"{error}: {log.read_text()}"]
    if job.returncode or "damaged" in log.read_text().replace("missing or damaged, and is", ""):
        return [f"the job exited with {job.returncode}: {log.read_text()}"]
    logged = [record["env_steps"] for record in records(out, "train")]
    whole = out.with_name("whole") / "policy.msgpack"
    checks = {
        "the policy differs": (out / "policy.msgpack").read_bytes() != whole.read_bytes(),
        "the summary miscounts the relaunches": summary(out)["relaunches"] != kills,
        "the log's steps go back": logged != sorted(logged),
        "processes were left": any(map(alive, seen)),
    }
    return [problem for problem, found in checks.items() if found]


def main(parser, words):
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--kills-per-run", type=int, default=5)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args(words)
    rng, counts, problems = random.Random(options.seed), collections.Counter(), []
    with tempfile.TemporaryDirectory() as folder:
        timed([*COMMAND, *SETTINGS, "--out", Path(folder, "whole")])
        for number, first in enumerate(range(0, options.kills, options.kills_per_run)):
            kills = min(options.kills_per_run, options.kills - first)
            found = run(Path(folder, f"run{number}"), kills, number % 2, rng, counts)
            print(dict(counts), *found, sep="\n", flush=True)
            problems += found
    print(f"{options.kills} kills, {len(problems)} problems")
    return not problems
