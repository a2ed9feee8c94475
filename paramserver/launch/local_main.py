"""The program of a local cluster's ranks. Rank 0 takes its jobs from the caller's socket."""

import contextlib
import faulthandler
import gc
import socket
import sys
import time
from typing import NoReturn

from paramserver.core.comm.client_protocol import Began, Controls, Notice, TrainRequest
from paramserver.core.errors import Error, RunError
from paramserver.core.events import Event
from paramserver.core.system import signals
from paramserver.launch import client_socket as wire
from paramserver.launch import rank

_POLL_SECONDS = 0.02


class _RemoteClient:
    def __init__(self, to_client: wire.ClientSocket, listening: bool) -> None:
        self._socket, self._listening = to_client, listening
        self._stop = False
        self._polled = 0.0

    def tell(self, news: Notice | Began) -> None:
        with contextlib.suppress(EOFError):
            self._socket.send(news)

    def deliver(self, events: list[Event], controls: Controls) -> None:
        try:
            for message in (*events, wire.Deliver()):
                self._socket.send(message)
            while self._listening and not isinstance(answer := self._socket.receive(), wire.Seen):
                if isinstance(answer, wire.Interrupt):
                    self._stop = True
                elif (data := controls(answer.method, *answer.arguments)) is not None:
                    self._socket.send(wire.PolicyFile(data))
        except EOFError:
            self._stop = True
        else:
            if self._listening and answer.error is not None:
                raise RunError(answer.error)

    def wants_stop(self) -> bool:
        if not self._stop and time.monotonic() >= self._polled + _POLL_SECONDS:
            self._polled = time.monotonic()
            try:
                self._stop = isinstance(self._socket.receive(0), wire.Interrupt)
            except EOFError:
                self._stop = True
        return self._stop or signals.received() > 0


def main() -> NoReturn:
    faulthandler.enable()
    with signals.catching():
        here = rank.enter()
        assert here is not None
        # JAX makes objects by the hundred thousand, which the default would scan again and again.
        gc.set_threshold(50_000)
        with contextlib.suppress(EOFError, OSError), socket.socket(socket.AF_UNIX) as connection:
            connection.connect(sys.argv[-1])
            _take_jobs(here, wire.ClientSocket(connection))
        rank.exit_now(0)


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
            result = wire.Failed(error.exit_status, str(error))
        if here.stuck:
            to_client.send(wire.Stuck())
        to_client.send(result)
