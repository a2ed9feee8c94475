"""A job whose client is in another process: a local cluster's caller, or a group's rank 0."""

import contextlib
import math
import time
from collections.abc import Callable
from typing import Any, Protocol

from paramserver.core import events
from paramserver.core.comm import client_protocol as protocol
from paramserver.core.comm.client_protocol import Controls, News, TrainRequest
from paramserver.core.errors import Error, RunError, Stopped
from paramserver.core.events import Event
from paramserver.core.system import signals
from paramserver.launch import client_socket as wire
from paramserver.launch.job_runner import JobRunner

_POLL_SECONDS = 0.02
CALLER_GONE, RANK_LOST = "caller_gone", "rank_lost"
# Gives the signal that this process has had, if any, as the reason for a stop.
OwnReason = Callable[[], str | None]


class Connection(Protocol):
    """Both methods raise EOFError once the other end has gone."""

    def send(self, message: object) -> None: ...

    def receive(self, seconds: float | None = None) -> Any:
        """None if nothing came in time."""


def submit(
    to_rank: Connection,
    request: protocol.Request,
    client: protocol.Client,
    watch: Callable[[Any], None] = lambda message: None,
) -> tuple[wire.Outcome, bool]:
    """The client's side. It also returns whether a rank is stuck. `watch` sees all that comes."""
    to_rank.send(request)
    listening = isinstance(request, TrainRequest) and request.listening
    batch: list[events.Event] = []
    deadline, stuck = math.inf, False
    while True:
        if (reason := client.stop_reason()) is not None:
            if signals.received() > 1 or time.monotonic() > deadline:
                why = "by a second signal" if signals.received() > 1 else "for not stopping"
                raise Stopped(f"Killed {why}. The run keeps its last checkpoint.", reason)
            if deadline == math.inf:
                deadline = time.monotonic() + wire.STOP_SECONDS
                to_rank.send(wire.Interrupt(reason))
        watch(message := to_rank.receive(0.05))
        match message:
            case protocol.Notice() | protocol.Claimed() | protocol.Began():
                client.tell(message)
            case events.Event():
                batch.append(message)
            case wire.Deliver():
                _deliver(batch, client, to_rank, listening)
                batch = []
            case wire.Stuck():
                stuck = True
            case _ if isinstance(message, wire.Outcome):
                return message, stuck


def _deliver(
    batch: list[events.Event], client: protocol.Client, to_rank: Connection, listening: bool
) -> None:
    def controls(method: str, *arguments: Any) -> bytes | None:
        to_rank.send(wire.ControlCall(method, list(arguments)))
        if method != "policy_file":
            return None
        if not isinstance(answer := to_rank.receive(), wire.PolicyFile):
            raise RunError(getattr(answer, "text", "the run has ended"))
        return answer.data

    try:
        client.deliver(batch, controls)
        if listening:
            to_rank.send(wire.Seen())
    except RunError as error:
        to_rank.send(wire.Seen(str(error)))


def take_jobs(here: JobRunner, to_client: Connection, own: OwnReason = signals.latest) -> None:
    """The side of the rank. It ends with EOFError."""
    while True:
        request = to_client.receive()
        if isinstance(request, wire.Interrupt | wire.ControlCall | wire.Seen):
            continue  # It came too late for its job.
        signals.forget()
        listening = isinstance(request, TrainRequest) and request.listening
        client = _RemoteClient(to_client, listening, own)
        try:
            result: object = here.run(request, client)
        except Error as error:
            result = wire.Failed.of(error)
        if here.stuck:
            to_client.send(wire.Stuck())
        to_client.send(result)


class _RemoteClient:
    def __init__(self, to_client: Connection, listening: bool, own: OwnReason) -> None:
        self._to_client, self._listening, self._own = to_client, listening, own
        self._stop: str | None = None
        self._polled = 0.0

    def tell(self, news: News) -> None:
        with contextlib.suppress(EOFError):
            self._to_client.send(news)

    def deliver(self, events: list[Event], controls: Controls) -> None:
        try:
            for message in (*events, wire.Deliver()):
                self._to_client.send(message)
            while self._listening and not isinstance(
                answer := self._to_client.receive(), wire.Seen
            ):
                if isinstance(answer, wire.Interrupt):
                    self._stop = answer.signal
                elif (data := controls(answer.method, *answer.arguments)) is not None:
                    self._to_client.send(wire.PolicyFile(data))
        except EOFError:
            self._stop = CALLER_GONE
        else:
            if self._listening and answer.error is not None:
                raise RunError(answer.error)

    def stop_reason(self) -> str | None:
        if not self._stop and time.monotonic() >= self._polled + _POLL_SECONDS:
            self._polled = time.monotonic()
            try:
                if isinstance(message := self._to_client.receive(0), wire.Interrupt):
                    self._stop = message.signal
            except EOFError:
                self._stop = CALLER_GONE
        self._stop = self._stop or self._own()
        return self._stop
