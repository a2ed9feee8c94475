"""Starts `mpiexec` on this machine, and talks to its rank 0."""

import contextlib
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
import weakref
from collections.abc import Callable
from importlib import metadata
from typing import IO, Any, TextIO

import psutil

from paramserver.core import events
from paramserver.core.comm.client_protocol import (
    Began,
    Checked,
    Client,
    Notice,
    Request,
    Trained,
    TrainRequest,
)
from paramserver.core.errors import InputError, RunError, Stopped
from paramserver.core.score import Score
from paramserver.core.system import extras, imports, launcher_env, signals
from paramserver.launch import client_socket

Write = Callable[[str, TextIO], None]

_LIBRARY = "libmpi.12.dylib" if sys.platform == "darwin" else "libmpi.so.12"
_EXIT_SECONDS = 10.0
# A Unix socket's whole path must fit in about 100 bytes.
_LONGEST_TEMPORARY_FOLDER = 70


def _embedded(name: str) -> str:
    """A file of the mpich wheel, whatever other MPI this machine has."""
    with contextlib.suppress(metadata.PackageNotFoundError):
        for file in metadata.files("mpich") or []:
            if file.name == name:
                return str(file.locate())
    raise InputError(f"a local cluster needs the embedded MPI. {extras.install_line('mpich')}")


class _Processes:
    """`mpiexec` and all that runs below it."""

    def __init__(self, ranks: int, address: str, write: Write) -> None:
        environment = {**launcher_env.ONE_THREAD, **launcher_env.without_launcher(os.environ)}
        environment |= {"MPI4PY_LIBMPI": _embedded(_LIBRARY), "PYTHONUNBUFFERED": "1"}
        environment["UCX_TLS"] = "self,sm"  # One machine needs no network port.
        environment.pop("MPI4PY_MPIABI", None)
        # Inside a batch job, mpiexec would otherwise spread the ranks over the allocation.
        command = [_embedded("mpiexec"), "-launcher", "fork", "-rmk", "user", "-n", str(ranks)]
        self.launcher = subprocess.Popen(
            [*command, *imports.command("paramserver.launch.local_main", address)],
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            start_new_session=True,  # Ctrl-C reaches the caller alone, which passes it on.
        )
        self._root = psutil.Process(self.launcher.pid)
        self._seen: set[psutil.Process] = set()
        self._readers = [
            threading.Thread(target=_forward, args=(pipe, name, write), daemon=True)
            for pipe, name in ((self.launcher.stdout, "stdout"), (self.launcher.stderr, "stderr"))
        ]
        for reader in self._readers:
            reader.start()
        self.line: client_socket.ClientSocket | None = None

    def look(self) -> None:
        """Notes who is running, since a process whose parent has died can no longer be found."""
        with contextlib.suppress(psutil.Error):
            self._seen = {p for p in self._seen if p.is_running()} | set(self._root.children(True))

    def end(self, seconds: float = _EXIT_SECONDS) -> None:
        """Closing the socket asks rank 0 to end. Whatever is left after `seconds` is killed."""
        self.look()
        if self.line is not None:
            self.line.close()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.launcher.wait(seconds)
        for process in (self._root, *self._seen):
            with contextlib.suppress(psutil.Error):
                process.kill()
        self.launcher.wait()
        for reader in self._readers:
            reader.join(1)


def _forward(pipe: IO[bytes], stream: str, write: Write) -> None:
    with pipe:
        for text in pipe:
            write(text.decode(errors="replace").removesuffix("\n"), getattr(sys, stream))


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

    def run(self, request: Request, client: Client) -> Trained | Score | Checked:
        try:
            if self._processes is None or self._processes.launcher.poll() is not None:
                self.close()
                self._start()
            result = self._exchange(request, client)
        except EOFError:
            self.close(1)
            raise RunError(_crash_message(request)) from None
        except BaseException:
            self.close(0)
            raise
        if isinstance(result, client_socket.Failed):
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
                while processes.line is None:
                    if processes.launcher.poll() is not None:
                        self.close()
                        raise RunError("the local cluster did not start. Its output is above.")
                    with contextlib.suppress(TimeoutError):
                        processes.line = client_socket.ClientSocket(listener.accept()[0])
                    if processes.line is None and signals.received() > 1:
                        raise Stopped("Stopped by a signal before the job began.")
        finally:
            shutil.rmtree(folder)

    def _exchange(
        self, request: Request, client: Client
    ) -> Trained | Score | Checked | client_socket.Failed:
        assert self._processes is not None and self._processes.line is not None
        to_rank = self._processes.line
        to_rank.send(request)
        listening = isinstance(request, TrainRequest) and request.listening
        batch: list[events.Event] = []
        asked_to_stop = stuck = False
        while True:
            if signals.received() > 1:
                raise Stopped("Killed by a second signal. The run keeps its last whole checkpoint.")
            if signals.received() and not asked_to_stop:
                asked_to_stop = True
                to_rank.send(client_socket.Interrupt())
            match message := to_rank.receive(0.05):
                case Notice() | Began():
                    self._processes.look()
                    client.tell(message)
                case events.Event():
                    batch.append(message)
                case client_socket.Deliver():
                    _deliver(batch, client, to_rank, listening)
                    batch = []
                case client_socket.Stuck():
                    stuck = True
                case Trained() | Score() | Checked() | client_socket.Failed():
                    if stuck:
                        self.close(0)
                    return message
                case None if self._processes.launcher.poll() is not None:
                    raise EOFError


class _RemoteControls:
    def __init__(self, to_rank: client_socket.ClientSocket) -> None:
        self._line = to_rank

    def _order(self, method: str, *arguments: Any) -> None:
        self._line.send(client_socket.ControlCall(method, list(arguments)))

    def stop(self) -> None:
        self._order("stop")

    def log(self, numbers: dict[str, float]) -> None:
        self._order("log", numbers)

    def call_envs(self, method: str, arguments: bytes) -> None:
        self._order("call_envs", method, arguments)

    def policy_file(self) -> bytes:
        self._order("policy_file")
        if not isinstance(answer := self._line.receive(), client_socket.PolicyFile):
            raise RunError(getattr(answer, "text", "the run has ended"))
        return answer.data


def _deliver(
    batch: list[events.Event], client: Client, to_rank: client_socket.ClientSocket, listening: bool
) -> None:
    try:
        client.deliver(batch, _RemoteControls(to_rank))
    except RunError as error:
        to_rank.send(client_socket.Seen(str(error)))
    else:
        if listening:
            to_rank.send(client_socket.Seen())


def _crash_message(request: Request) -> str:
    text = (
        "a rank crashed without reporting an error, so the job ended; MPI's report is above. If a "
        "simulator crashed, isolate_envs contains that. If memory ran out, use fewer explorers"
    )
    if not isinstance(request, TrainRequest):
        return f"{text}."
    return f"{text} or a smaller buffer_size. --resume goes on from the last checkpoint."
