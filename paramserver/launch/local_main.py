"""The program of a local cluster's ranks. Rank 0 takes its jobs from the caller's socket."""

import contextlib
import faulthandler
import gc
import os
import socket
import sys
import threading
import time
from typing import NoReturn

from paramserver.core.comm.client_protocol import Controls, News, TrainRequest
from paramserver.core.errors import Error, RunError
from paramserver.core.events import Event
from paramserver.core.system import signals
from paramserver.launch import client_socket as wire
from paramserver.launch import rank

_POLL_SECONDS = 0.02
_CALLER_GONE = "caller_gone"


class _RemoteClient:
    def __init__(self, to_client: wire.ClientSocket, listening: bool) -> None:
        self._socket, self._listening = to_client, listening
        self._stop: str | None = None
        self._polled = 0.0

    def tell(self, news: News) -> None:
        with contextlib.suppress(EOFError):
            self._socket.send(news)

    def deliver(self, events: list[Event], controls: Controls) -> None:
        try:
            for message in (*events, wire.Deliver()):
                self._socket.send(message)
            while self._listening and not isinstance(answer := self._socket.receive(), wire.Seen):
                if isinstance(answer, wire.Interrupt):
                    self._stop = answer.signal
                elif (data := controls(answer.method, *answer.arguments)) is not None:
                    self._socket.send(wire.PolicyFile(data))
        except EOFError:
            self._stop = _CALLER_GONE
        else:
            if self._listening and answer.error is not None:
                raise RunError(answer.error)

    def stop_reason(self) -> str | None:
        if not self._stop and time.monotonic() >= self._polled + _POLL_SECONDS:
            self._polled = time.monotonic()
            try:
                if isinstance(message := self._socket.receive(0), wire.Interrupt):
                    self._stop = message.signal
            except EOFError:
                self._stop = _CALLER_GONE
        return self._stop or signals.latest()


def main() -> NoReturn:
    faulthandler.enable()
    with signals.catching():
        here = rank.enter()
        assert here is not None
        # JAX makes objects by the hundred thousand, which the default would scan again and again.
        gc.set_threshold(50_000)
        with contextlib.suppress(EOFError, OSError), socket.socket(socket.AF_UNIX) as connection:
            connection.connect(sys.argv[-1])
            to_client = wire.ClientSocket(connection)
            threading.Thread(target=_end_with, args=(to_client,), daemon=True).start()
            _take_jobs(here, to_client)
        rank.exit_now(0)


def _end_with(to_client: wire.ClientSocket) -> None:
    """However stuck the job is, the ranks do not outlive their caller for long."""
    to_client.wait_until_closed()
    time.sleep(wire.STOP_SECONDS)
    os._exit(1)


def _take_jobs(here: rank.Rank, to_client: wire.ClientSocket) -> None:
    while True:
        request = to_client.receive()
        if isinstance(request, wire.Interrupt | wire.ControlCall | wire.Seen):
            continue  # It came too late for its job.
        signals.forget()
        client = _RemoteClient(to_client, isinstance(request, TrainRequest) and request.listening)
        try:
            result: object = here.run(request, client)
        except Error as error:
            result = wire.Failed(error.exit_status, str(error), getattr(error, "reason", None))
        if here.stuck:
            to_client.send(wire.Stuck())
        to_client.send(result)
