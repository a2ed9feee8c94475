"""The private socket between a Python caller and rank 0 of its local cluster."""

import select
from multiprocessing.connection import Connection
from socket import socket
from typing import Any

from paramserver.core.comm.client_protocol import Response
from paramserver.core.comm.messages import Message, MessageCodec
from paramserver.core.errors import Error, Stopped, kind_of, of_kind
from paramserver.core.events import Episode, Evaluation, Progress
from paramserver.core.score import Score

# How long rank 0 gets to write its last checkpoint, once it must stop.
STOP_SECONDS = 90.0


class Deliver(Message):
    """Ends a batch of events. A caller with a callback answers with its calls, and then `Seen`."""


class ControlCall(Message):
    """A call of a method of the learner's `RunControls`."""

    method: str
    arguments: list[Any]


class PolicyFile(Message):
    data: bytes


class Seen(Message):
    error: str | None = None


class Interrupt(Message):
    signal: str


class Stuck(Message):
    """Comes before the result if some rank did not finish the job. The cluster must then go."""


class Failed(Message):
    kind: str
    text: str
    stop_reason: str | None = None

    @classmethod
    def of(cls, error: Error) -> "Failed":
        if isinstance(error, Stopped):
            return cls(Stopped.__name__, str(error), error.reason)
        return cls(kind_of(error), str(error))

    def error(self) -> Error:
        if self.kind == Stopped.__name__:
            return Stopped(self.text, self.stop_reason)
        return of_kind(self.kind, self.text)


Outcome = Response | Failed
CODEC = MessageCodec(*Message.__subclasses__(), Progress, Episode, Evaluation, Score)


class ClientSocket:
    """Both directions raise EOFError once the other end has gone."""

    def __init__(self, connected: socket) -> None:
        connected.setblocking(True)
        self._connection = Connection(connected.detach())

    def send(self, message: object) -> None:
        try:
            self._connection.send_bytes(CODEC.pack(0, message))
        except ConnectionError:
            raise EOFError from None

    def receive(self, seconds: float | None = None) -> Any:
        """None if nothing came in time."""
        try:
            if seconds is None or self._connection.poll(seconds):
                return CODEC.unpack(self._connection.recv_bytes())[1]
        except OSError:
            raise EOFError from None
        return None

    def wait_until_closed(self) -> None:
        """It reads nothing, so another thread may call it."""
        watched = select.poll()
        watched.register(self._connection, 0)  # A hang-up is always reported.
        watched.poll()

    def close(self) -> None:
        self._connection.close()
