"""What a bridge adds to a step, and how many sleeping programs an explorer keeps at work."""

import functools
import json
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import gymnasium
import numpy as np

import paramserver
from benchmarks.runs import steady_rate, train
from benchmarks.tables import publish

SPACES = gymnasium.spaces.Box(-9, 9, (8,)), gymnasium.spaces.Box(-1, 1, (2,))
# It sleeps for as many microseconds in each step as its argument says.
PROGRAM = r"""
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

int main(int count, char **words) {
    FILE *out = fopen(getenv("PARAMSERVER_OBSERVATIONS"), "w");
    FILE *in = fopen(getenv("PARAMSERVER_ACTIONS"), "r");
    double a = 0, b = 0;
    do {
        if (atoi(words[1])) usleep(atoi(words[1]));
        fprintf(out, "0 1 %g %g 0.1 0.2 0.3 0.4 0.5 0.6\n", a, b);
        fflush(out);
    } while (fscanf(in, "%lf %lf", &a, &b) == 2);
}
"""


def simulate(decide, seed):
    observation = np.zeros(8, np.float32)
    while True:
        decide(observation, 1.0)


def step_microseconds(env):
    """The simulator does nothing, so all of its step is the bridge's."""
    action, means = np.array([0.3, -0.7], np.float32), []
    with env:
        env.reset(seed=0)
        for _ in range(9):
            began = time.perf_counter()
            for _ in range(2000):
                env.step(action)
            means.append((time.perf_counter() - began) / 2000)
    return 1e6 * statistics.median(means)


def rate(program, explorers, envs):
    spaces = {"observation_space": {"low": -9, "high": 9, "shape": 8}}
    spaces["action_space"] = {"low": -1, "high": 1, "shape": 2}
    kwargs = json.dumps({"command": [program, "100000"], **spaces})
    flags = f"--env paramserver:ProgramEnv --env-kwargs '{kwargs}' --effort low --eval-every 0"
    flags += f" --updates-per-step 0 --explorers {explorers} --envs-per-explorer {envs}"
    run = train(f"{flags} --steps {150 * explorers * envs}")
    return steady_rate(run["train"], 20 * explorers * envs)


def measurements(found):
    yield "CallbackEnv", lambda: step_microseconds(paramserver.CallbackEnv(simulate, *SPACES))
    with tempfile.TemporaryDirectory() as folder:
        program = str(Path(folder, "program"))
        subprocess.run(["cc", "-xc", "-", "-o", program], input=PROGRAM, text=True, check=True)
        env = functools.partial(paramserver.ProgramEnv, [program, "0"], *SPACES)
        yield "ProgramEnv", lambda: step_microseconds(env())
        yield "one program", functools.partial(rate, program, 1, 1)
        yield "64 programs", functools.partial(rate, program, 8, 8)


def report(found):
    one, many = found["one program"], found["64 programs"]
    rows = [[f"A step of `{x}`", f"{found[x]:.0f} us"] for x in ("CallbackEnv", "ProgramEnv")]
    rows += [
        ["One program that sleeps 100 ms a step", f"{one:.1f} steps/s"],
        ["64 of them on 8 explorers", f"{many:.0f} steps/s, {many / one:.1f} times as many"],
    ]
    publish("performance.md", "bridges", ["With 8 numbers in and 2 out", "Measured"], rows)
