"""Runs whole commands, and reads what they wrote."""

import json
import os
import shlex
import subprocess
import sys
import tempfile
import time
import tomllib
from pathlib import Path

import psutil

ROOT = Path(__file__).resolve().parents[1]
BIN = Path(sys.executable).parent
COMMAND = [str(BIN / "paramserver")]
ENVIRONMENT = {**os.environ, "PYTHONPATH": str(ROOT)}
ONE_THREAD = {**ENVIRONMENT, "PJRT_NPROC": "1"}
# No default was tuned on these.
SEEDS = 10, 11, 12


def mpiexec(ranks):
    return [str(BIN / "mpiexec"), "-n", str(ranks)]


def start(command, env=ENVIRONMENT, **options):
    words = [str(word) for word in command]
    return subprocess.Popen(words, env=env, text=True, **options)


def timed(command, env=ENVIRONMENT):
    """The whole command's seconds, and what it printed."""
    began = time.monotonic()
    process = start(command, env, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    out, err = process.communicate()
    if process.returncode != 0:
        sys.exit(f"{command} exited with {process.returncode}:\n{out}{err}")
    return time.monotonic() - began, out


def records(out, kind):
    path = Path(out, "metrics.jsonl")
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return [record for record in map(json.loads, lines) if record["kind"] == kind]


def summary(out):
    return json.loads(Path(out, "summary.json").read_text())


def ranks(process):
    """The ranks below a command, by number."""
    found = {}
    for child in psutil.Process(process.pid).children(recursive=True):
        try:
            if "PMI_RANK" in child.environ():
                found[int(child.environ()["PMI_RANK"])] = child
        except psutil.Error:
            continue
    return found


def train(flags, launcher=(), then=lambda out: {}, env=ENVIRONMENT):
    """One whole command. `then` may add to the result while the run folder is still there."""
    with tempfile.TemporaryDirectory() as out:
        command = [*launcher, *COMMAND, "train", *shlex.split(flags), "--out", out]
        seconds, _ = timed(command, env=env)
        return {
            "seconds": round(seconds, 2),
            "summary": summary(out),
            "settings": tomllib.loads(Path(out, "config.toml").read_text()),
            "train": records(out, "train"),
            "eval": records(out, "eval"),
            **then(out),
        }


def scored(flags, episodes):
    """As `train`, with its policy's `score` on fresh episodes."""

    def score(out):
        return {
            "score": json.loads(timed([*COMMAND, "eval", out, "--episodes", episodes, "--json"])[1])
        }

    return train(flags, then=score)


def steady_rate(logged, after_steps):
    """Steps a second between the `train` records, once start-up and compiling are over."""
    first, *_, last = (r for r in logged[:-1] if r["env_steps"] >= after_steps)
    return (last["env_steps"] - first["env_steps"]) / (last["seconds"] - first["seconds"])


def update_rate(logged):
    """Updates a second, from the first record that has some to the first that has them all."""
    counts = {record["updates"]: record["seconds"] for record in reversed(logged)}
    first, *_, last = sorted(filter(None, counts))
    return (last - first) / (counts[last] - counts[first])


def in_turns(ways):
    """The rates that these functions measure, by name, over three rounds."""
    rounds = [[round(measure(), 1) for measure in ways.values()] for _ in range(3)]
    return dict(zip(ways, zip(*rounds, strict=True), strict=True))
