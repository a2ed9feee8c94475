"""What the benchmarks share."""

import argparse
import itertools
import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
import time
import tomllib
from pathlib import Path

import psutil

from paramserver.core.formats import files

HERE = Path(__file__).resolve().parent
DOCS = HERE.parent / "docs"
BIN = Path(sys.executable).parent
COMMAND = [str(BIN / "paramserver")]
ENVIRONMENT = {**os.environ, "PYTHONPATH": os.pathsep.join([str(HERE), str(HERE.parent)])}


def mpiexec(ranks):
    return [str(BIN / "mpiexec"), "-n", str(ranks)]


def start(command, env=ENVIRONMENT, **options):
    words = [str(word) for word in command]
    return subprocess.Popen(words, env=env, text=True, **options)


def timed(command, status=0, env=ENVIRONMENT):
    """The whole command's seconds, and what it printed."""
    began = time.monotonic()
    process = start(command, env, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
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


def scored(flags, episodes, launcher=()):
    """As `train`, with the last policy's `score` on fresh episodes."""

    def score(out):
        return {
            "score": json.loads(timed([*COMMAND, "eval", out, "--episodes", episodes, "--json"])[1])
        }

    return train(flags, launcher, score)


def steady_rate(logged, after_steps):
    """Steps a second between the `train` records, once start-up and compiling are over."""
    first, *_, last = (r for r in logged[:-1] if r["env_steps"] >= after_steps)
    return (last["env_steps"] - first["env_steps"]) / (last["seconds"] - first["seconds"])


def update_rate(logged):
    """Updates a second, from the first record that has some to the first that has them all."""
    counts = {record["updates"]: record["seconds"] for record in reversed(logged)}
    first, *_, last = sorted(filter(None, counts))
    return (last - first) / (counts[last] - counts[first])


def markdown(heads, rows):
    for row in itertools.chain([heads, ["---"] * len(heads)], rows):
        yield "| " + " | ".join(map(str, row)) + " |"


def table(heads, rows):
    for line in markdown(heads, rows):
        print(line, flush=True)


def publish(page, name, heads, rows):
    """Prints a table, and puts it in place of the one that follows `<!-- name -->` in a page."""
    text, path = "\n".join(markdown(heads, rows)), DOCS / page
    print(text, flush=True)
    old = rf"(<!-- {name} -->\n)(\n(\|.*\n)+)?"
    path.write_text(re.sub(old, lambda found: f"{found[1]}\n{text}\n", path.read_text()))


def measure_and_report(description, name, measurements, report):
    """The command of a benchmark whose `measurements` are pairs of a name and a function."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--only", metavar="TEXT", help="the measurements whose name has this")
    only, kept = parser.parse_args().only, Kept(name)
    for key, measure in measurements:
        if only is None or only in key:
            kept(key, measure)
    if only is None:
        report(kept.found)


class Kept:
    """Finished measurements, in a file of `results/`, so that a long benchmark can be continued."""

    def __init__(self, name, afresh=False):
        self.path, self.afresh = HERE / "results" / f"{name}.json", afresh
        self.found = json.loads(self.path.read_text()) if self.path.exists() and not afresh else {}

    def __call__(self, key, measure):
        if key not in self.found:
            print(f"Measuring {key}", file=sys.stderr, flush=True)
            result = measure()
            # Another process may have measured something else meanwhile.
            if self.path.exists() and not self.afresh:
                self.found |= json.loads(self.path.read_text())
            self.found[key] = result
            lines = (f"{json.dumps(k)}: {json.dumps(v)}" for k, v in self.found.items())
            self.path.parent.mkdir(exist_ok=True)
            files.replace(self.path, ("{\n" + ",\n".join(lines) + "\n}\n").encode())
        return self.found[key]
