"""What the service costs: idle ranks, an explorer's memory, evaluation's scaling, time to fail."""

import contextlib
import io
import json
import subprocess
import tempfile
import time
from pathlib import Path

import psutil
from bench_envs import Synthetic
from common import COMMAND, mpiexec, ranks, records, start, table, timed

import paramserver


def cpu_shares(processes, seconds=5):
    def used():
        return [sum(process.cpu_times()[:2]) for process in processes]

    before = used()
    time.sleep(seconds)
    return [(b - a) / seconds for a, b in zip(before, used(), strict=True)]


def idle(folder):
    """In a round that one sleeping env holds up, rank 0 and the other explorers only wait."""
    flags = ["--env", "service:one_sleeper", "--algo", "ppo", "--eval-every", "0"]
    job = start(
        [*mpiexec(4), *COMMAND, "train", *flags, "--out", folder],
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )
    while len(records(folder, "train")) < 3:
        time.sleep(0.1)
    by_rank = ranks(job)
    learner, explorer = cpu_shares([by_rank[0], by_rank[2]])
    job.terminate()
    job.wait()
    yield "A waiting learner", f"{learner:.1%} of a core"
    yield "A waiting explorer", f"{explorer:.1%} of a core"


def one_sleeper():
    return Synthetic(sleep=0.5 if paramserver.env_slot().number == 0 else 0)


def memory(folder):
    job = start(
        [*COMMAND, "train", "--env", "Pendulum-v1", "--out", folder], stdout=subprocess.DEVNULL
    )
    peak = 0
    while job.poll() is None:
        with contextlib.suppress(psutil.Error, KeyError):
            peak = max(peak, ranks(job)[1].memory_info().rss)
        time.sleep(0.2)
    yield "An explorer on Pendulum, peak resident", f"{peak / 1e6:.0f} MB"


def evaluation(folder):
    with contextlib.redirect_stdout(io.StringIO()):
        policy = paramserver.train(Synthetic, steps=8, eval_every=0, out=folder).policy
    options, seconds = {"env_kwargs": {"sleep": 0.005, "length": 40}}, {}
    for explorers in (1, 8):
        with paramserver.LocalCluster(explorers) as cluster:
            cluster.evaluate(policy, Synthetic, episodes=explorers, **options)
            began = time.monotonic()
            cluster.evaluate(policy, Synthetic, episodes=100, **options)
            seconds[explorers] = time.monotonic() - began
    figures = f"{seconds[1]:.1f} s and {seconds[8]:.2f} s: {seconds[1] / seconds[8]:.1f}x"
    yield "100 episodes of 40 steps of 5 ms, on 1 and on 8 explorers", figures


def failing(folder):
    for fault in ("raise", "inf", "shape"):
        mark = Path(folder, "mark")
        kwargs = json.dumps({"fault": fault, "at": 500, "mark": str(mark)})
        flags = ["--env", "bench_envs:Synthetic", "--env-kwargs", kwargs]
        timed([*mpiexec(4), *COMMAND, "train", *flags, "--out", Path(folder, fault)], status=1)
        seconds = time.time() - float(mark.read_text())
        yield f"From a fault ({fault}) to the exit of a 4-rank job", f"{seconds:.1f} s"


def rows():
    for measure in (idle, memory, evaluation, failing):
        with tempfile.TemporaryDirectory() as folder:
            yield from measure(folder)


if __name__ == "__main__":
    table(["Measure", "Figure"], rows())
