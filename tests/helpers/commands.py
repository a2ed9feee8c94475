"""Runs commands, and proves that they leave no process behind."""

import contextlib
import json
import os
import subprocess
import sys
import textwrap
import time
import uuid
from pathlib import Path

import psutil

TESTS = Path(__file__).parents[1]
ROOT = TESTS.parent
BIN = Path(sys.executable).parent
COMMAND = [str(BIN / "paramserver")]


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
        return self._files[0].read_text(errors="replace")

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
