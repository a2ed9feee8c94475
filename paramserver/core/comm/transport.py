"""Messages between ranks. Nothing here blocks, and any thread may call it."""

import socket
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any, Protocol

from paramserver.core import VERSION
from paramserver.core.comm import messages
from paramserver.core.errors import RunError
from paramserver.core.formats.codec import DecodeError


class Link(Protocol):
    """Carries bytes, in order between any two ranks."""

    rank: int
    size: int

    @property
    def busy(self) -> bool:
        """Whether a transfer is under way, which needs frequent calls of `receive`."""

    def send(self, rank: int, data: bytes) -> None: ...

    def receive(self) -> list[tuple[int, bytes | bytearray]]: ...


class MemoryLink:
    """A link between threads, for a world of one rank."""

    busy = False

    def __init__(self, rank: int, boxes: list[deque[tuple[int, bytes | bytearray]]]) -> None:
        self.rank, self.size, self._boxes = rank, len(boxes), boxes

    def send(self, rank: int, data: bytes) -> None:
        self._boxes[rank].append((self.rank, data))

    def receive(self) -> list[tuple[int, bytes | bytearray]]:
        box = self._boxes[self.rank]
        return [box.popleft() for _ in range(len(box))]


class Channel:
    """Typed messages over a link. Those of an earlier job are dropped."""

    def __init__(self, link: Link) -> None:
        self.rank, self.size = link.rank, link.size
        self.job = 0
        self._link = link
        self._lock = threading.Lock()
        self._inbox: list[tuple[int, Any]] = []
        self._heard: set[int] = set()
        self._active = time.monotonic()

    def send(self, rank: int, message: object) -> None:
        data = messages.WIRE.pack(self.job, message)
        with self._lock:
            self._link.send(rank, data)
        if not isinstance(message, messages.Heartbeat):
            self._active = time.monotonic()

    def receive(self) -> list[tuple[int, Any]]:
        """Every message that has arrived, with its sender."""
        with self._lock:
            self._pump()
            arrived, self._inbox = self._inbox, []
        return arrived

    def listen(self) -> set[int]:
        """Moves transfers along, and returns the ranks heard from since the last call."""
        with self._lock:
            self._pump()
            heard, self._heard = self._heard, set()
        return heard

    @property
    def busy(self) -> bool:
        return self._link.busy

    def holds(self, kind: type) -> bool:
        return any(isinstance(message, kind) for _, message in self._inbox)

    def rest(self, wait: Callable[[float], object] = time.sleep, urgent: bool = True) -> None:
        """Sleeps for an eighth of the time since the last message, and for 20 ms at most.

        It is `urgent` if another rank may be waiting for an answer.
        """
        quiet = time.monotonic() - self._active
        wait(min(max(quiet / 8, 1e-4 if urgent else 1e-2), 1e-3 if self.busy else 2e-2))

    def _pump(self) -> None:
        for rank, data in self._link.receive():
            try:
                job, message = messages.WIRE.unpack(data)
            except DecodeError as error:
                raise RunError(
                    f"rank {rank} sent a message that cannot be read: {error}. Rank {self.rank} on "
                    f"{socket.gethostname()} has paramserver {VERSION}: install one version on "
                    "every host."
                ) from None
            self._heard.add(rank)
            if isinstance(message, messages.Job):
                self.job = job
            if job == self.job or isinstance(message, messages.BETWEEN_JOBS):
                self._inbox.append((rank, message))
            if not isinstance(message, messages.Heartbeat):
                self._active = time.monotonic()
