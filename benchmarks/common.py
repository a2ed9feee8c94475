"""What the benchmarks share."""

import itertools
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import psutil

HERE = Path(__file__).resolve().parent
BIN = Path(sys.executable).parent
COMMAND = [str(BIN / "paramserver")]
ENVIRONMENT = {**os.environ, "PYTHONPATH": str(HERE)}


def mpiexec(ranks):
    return [str(BIN / "mpiexec"), "-n", str(ranks)]


def start(command, **options):
    words = [str(word) for word in command]
    return subprocess.Popen(words, env=ENVIRONMENT, text=True, **options)


def timed(command, status=0):
    """The whole command's seconds, and what it printed."""
    began = time.monotonic()
    process = start(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    out, err = process.communicate()
    if process.returncode != status:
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


def table(heads, rows):
    for row in itertools.chain([heads, ["---"] * len(heads)], rows):
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
