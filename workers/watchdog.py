"""Watches an explorer from its pulse thread, for the times when the explorer itself is stuck."""

import os
import signal
import socket
import sys
import threading
import traceback

from paramserver.core import signals
from paramserver.core.messages import Failure, Heartbeat, Note, Stop
from paramserver.core.pulse import Pulse
from paramserver.core.transport import Channel
from workers.envs import Surroundings

_WARN_SECONDS = 10.0
# How long an env's call may hold up a job that is ending.
_PATIENCE = 0.5


class Abandoned(BaseException):
    """Raised inside an env's call when the job has ended without it."""


class Watchdog:
    def __init__(self, channel: Channel, around: Surroundings) -> None:
        self._channel, self._around, self._job = channel, around, around.job
        self._thread = threading.get_ident()
        self._interruptible = threading.current_thread() is threading.main_thread()
        self._busy: object = None
        self._stuck = 0.0
        self._warned = self._failed = self._signalled = False
        self._host = socket.gethostname()
        if self._interruptible:
            signals.forget()
            signal.signal(signal.SIGUSR2, self._abandon)
        # Rank 0 gives up first, so that it is the one to report a cut link.
        self._limit = 2 * self._job.silence_limit
        self._pulse: Pulse | None = None
        self._pulse = Pulse(channel, [0], self._limit, Heartbeat(self._host), self._tick)

    def stop(self) -> None:
        assert self._pulse is not None
        self._pulse.stop()

    def _abandon(self, *_: object) -> None:
        if self._around.busy is not None:
            raise Abandoned

    def _tick(self, seconds: float) -> None:
        if self._pulse is not None and self._pulse.silent and self._interruptible:
            print(
                f"error: rank {self._channel.rank} on {self._host} has heard nothing from rank 0 "
                f"for {self._limit:.0f} s, and ends.",
                file=sys.stderr,
                flush=True,
            )
            os._exit(1)
        if self._interruptible and signals.received() and not self._signalled:
            self._signalled = True
            self._channel.send(0, Heartbeat(self._host, signalled=True))

        busy = self._around.busy
        self._stuck = self._stuck + seconds if busy is self._busy else 0.0
        self._busy = busy
        if busy is not None:
            self._judge(f"{busy[0].name} has not returned from {busy[1]}")

    def _judge(self, what: str) -> None:
        timeout = self._job.env_timeout
        if self._stuck >= _PATIENCE and self._interruptible and self._channel.holds(Stop):
            self._stuck = 0.0
            signal.pthread_kill(self._thread, signal.SIGUSR2)
        elif timeout and self._stuck >= timeout and not self._job.isolate and not self._failed:
            self._failed = True
            stack = "".join(traceback.format_stack(sys._current_frames()[self._thread])[-6:])
            text = f"{what} within env_timeout ({timeout:g} s). It is here:\n{stack}"
            fix = "Raise env_timeout, or restart such envs with isolate_envs and max_env_restarts."
            self._channel.send(0, Failure(text + fix))
        elif self._stuck >= min(_WARN_SECONDS, timeout / 2 or _WARN_SECONDS) and not self._warned:
            self._warned = True
            limit = f"env_timeout is {timeout:g} s" if timeout else "env_timeout is off"
            self._channel.send(0, Note(f"{what} for {self._stuck:.0f} s; {limit}."))
