"""This process as one rank of an MPI world: rank 0 runs jobs, and the others serve it."""

import atexit
import contextlib
import ctypes
import faulthandler
import functools
import gc
import os
import socket
import sys
import threading
import time
from typing import NoReturn

from threadpoolctl import threadpool_limits

from paramserver.core.comm import job_session, mpi
from paramserver.core.comm import messages as m
from paramserver.core.comm.transport import Channel
from paramserver.core.errors import InputError, abort
from paramserver.core.system import launcher_env, signals
from paramserver.launch import groups
from paramserver.launch.job_runner import JobRunner, choose_role

_START_SECONDS = 45.0
_START_SECONDS_PER_RANK = 0.5
# For that wait, where the launcher states no size.
_UNKNOWN_SIZE = 128


class Rank(JobRunner):
    def __init__(self, launch: launcher_env.Launch) -> None:
        self._pid = os.getpid()
        self._link = _start_mpi(launch)
        super().__init__(Channel(self._link), dict(os.environ))
        self.rank = self._link.rank
        self._served = self._left = False

    def serve(self) -> NoReturn:
        """Explores until rank 0 exits, and then ends this process."""
        faulthandler.enable()
        os.environ.update({**launcher_env.ONE_THREAD, **os.environ})
        self._served = True
        with signals.catching(), threadpool_limits(1, "blas"):
            job_session.serve(self.channel, choose_role, functools.partial(groups.serve, self))
            # What follows in the user's script is rank 0's, its `finally` blocks included.
            atexit._run_exitfuncs()
            exit_now(0)

    def leave(self) -> None:
        if self._left or os.getpid() != self._pid:
            return
        self._left = True
        if self.stuck and self._link.size > 1:
            self._link.abort(self.status)
        if self.rank == 0:
            self.shut_down()
        elif not self._served:
            self.channel.send(0, m.Absent())
        self._link.close()
        if self.status and "SLURM_STEP_ID" in os.environ:
            # srun would kill the ranks that are still leaving, and report that in place of this.
            time.sleep(1)


_rank: Rank | None = None


def join() -> Rank | None:
    """The world that a launcher put this process in, if there is one."""
    global _rank
    if _rank is None and (launch := launcher_env.launch()) is not None:
        _rank = Rank(launch)
    return _rank


def enter() -> Rank | None:
    """As `join`, but it returns only on rank 0."""
    world = join()
    if world is not None and world.rank:
        world.serve()
    return world


def collect_garbage_less_often() -> None:
    """For a rank 0 that is our own program. A user's script keeps its own threshold."""
    # JAX makes objects by the hundred thousand, which the default would scan again and again.
    gc.set_threshold(50_000)


def is_main() -> bool:
    launch = launcher_env.launch()
    if launch is not None and launch.size != 1:
        join()  # A rank that then skips `train` can tell rank 0 so when it exits.
    return _rank.rank == 0 if _rank is not None else launch is None or launch.rank == 0


def leave() -> None:
    if mpi.started() and (world := join()) is not None:
        world.leave()


def exit_now(status: int) -> NoReturn:
    """Ends this rank without waiting for the interpreter to take JAX or a simulator apart."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError):
            stream.flush()
    if _rank is not None:
        _rank.status = status
        _rank.leave()
    # Not os._exit: MPICH signs off with its launcher in a C exit handler, and without that the
    # launcher kills the other ranks and loses this status.
    ctypes.CDLL(None).exit(status)
    raise SystemExit(status)


def _start_mpi(launch: launcher_env.Launch) -> mpi.MpiLink:
    seconds = _START_SECONDS + _START_SECONDS_PER_RANK * (launch.size or _UNKNOWN_SIZE)

    problem = (
        f"rank {launch.rank} on {socket.gethostname()} waited {seconds:.0f} s for the other ranks "
        f"to start MPI. {launcher_env.RIGHT_FORM} If you do, check that the hosts reach each other."
    )
    # One message is enough, so the other ranks leave it to rank 0 if that is waiting too.
    timer = threading.Timer(seconds + 5 * bool(launch.rank), abort, (problem, 2))
    timer.daemon = True
    timer.start()
    try:
        link = mpi.MpiLink()
    finally:
        timer.cancel()
    if launch.size not in (None, link.size) or launch.rank >= link.size:
        link.close()
        # One rank says so. Without a stated size, rank 0 cannot know.
        if launch.rank != (launch.size is None):
            exit_now(0)
        fix = (
            "Add --mpi=pmi2 to srun, or --mpi=pmix if your MPI is Open MPI."
            if launch.variable.startswith("SLURM")
            else "Use the mpiexec that belongs to the MPI library, or unset MPI4PY_MPIABI and "
            "MPI4PY_LIBMPI."
        )
        raise InputError(
            f"the launcher started {launch.size or 'several'} ranks, but MPI sees {link.size}, so "
            f"each would train alone. {fix}"
        )
    return link
