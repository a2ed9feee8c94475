"""Starts `mpiexec` on this machine, and talks to its rank 0."""

import contextlib
import math
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
import weakref
from collections.abc import Callable
from dataclasses import replace
from typing import IO, TextIO

import psutil

from paramserver.core.comm import client_protocol as protocol
from paramserver.core.errors import InputError, RunError, Stopped
from paramserver.core.system import embedded_mpi, extras, imports, launcher_env, signals
from paramserver.launch import client_socket as wire
from paramserver.launch import remote_job
from paramserver.launch.relaunch import RankLost

Write = Callable[[str, TextIO], None]

_EXIT_SECONDS = 10.0
_FORWARDING_CPU_SECONDS = 0.035
# A Unix socket's whole path must fit in about 100 bytes.
_LONGEST_TEMPORARY_FOLDER = 70
# How the launcher reports a rank that died of any signal but the two that it sends itself.
_KILLED = re.compile(r"Return code = \d+, signaled with (?!Interrupt|Quit)")


def _embedded(name: str) -> str:
    """A file of the mpich wheel, whatever other MPI this machine has."""
    if (path := embedded_mpi.find(name)) is None:
        raise InputError(f"a local cluster needs the embedded MPI. {extras.install_line('mpich')}")
    return path


def _callers_environment() -> dict[str, str]:
    defaults = {**launcher_env.ONE_THREAD, "PYTHONUNBUFFERED": "1"}
    return defaults | launcher_env.without_launcher(os.environ)


class _Processes:
    """`mpiexec` and all that runs below it."""

    def __init__(self, ranks: int, address: str, write: Write) -> None:
        self.environment = environment = _callers_environment()
        environment |= {"MPI4PY_LIBMPI": _embedded(embedded_mpi.LIBRARY), "PYTHONUNBUFFERED": "1"}
        environment |= embedded_mpi.SHARED_MEMORY
        environment["UCX_DEBUG_SIGNO"] = "0"  # UCX would take SIGHUP as a call for its debug log.
        environment.pop("MPI4PY_MPIABI", None)
        # The usual mpiexec listens on every network interface. This one opens no port.
        command = [_embedded("mpiexec.gforker"), "-exitinfo", "-n", str(ranks)]
        # These signals would kill it. It inherits the mask, and the ranks lift that.
        before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1, signal.SIGHUP])
        try:
            self.launcher = subprocess.Popen(
                [*command, *imports.command("paramserver.launch.local_main", address)],
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                start_new_session=True,  # Ctrl-C reaches the caller alone, which passes it on.
            )
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)
        self._root = psutil.Process(self.launcher.pid)
        self._seen: set[psutil.Process] = set()
        self._write, self.was_rank_killed = write, False
        self._readers = [
            threading.Thread(target=self._forward, args=(pipe, name), daemon=True)
            for pipe, name in ((self.launcher.stdout, "stdout"), (self.launcher.stderr, "stderr"))
        ]
        for reader in self._readers:
            reader.start()
        self.socket: wire.ClientSocket | None = None

    def track(self) -> None:
        """Notes who is running, since a process whose parent has died can no longer be found."""
        with contextlib.suppress(psutil.Error):
            self._seen = {p for p in self._seen if p.is_running()} | set(self._root.children(True))

    def end(self, seconds: float = _EXIT_SECONDS) -> None:
        """Closing the socket asks rank 0 to end. Whatever is left after `seconds` is killed."""
        self.track()
        if self.socket is not None:
            self.socket.close()
            with contextlib.suppress(psutil.Error):
                self._wait(time.monotonic() + seconds)
        for process in (self._root, *self._seen):
            with contextlib.suppress(psutil.Error):
                process.kill()
        self.launcher.wait()
        for reader in self._readers:
            reader.join(1)

    def _wait(self, deadline: float) -> None:
        """Until the ranks have left, and their last output has been passed on.

        The launcher often spins for up to two seconds after that, which nobody needs to wait for.
        """
        ranks = self._root.children() if self.launcher.poll() is None else []
        enough = math.inf
        while self.launcher.poll() is None and time.monotonic() < deadline:
            if (used := sum(self._root.cpu_times()[:2])) >= enough:
                return
            if enough == math.inf and not any(rank.is_running() for rank in ranks):
                enough = used + _FORWARDING_CPU_SECONDS
            time.sleep(0.01)

    def _forward(self, pipe: IO[bytes], stream: str) -> None:
        with pipe:
            for data in pipe:
                line = data.decode(errors="replace").removesuffix("\n")
                self.was_rank_killed |= bool(_KILLED.search(line))
                self._write(line, getattr(sys, stream))


class LocalRanks:
    def __init__(self, size: int, write: Write) -> None:
        """`write` gets each line that a rank prints."""
        self.size, self._write = size, write
        self._processes: _Processes | None = None

    def close(self, seconds: float = _EXIT_SECONDS) -> None:
        processes, self._processes = self._processes, None
        if processes is not None:
            self._at_exit.detach()
            processes.end(seconds)

    def run(self, request: protocol.Request, client: protocol.Client) -> protocol.Response:
        self._claimed: str | None = None
        try:
            if self._processes is None or self._processes.launcher.poll() is not None:
                self.close()
                self._start()
            result = self._exchange(request, client)
        except EOFError:
            self.close(1)
            raise RankLost(self._claimed) from None
        except BaseException:
            self.close(0)
            raise
        if isinstance(result, wire.Failed):
            raise result.error()
        return result

    def _start(self) -> None:
        short = len(tempfile.gettempdir()) <= _LONGEST_TEMPORARY_FOLDER
        folder = tempfile.mkdtemp(prefix="paramserver-", dir=None if short else "/tmp")
        try:
            with socket.socket(socket.AF_UNIX) as listener:
                listener.bind(os.path.join(folder, "rank0"))
                listener.listen()
                listener.settimeout(0.1)
                processes = _Processes(self.size, listener.getsockname(), self._write)
                self._processes, self._at_exit = processes, weakref.finalize(self, processes.end)
                while processes.socket is None:
                    if processes.launcher.poll() is not None:
                        status = processes.launcher.returncode
                        self.close()
                        # Ranks that lose another inside MPI_Init exit with 1, as does the launcher.
                        if processes.was_rank_killed or status not in (1, 2):
                            raise EOFError
                        raise RunError("the local cluster did not start. Its output is above.")
                    with contextlib.suppress(TimeoutError):
                        processes.socket = wire.ClientSocket(listener.accept()[0])
                    if processes.socket is None and signals.received() > 1:
                        raise Stopped("Stopped by a signal before the job began.", signals.latest())
        finally:
            shutil.rmtree(folder)

    def _exchange(self, request: protocol.Request, client: protocol.Client) -> wire.Outcome:
        processes = self._processes
        assert processes is not None and processes.socket is not None

        def watch(message: object) -> None:
            if isinstance(message, protocol.Claimed):
                self._claimed = message.out
            elif isinstance(message, protocol.Notice | protocol.Began):
                processes.track()
            elif message is None and processes.launcher.poll() is not None:
                raise EOFError

        environ = launcher_env.changes(processes.environment, _callers_environment())
        request = replace(request, job=replace(request.job, environ=environ))
        outcome, stuck = remote_job.submit(processes.socket, request, client, watch)
        if isinstance(outcome, wire.Failed) and outcome.stop_reason == remote_job.RANK_LOST:
            raise EOFError
        if stuck:
            self.close(0)
        return outcome
