"""What the fused kernels and their threads give, in whole runs whose learner sets the pace."""

import contextlib
import functools
import statistics
import subprocess
import tempfile

from common import ENVIRONMENT, HERE, publish, train, update_rate

from learner.kernels import library

ROUNDS, RELEASE = 3, "de66b96"
# HalfCheetah's spaces. The explorer sleeps, and is far ahead of the updates.
_RUN = "--env bench_envs:Synthetic --env-kwargs sleep=0.001 --no-presets --eval-every 0"
_RUN += " --updates-per-step 32 --learning-starts 200 --envs-per-explorer 1 --explorers 1"
_ONE_THREAD = {"PJRT_NPROC": "1"}


@contextlib.contextmanager
def release():
    """The variables with which the command runs that release's code."""
    with tempfile.TemporaryDirectory() as folder:
        files = subprocess.check_output(["git", "archive", RELEASE], cwd=HERE.parent)
        subprocess.run(["tar", "x", "-C", folder], input=files, check=True)
        yield {"PYTHONPATH": f"{HERE}:{folder}"}


def rate(flags, variables, launcher=()):
    """Where the update must be compiled first, the run is repeated."""
    for _ in range(2):
        run = train(f"{_RUN} {flags} --max-seconds 3.5", launcher, env=ENVIRONMENT | variables)
        if len({record["updates"] for record in run["train"]}) > 4:
            break
    return round(update_rate(run["train"]))


def in_turns(ways):
    rounds = [[rate(*way) for way in ways.values()] for _ in range(ROUNDS)]
    return dict(zip(ways, zip(*rounds, strict=True), strict=True))


def report(kept):
    best = library.supported()[0]
    forms = {name: _ONE_THREAD | {library.VARIABLE: name} for name in ("plain", "avx2", best)}
    with release() as old:
        work = {
            effort: {name: (f"--effort {effort}", each) for name, each in forms.items()}
            for effort in ("low", "medium", "high")
        }
        work["low"] = {RELEASE: ("", _ONE_THREAD | old)} | work["low"]
        cores = {"one core": "0", "two cores": "0,1"}
        work["low, on its threads"] = {
            name: ("--effort low", {}, ("taskset", "-c", each)) for name, each in cores.items()
        }
        found = {name: kept(name, functools.partial(in_turns, ways)) for name, ways in work.items()}
    rows = []
    for name, rates in found.items():
        first = next(iter(rates.values()))
        for way, own in rates.items():
            ratio = statistics.median(a / b for a, b in zip(own, first, strict=True))
            rows.append([name, way, ", ".join(f"{x:,}" for x in own), f"{ratio:.2f}x"])
    heads = ["Effort", "Code", "Updates a second", "Against the first"]
    publish("performance.md", "kernels", heads, rows)
