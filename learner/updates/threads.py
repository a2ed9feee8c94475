"""How many threads the kernels get: the cores that nobody else is using at the moment.

An explorer that waits for its simulator leaves its core free, and one that computes does not. Only
a measurement tells them apart. The kernels give the same bits on any number of threads.
"""

import os
import time

import psutil

from learner.kernels import library
from paramserver.core.errors import InputError
from paramserver.core.system import resources

# XLA reads it when a backend starts. A value that the user has set holds for the kernels too.
VARIABLE = "PJRT_NPROC"
_USERS_VALUE = os.environ.get(VARIABLE)
_SECONDS = 0.25
# A core counts as free while others use less than this share of it.
_TOLERATED = 0.25


def users_count() -> int | None:
    if _USERS_VALUE and not (_USERS_VALUE.isdecimal() and int(_USERS_VALUE)):
        raise InputError(f"{VARIABLE} is {_USERS_VALUE!r}. Give a number of threads, or unset it.")
    return int(_USERS_VALUE) if _USERS_VALUE else None


def own_cores(learners: int) -> int:
    """Learners are taken to share their cores, unless SLURM has given each task its own."""
    return resources.cores() // (1 if "SLURM_CPUS_PER_TASK" in os.environ else learners)


def count(free: float, most: int) -> int:
    """`free` is the cores' worth of time that was idle, or this process's own."""
    return max(min(int(free + _TOLERATED), most), 1)


class Threads:
    def __init__(self, explorers: int, learners: int) -> None:
        self._instructions = library.choice().instructions
        self._cores = os.sched_getaffinity(0) if self._instructions else set()
        self._most = own_cores(learners)
        # Under a quota, or beside other trainings, idle cores say nothing of what is left for us.
        if resources.cores() < len(self._cores):
            self._most -= explorers
        self._at, self._free = time.monotonic(), self._free_seconds()
        self._set(1)

    def follow(self) -> None:
        now = time.monotonic()
        if self._most > 1 and self._instructions and now > self._at + _SECONDS:
            free = self._free_seconds()
            self._set(count((free - self._free) / (now - self._at), self._most))
            self._at, self._free = now, free

    def _free_seconds(self) -> float:
        each = enumerate(psutil.cpu_times(percpu=True))
        return time.process_time() + sum(times.idle for core, times in each if core in self._cores)

    def _set(self, found: int) -> None:
        if self._instructions:
            library.set_threads(self._instructions, users_count() or found)
