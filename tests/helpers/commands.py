import contextlib
import json
import os
import subprocess
import sys
import textwrap
import time
import uuid
from pathlib import Path

import numpy as np
import psutil

TESTS = Path(__file__).parent
ROOT = TESTS.parent
BIN = Path(sys.executable).parent
COMMAND = [str(BIN / "paramserver")]

# Tests that share these, and an env's shapes, also share their compiled code.
TINY = {"net_arch": [16], "batch_size": 16, "eval_episodes": 2}
SHORT = {**TINY, "steps": 300, "learning_starts": 100, "updates_per_step": 0.1}
SHORT_PPO = {**TINY, "algo": "ppo", "steps": 200, "rollout_steps": 16, "n_epochs": 2}
COLLECT = {**TINY, "steps": 300, "learning_starts": 100, "updates_per_step": 0, "eval_every": 0}


def flags(settings):
    words = []
    for name, value in settings.items():
        text = value if isinstance(value, str) else json.dumps(value)
        words += [f"--{name.replace('_', '-')}", text]
    return words


def mpiexec(ranks):
    return [str(BIN / "mpiexec"), "-n", str(ranks)]


def script(text, name="script.py"):
    Path(name).write_text(textwrap.dedent(text))
    return [sys.executable, name]


def until(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)
    return result


class Job:
    """A command, and every process that it starts, known by a mark in their environment."""

    def __init__(self, command, env=None, **options):
        self.mark = uuid.uuid4().hex
        self._files = [Path(f"{self.mark}.{name}").absolute() for name in ("out", "err")]
        with self._files[0].open("w") as out, self._files[1].open("w") as err:
            self.process = subprocess.Popen(
                [str(word) for word in command],
                env={**os.environ, **(env or {}), "TEST_JOB": self.mark},
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=err,
                start_new_session=True,
                **options,
            )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.processes():
            with contextlib.suppress(psutil.Error):
                process.kill()
        self.process.wait()

    def processes(self):
        found = psutil.process_iter(["environ"])
        return [p for p in found if (p.info["environ"] or {}).get("TEST_JOB") == self.mark]

    def rank(self, number):
        return next(p for p in self.processes() if p.environ().get("PMI_RANK") == str(number))

    @property
    def out(self):
        return self._files[0].read_text()

    @property
    def err(self):
        return self._files[1].read_text()

    def end(self, status=None, seconds=150):
        """Waits for the command, and proves that it left no process."""
        self.status = self.process.wait(seconds)
        assert status in (None, self.status), f"exit {self.status}\n{self.out}\n{self.err}"
        until(lambda: not self.processes(), 15)
        return self


def run(command, status=0, **options):
    with Job(command, **options) as job:
        return job.end(status)


def train_command(env, launcher=(), **settings):
    return [*launcher, *COMMAND, "train", "--env", env, *flags({"out": "run", **settings})]


def records(out, kind=None):
    def refuse(constant):
        raise ValueError(f"{constant} is not strict JSON")

    path = Path(out, "metrics.jsonl")
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    parsed = [json.loads(line, parse_constant=refuse) for line in lines]
    return [record for record in parsed if kind in (None, record["kind"])]


def latest(out, name):
    return [record[name] for record in records(out, "train") if name in record][-1]


def summary(out):
    return json.loads(Path(out, "summary.json").read_text())


def checkpoint(out):
    from learner.storage import checkpoints

    return checkpoints.find(Path(out), print)


def replay(out):
    parts = list(checkpoint(out).rows())
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}
