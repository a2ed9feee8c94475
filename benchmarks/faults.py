"""Kills the caller, the launcher, the learner or an explorer at random moments, and resumes.

Checkpoints follow each other without a pause, so many kills land inside a save. The runs are
deterministic, and each must end with the very policy of a run that was never killed.
"""

import argparse
import collections
import contextlib
import random
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
from common import COMMAND, mpiexec, ranks, records, start, timed

from learner.storage import checkpoints

KILLS_PER_RUN = 10
SETTINGS = shlex.split(
    "train --env Pendulum-v1 --algo td3 --net-arch 16 --batch-size 16 --updates-per-step 0.25 "
    "--buffer-size 30000 --deterministic --eval-every 0 --checkpoint-seconds 0.001 --explorers 2 "
    "--learning-starts 200 --learning-rate 1e-3 --steps 1e9 --resume"
)


def saved_steps(out):
    """Any notice about a damaged checkpoint is a problem: a kill must never leave one."""
    notices = []
    saved = checkpoints.find(out, notices.append)
    return saved.manifest.steps if saved else 0, notices


def kill_once(out, rng, counts):
    """Returns what went wrong."""
    victim = rng.choice(["caller", "launcher", "learner", "explorer"])
    launcher = mpiexec(3) if victim != "caller" and rng.random() < 0.5 else []
    before, _ = saved_steps(out)
    log = out.with_suffix(".log")
    with log.open("w") as file:
        command = [*launcher, *COMMAND, *SETTINGS, "--out", out]
        job = start(command, stdout=file, stderr=subprocess.STDOUT)
    # One kill in five comes during start-up, and the others once the run is under way.
    early, deadline = rng.random() < 0.2, time.monotonic() + 120
    while not (len(ranks(job)) == 3 if early else "envs, into" in log.read_text()):
        if job.poll() is not None or time.monotonic() > deadline:
            job.kill()
            return [f"the job did not start: {log.read_text()}"]
        time.sleep(0.02)
    time.sleep(rng.uniform(0, 3))

    everyone, by_rank = psutil.Process(job.pid).children(recursive=True), ranks(job)
    mpiexec_process = job if launcher else psutil.Process(job.pid).children()[0]
    targets = {"caller": job, "launcher": mpiexec_process, "learner": by_rank[0]}
    targets.get(victim, by_rank[rng.choice([1, 2])]).kill()
    counts[victim] += 1

    problems, deadline = [], time.monotonic() + 60
    while (left := [p for p in everyone if alive(p)]) or job.poll() is None:
        if time.monotonic() > deadline:
            problems.append(f"{len(left)} processes were left after the {victim} was killed")
            for process in [*left, job]:
                process.kill()
            break
        time.sleep(0.05)
    counts["inside a write"] += any(out.rglob(".*.tmp"))
    after, notices = saved_steps(out)
    text = log.read_text()
    if after < before or (before and "envs, into" in text and f"at step {before:,}:" not in text):
        problems.append(f"the run did not go on from step {before}: {text}")
    return problems + notices


def alive(process):
    with contextlib.suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def finish(out):
    steps, whole = saved_steps(out)[0] + 500, out.with_suffix(".whole")
    for folder in (out, whole):
        timed([*COMMAND, *SETTINGS, "--steps", steps, "--out", folder])
    problems = []
    if (out / "policy.msgpack").read_bytes() != (whole / "policy.msgpack").read_bytes():
        problems.append("the policy differs from that of a run that was never killed")
    logged = [record["env_steps"] for record in records(out, "train")]
    if logged != sorted(logged):
        problems.append("the log's steps go back")
    return problems


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    rng, counts, problems = random.Random(options.seed), collections.Counter(), []
    with tempfile.TemporaryDirectory() as folder:
        for first in range(0, options.kills, KILLS_PER_RUN):
            out = Path(folder, f"run{first}")
            for _ in range(min(KILLS_PER_RUN, options.kills - first)):
                problems += kill_once(out, rng, counts)
            problems += finish(out)
            print(dict(counts), *problems, sep="\n", flush=True)
    print(f"{options.kills} kills, {len(problems)} problems")
    sys.exit(bool(problems))


if __name__ == "__main__":
    main()
