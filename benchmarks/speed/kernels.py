"""What the fused kernels and their threads give, in whole runs whose learner sets the pace."""

import functools
import os
import subprocess
import tempfile

from benchmarks.runs import ENVIRONMENT, ONE_THREAD, ROOT, in_turns, train, update_rate
from benchmarks.tables import median_ratio, numbers, publish
from learner.kernels import library

RELEASE = "de66b96"
# HalfCheetah's spaces. The explorer sleeps, and is far ahead of the updates.
_RUN = "--env benchmarks.envs.synthetic:Synthetic --env-kwargs sleep=0.001 --no-presets"
_RUN += " --eval-every 0 --updates-per-step 32 --learning-starts 200 --envs-per-explorer 1"
_RUN += " --explorers 1 --max-seconds 3.5"


def rate(flags, env, launcher=()):
    """Where the update must be compiled first, the run is repeated."""
    for _ in range(2):
        run = train(f"{_RUN} {flags}", launcher, env=env)
        if len({record["updates"] for record in run["train"]}) > 4:
            break
    return update_rate(run["train"])


def forms(effort):
    names = {"plain JAX": "plain", "kernels": library.supported()[0]}
    return {
        name: functools.partial(rate, f"--effort {effort}", ONE_THREAD | {library.VARIABLE: value})
        for name, value in names.items()
    }


def beside_release():
    with tempfile.TemporaryDirectory() as folder:
        files = subprocess.check_output(["git", "archive", RELEASE], cwd=ROOT)
        subprocess.run(["tar", "x", "--exclude=benchmarks", "-C", folder], input=files, check=True)
        env = ONE_THREAD | {"PYTHONPATH": os.pathsep.join([folder, str(ROOT)])}
        return in_turns({RELEASE: functools.partial(rate, "", env)} | forms("low"))


def on_cores():
    cores = {"one core": "0", "two cores": "0,1"}
    return in_turns(
        {
            name: functools.partial(rate, "--effort low", ENVIRONMENT, ("taskset", "-c", each))
            for name, each in cores.items()
        }
    )


def measurements(found):
    yield "low", beside_release
    for effort in ("medium", "high"):
        yield effort, functools.partial(in_turns, forms(effort))
    yield "low, with threads", on_cores


def report(found):
    rows = []
    for name, _ in measurements(found):
        first = next(iter(found[name].values()))
        rows += [[name, way, numbers(x), median_ratio(x, first)] for way, x in found[name].items()]
    heads = ["Effort", "Code", "Updates a second", "Against the first"]
    publish("performance.md", "kernels", heads, rows)
