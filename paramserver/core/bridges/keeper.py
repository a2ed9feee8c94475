"""A small process that starts a program, and ends all that the program has started.

Orphans become its children, so no process escapes it. When its input closes, as it does however the
env's own process ends, it cleans up. It runs as a script, and needs only the standard library.

Each line of its input is JSON: a program to start, "stop", or "keep" to leave the folder in place.
Each start gets one line back, once all is gone: the program's exit status, or why it did not start.
"""

import contextlib
import ctypes
import json
import os
import select
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

_PR_SET_CHILD_SUBREAPER = 36
# The time between SIGTERM and SIGKILL.
_GRACE_SECONDS = 0.5


def children() -> Iterator[int]:
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError, IndexError):
            after_name = Path("/proc", pid, "stat").read_bytes().rpartition(b")")[2]
            if int(after_name.split()[1]) == os.getpid():
                yield int(pid)


def end_all() -> None:
    deadline, asked = time.monotonic() + _GRACE_SECONDS, set()
    with contextlib.suppress(ChildProcessError):
        while True:
            if os.waitpid(-1, os.WNOHANG)[0]:
                continue
            for pid in children():
                if time.monotonic() > deadline:
                    os.kill(pid, signal.SIGKILL)
                elif pid not in asked:
                    asked.add(pid)
                    os.kill(pid, signal.SIGTERM)
            time.sleep(0.002)


def run(order: dict[str, Any], wakeups: int) -> int | str:
    """Until the program exits, or the next line comes."""
    try:
        with open(order.pop("log"), "wb") as log:
            streams: Any = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            program = subprocess.Popen(**order, **streams, process_group=0)
    except OSError as error:
        return str(error.strerror)
    while program.poll() is None and 0 not in select.select([0, wakeups], [], [])[0]:
        os.read(wakeups, 1000)
    status = program.poll()
    end_all()
    program.poll()
    return -signal.SIGTERM if status is None else status


def main(folder: str) -> None:
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)
    wakeups, to_wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(to_wake, warn_on_full_buffer=False)
    # A scheduler may signal every process of a job, and this one must be the last to go.
    for number in (signal.SIGCHLD, signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1):
        signal.signal(number, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    keeps = False
    with open(0, "rb", buffering=0) as orders, contextlib.suppress(BrokenPipeError):
        for order in map(json.loads, orders):
            keeps |= order == "keep"
            if isinstance(order, dict):
                os.write(1, json.dumps(run(order, wakeups)).encode() + b"\n")
    if not keeps:
        shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    main(sys.argv[1])
