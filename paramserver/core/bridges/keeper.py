"""A small process that starts a program, and ends all that the program has started.

Orphans become its children, so no process escapes it. When its input closes, as it does however the
env's own process ends, it cleans up. It runs as a script, and needs only the standard library.

Its arguments are the program's home, and scratch folders that are emptied after each start.
Each line of its input is JSON: a program to start, "stop", or "keep" to leave the home in place.
Each start gets one line back, once all is gone: the program's exit status, or why it did not start.
"""

import collections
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

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
# The time between SIGTERM and SIGKILL.
_GRACE_SECONDS = 1.0


def descendants(root: int) -> Iterator[tuple[int, int]]:
    """Each with its parent, which comes first."""
    children = collections.defaultdict(list)
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError, IndexError):
            after_name = Path("/proc", pid, "stat").read_bytes().rpartition(b")")[2]
            children[int(after_name.split()[1])].append(int(pid))
    parents = [root]
    while parents:
        for child in children.pop(parent := parents.pop(), ()):
            parents.append(child)
            yield child, parent


def end_all() -> None:
    deadline, asked = time.monotonic() + _GRACE_SECONDS, set()
    with contextlib.suppress(ChildProcessError):
        while True:
            if os.waitpid(-1, os.WNOHANG)[0]:
                continue
            is_late = time.monotonic() > deadline
            for pid, _ in descendants(os.getpid()):
                if is_late or pid not in asked:
                    asked.add(pid)
                    with contextlib.suppress(ProcessLookupError, PermissionError):
                        os.kill(pid, signal.SIGKILL if is_late else signal.SIGTERM)
            time.sleep(0.002)


def die_with_parent() -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def run(order: dict[str, Any], wakeups: int) -> int | str:
    """Until the program exits, or the next line comes."""
    try:
        with open(order.pop("log"), "wb") as log:
            streams: Any = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            program = subprocess.Popen(
                **order, **streams, process_group=0, preexec_fn=die_with_parent
            )
    except OSError as error:
        return str(error.strerror)
    while program.poll() is None and 0 not in select.select([0, wakeups], [], [])[0]:
        os.read(wakeups, 1000)
    status = program.poll()
    end_all()
    program.poll()
    return -signal.SIGTERM if status is None else status


def main(home: str, *scratch: str) -> None:
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)
    wakeups, to_wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(to_wake, warn_on_full_buffer=False)
    # A scheduler may signal every process of a job, and this one must be the last to go.
    signals = set()
    for number in (signal.SIGCHLD, signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1):
        signal.signal(number, lambda number, _: signals.add(number))
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    keeps = False
    with open(0, "rb", buffering=0) as orders, contextlib.suppress(BrokenPipeError):
        for order in map(json.loads, orders):
            keeps |= order == "keep" and signals <= {signal.SIGCHLD}
            if isinstance(order, dict):
                for folder in scratch:
                    os.makedirs(folder, 0o700, exist_ok=True)
                status = run(order, wakeups)
                for folder in scratch:
                    shutil.rmtree(folder, ignore_errors=True)
                os.write(1, json.dumps(status).encode() + b"\n")
    if not keeps:
        shutil.rmtree(home, ignore_errors=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
