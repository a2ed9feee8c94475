"""Starts a job again from its checkpoint after it has lost a rank.

MPI ends every rank when one dies, so this runs outside it: in the caller of a local cluster, or
in a shell loop around the launcher. The job tells that loop how it ended through a small file.
"""

import json
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from signal import SIGABRT, SIGBUS, SIGFPE, SIGILL, SIGKILL, SIGSEGV

from paramserver.core.comm.client_protocol import Client, Notice, Response, TrainRequest
from paramserver.core.config import stored_run
from paramserver.core.config.declarations import Settings
from paramserver.core.errors import InputError, RunError, Stopped
from paramserver.core.formats import files
from paramserver.core.system import signals

FILE_VARIABLE = "PARAMSERVER_RELAUNCH_FILE"
# The exit statuses of a job that said why it ended.
_REPORTED = (0, RunError.exit_status, InputError.exit_status, Stopped.exit_status)
# Those of a launcher one of whose ranks crashed or was killed.
_CRASHED = [128 + number for number in (SIGABRT, SIGBUS, SIGFPE, SIGILL, SIGKILL, SIGSEGV)]
_ADVICE = (
    "If a simulator crashed, set isolate_envs and max_env_restarts. If memory ran out, use fewer "
    "explorers or a smaller buffer_size."
)


class RankLost(RunError):
    """`out` is the run's folder, if the job had begun to write there."""

    def __init__(self, out: str | None) -> None:
        what = "a rank crashed without reporting an error, so the job ended"
        super().__init__(f"{what}; MPI's report is above. {_ADVICE}")
        self.out = out


@dataclass
class Losses:
    """One command's relaunches of the runs in `out`, and their checkpoints' steps at the last."""

    out: str | None = None
    limit: int = Settings.max_relaunches
    count: int = 0
    steps: int = 0
    # In the shell loop's file: `starting`, `running`, `terminated` after SIGTERM, or `ended` once
    # the job has said why.
    phase: str = "starting"

    def allow_another(self) -> str:
        """Returns the notice of a relaunch, or raises RunError if there must be none."""
        runs = files.runs_in(Path(self.out)) if self.out else []
        found = [newest[1] for run in runs if (newest := stored_run.newest_checkpoint(run))]
        steps = sum(found)
        why = None
        if self.count >= self.limit:
            why = f"max_relaunches ({self.limit}) is used up"
        elif self.count and steps <= self.steps:
            why = "no checkpoint has come further since the last crash"
        if why is not None:
            resume = f" --resume goes on from step {steps:,}." if found else ""
            raise RunError(
                "a rank crashed without reporting an error; MPI's report is above. The job is not "
                f"started again, since {why}. {_ADVICE}{resume}"
            )
        self.count, self.steps = self.count + 1, steps
        return f"a rank was lost. Relaunch {self.count} of {self.limit} starts from step {steps:,}."


def supervise(
    run: Callable[..., Response], request: TrainRequest, client: Client, limit: int
) -> Response:
    """Runs a training on a local cluster, until it ends for another reason than a lost rank."""
    losses = Losses(request.given.get("out") if request.given.get("resume") else None, limit)
    while True:
        try:
            return run(request, client)
        except RankLost as lost:
            if signal := signals.latest():
                text = "Stopped by a signal, and lost a rank. The run keeps its last checkpoint."
                raise Stopped(text, signal) from None
            losses.out = lost.out or losses.out
        client.tell(Notice(losses.allow_another()))
        folder = {} if losses.out is None else {"out": losses.out, "resume": True}
        request = replace(request, given=request.given | folder, relaunched=True)


def _file() -> Path | None:
    return Path(name) if (name := os.environ.get(FILE_VARIABLE)) else None


def _read(path: Path) -> Losses:
    with suppress(FileNotFoundError), files.reading(path, "relaunch file"):
        return Losses(**json.loads(path.read_bytes() or b"{}"))
    return Losses()


def _write(path: Path, losses: Losses) -> None:
    files.save(path, json.dumps(asdict(losses)).encode())


@contextmanager
def tracked(out: str, resumes: bool, limit: int) -> Iterator[bool]:
    """Around training under a launcher. It notes for the shell loop how far the job has come.

    It yields whether this job replaces one that lost a rank.
    """
    if (path := _file()) is None:
        yield False
        return
    before, out = _read(path), os.path.abspath(out)
    # On its way to the training that was lost, a script passes those that have ended.
    ours = before.out == out or (before.out is None and before.phase == "starting")
    now = replace(before if ours else Losses(), out=out, limit=limit)
    _write(path, replace(now, phase="running" if resumes else "ended"))

    def end() -> None:
        with suppress(InputError):  # On a full disk, the job's own error matters more.
            if resumes and signals.final() == "SIGTERM":
                _write(path, replace(now, phase="terminated"))
            else:
                _write(path, replace(now if ours else before, phase="ended"))

    try:
        with signals.calling(end):
            yield now.count > 0
    finally:
        end()


def command(status: int) -> None:
    """`paramserver should-relaunch`."""
    if (path := _file()) is None:
        raise InputError(f"{FILE_VARIABLE} is not set. Export it, as a file name, before the job.")
    losses = _read(path)
    path.unlink(missing_ok=True)
    lost = losses.phase == "running" or (losses.phase == "starting" and status not in _REPORTED)
    # srun and Open MPI answer a lost rank with SIGTERM to the others. Their status tells that
    # from a user's.
    lost |= losses.phase == "terminated" and status in _CRASHED
    if not lost:
        raise SystemExit(1)
    print(f"notice: {losses.allow_another()}", file=sys.stderr)
    _write(path, replace(losses, phase="starting"))
