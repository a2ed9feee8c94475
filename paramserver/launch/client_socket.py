"""The private socket between a Python caller and rank 0 of its local cluster."""

from dataclasses import dataclass
from multiprocessing.connection import Connection
from socket import socket
from typing import Any

from paramserver.core import events
from paramserver.core.comm.client_protocol import (
    Began,
    Checked,
    CheckRequest,
    Notice,
    ScoreRequest,
    Trained,
    TrainRequest,
)
from paramserver.core.comm.messages import MessageCodec
from paramserver.core.errors import Error, InputError, RunError, Stopped
from paramserver.core.score import Score


@dataclass(frozen=True)
class Deliver:
    """Ends a batch of events. A caller with a callback answers with orders, and then `Seen`."""


@dataclass(frozen=True)
class ControlCall:
    """A call of a method of `Controls`."""

    method: str
    arguments: list[Any]


@dataclass(frozen=True)
class PolicyFile:
    data: bytes


@dataclass(frozen=True)
class Seen:
    error: str | None = None


@dataclass(frozen=True)
class Interrupt:
    pass


@dataclass(frozen=True)
class Stuck:
    """Comes before the result if some rank did not finish the job. The cluster must then go."""


@dataclass(frozen=True)
class Failed:
    exit_status: int
    text: str

    def error(self) -> Error:
        kinds = {kind.exit_status: kind for kind in (InputError, RunError, Stopped)}
        return kinds[self.exit_status](self.text)


_CODEC = MessageCodec(
    *(TrainRequest, ScoreRequest, CheckRequest, Interrupt, ControlCall, Seen),
    *(Notice, Began, events.Progress, events.Episode, events.Evaluation, Deliver, PolicyFile),
    *(Stuck, Trained, Score, Checked, Failed),
)


class ClientSocket:
    """Both directions raise EOFError once the other end has gone."""

    def __init__(self, connected: socket) -> None:
        connected.setblocking(True)
        self._connection = Connection(connected.detach())

    def send(self, message: object) -> None:
        try:
            self._connection.send_bytes(_CODEC.pack(0, message))
        except ConnectionError:
            raise EOFError from None

    def receive(self, seconds: float | None = None) -> Any:
        """None if nothing came in time."""
        try:
            if seconds is None or self._connection.poll(seconds):
                return _CODEC.unpack(self._connection.recv_bytes())[1]
        except OSError:
            raise EOFError from None
        return None

    def close(self) -> None:
        self._connection.close()
