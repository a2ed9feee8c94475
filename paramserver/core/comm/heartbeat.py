"""Heartbeats from a thread of their own, so that they go out whatever an env or XLA is doing."""

import threading
import time
from collections.abc import Callable, Iterable

from paramserver.core.comm.messages import Heartbeat
from paramserver.core.comm.transport import Channel

# It wakes sooner during a transfer, which may need it to move along.
_TICK, _BUSY_TICK = 0.25, 0.1
# Time in which this process was itself suspended must not count against anyone.
_LONGEST_TICK = 1.0


class HeartbeatThread:
    """Sends heartbeats to `peers`, and finds those that stay silent for `limit` seconds."""

    def __init__(self, channel: Channel, peers: Iterable[int], limit: float, host: str) -> None:
        self.seconds = 0.0
        self.error: Exception | None = None
        self._channel, self._limit, self._beat = channel, limit, Heartbeat(host)
        # The thread calls it with the seconds since its last call.
        self.on_tick: Callable[[float], None] = lambda seconds: None
        self._heard = dict.fromkeys(peers, 0.0)
        self.silent: list[int] = []
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, name="heartbeat", daemon=True)
        self._send()
        self._thread.start()

    def stop(self) -> None:
        self._stopping.set()
        self._thread.join()

    def _send(self) -> None:
        self._due = self.seconds + min(self._limit / 10, 10)
        for peer in self._heard:
            self._channel.send(peer, self._beat)

    def _run(self) -> None:
        before = time.monotonic()
        while not self._stopping.wait(_BUSY_TICK if self._channel.busy else _TICK):
            now = time.monotonic()
            passed, before = min(now - before, _LONGEST_TICK), now
            self.seconds += passed
            try:
                self._heard.update(dict.fromkeys(self._channel.listen(), self.seconds))
                if self.seconds >= self._due:
                    self._send()
            except Exception as error:
                self.error = self.error or error
            quiet = {peer: self.seconds - heard for peer, heard in self._heard.items()}
            if max(quiet.values()) > self._limit:
                # Ranks behind one cut link fall silent together, give or take a heartbeat.
                self.silent = [peer for peer, span in quiet.items() if span > self._limit * 0.7]
            self.on_tick(passed)
