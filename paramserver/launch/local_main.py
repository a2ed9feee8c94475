"""The program of a local cluster's ranks. Rank 0 takes its jobs from the caller's socket."""

import contextlib
import faulthandler
import functools
import os
import signal
import socket
import sys
import threading
import time
from typing import NoReturn

from paramserver.core.system import embedded_mpi, signals
from paramserver.launch import client_socket as wire
from paramserver.launch import rank, remote_job


def main() -> NoReturn:
    faulthandler.enable()
    signal.signal(signal.SIGQUIT, lambda *_: os._exit(1))  # It would otherwise dump core.
    with signals.catching():
        signal.pthread_sigmask(signal.SIG_UNBLOCK, signals.STOPS)
        here = rank.enter()
        assert here is not None
        embedded_mpi.unlink_shared_memory()
        rank.collect_garbage_less_often()
        with contextlib.suppress(EOFError, OSError), socket.socket(socket.AF_UNIX) as connection:
            connection.connect(sys.argv[-1])
            to_client = wire.ClientSocket(connection)
            threading.Thread(target=_end_with, args=(to_client,), daemon=True).start()
            remote_job.take_jobs(here, to_client, functools.partial(_stop_reason, here.size))
        rank.exit_now(0)


def _stop_reason(ranks: int) -> str | None:
    """When a rank dies, the launcher sends the others SIGINT, and a second later SIGQUIT."""
    if (name := signals.latest()) != "SIGINT":
        return name
    import psutil

    siblings = psutil.Process(os.getppid()).children()
    return remote_job.RANK_LOST if len(siblings) < ranks else name


def _end_with(to_client: wire.ClientSocket) -> None:
    """However stuck the job is, the ranks do not outlive their caller for long."""
    to_client.wait_until_closed()
    time.sleep(wire.STOP_SECONDS)
    os._exit(1)
