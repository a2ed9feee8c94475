"""One job on any rank but 0: its loop, its heartbeats, and the report of a failure."""

import socket
import sys
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable
from typing import Any

from paramserver.core.comm import messages as m
from paramserver.core.comm.heartbeat import HeartbeatThread
from paramserver.core.comm.transport import Channel
from paramserver.core.errors import Error, RunError, abort, kind_of
from paramserver.core.system import launcher_env, signals

_POLL_SECONDS = 1e-3


class JobEnded(BaseException):
    """Rank 0 has ended the job."""


class Role:
    """What a rank does in a job."""

    def __init__(self, session: "JobSession") -> None:
        self.session = session

    def start(self) -> None:
        """What it does before the first message."""

    def handle(self, message: Any) -> None:
        raise NotImplementedError

    def work(self) -> bool:
        """One short piece of work, between messages. False if there was nothing to do."""
        return False

    def close(self) -> None:
        pass


class JobSession:
    def __init__(self, channel: Channel, job: m.Job, early: list[Any]) -> None:
        self.channel, self.job = channel, job
        self.inbox: deque[Any] = deque(early)
        # The heartbeat thread calls it with the seconds since its last call.
        self.watch: Callable[[float], None] = lambda seconds: None
        # False for the explorer thread of a world of one rank.
        self.owns_process = threading.current_thread() is threading.main_thread()
        # The time between two looks for messages while it works, unless a transfer is under way.
        self.poll_seconds = _POLL_SECONDS
        self._polled = 0.0
        self._signalled = False
        self._host = socket.gethostname()
        if self.owns_process:
            signals.forget()
        # Rank 0 gives up first, so that it is the one to report a cut link.
        self._limit = 2 * job.silence_limit
        self._heartbeat = HeartbeatThread(channel, [0], self._limit, self._host)
        self._heartbeat.on_tick = self._tick

    def send(self, message: object) -> None:
        self.channel.send(0, message)

    def poll(self) -> None:
        """Adds new messages to `inbox`. It is cheap enough to call at every step."""
        now = time.monotonic()
        if now - self._polled >= (_POLL_SECONDS if self.channel.busy else self.poll_seconds):
            self._polled = now
            self.inbox.extend(message for _, message in self.channel.receive())
            if self._stopped:
                raise JobEnded

    def rest(self, wait: Callable[[float], object] = time.sleep) -> None:
        self.channel.rest(wait)
        self._polled = 0.0

    @property
    def _stopped(self) -> bool:
        return any(isinstance(message, m.Stop) for message in self.inbox)

    def run(self, choose_role: Callable[["JobSession"], Role]) -> None:
        role = None
        try:
            self.job.enter(self.channel.rank)
            role = choose_role(self)
            role.start()
            while True:
                self.poll()
                if self.inbox:
                    role.handle(self.inbox.popleft())
                elif not role.work():
                    self.rest()
        except JobEnded:
            pass
        except Error as error:
            self.send(m.Failure(str(error), kind_of(error)))
        except BaseException:
            self.send(m.Failure(traceback.format_exc().rstrip()))
        while not self._stopped:
            self.inbox = deque(message for _, message in self.channel.receive())
            self.rest()
        if role is not None:
            role.close()
        self._heartbeat.stop()
        sys.stdout.flush()
        self.send(m.Bye())

    def _tick(self, seconds: float) -> None:
        if self._heartbeat.silent and self.owns_process:
            abort_for_silence(self.channel.rank, self._limit)
        if self.owns_process and signals.received() and not self._signalled:
            self._signalled = True
            self.send(m.Heartbeat(self._host, signals.latest()))
        self.watch(seconds)


def abort_for_silence(rank: int, seconds: float) -> None:
    abort(
        f"rank {rank} on {socket.gethostname()} has heard nothing from rank 0 for {seconds:.0f} s, "
        "and ends. Check rank 0's host and the link to it.",
        RunError.exit_status,
    )


def serve(
    channel: Channel,
    choose_role: Callable[[JobSession], Role],
    join: Callable[[m.Group], None] | None = None,
) -> None:
    """Does rank 0's jobs, each in the role that `choose_role` gives, until rank 0 shuts down."""
    while True:
        arrived = [message for _, message in channel.receive()]
        for i, message in enumerate(arrived):
            if isinstance(message, m.Shutdown):
                return
            if isinstance(message, m.Group) and join is not None:
                join(message)
            if isinstance(message, m.Job):
                with launcher_env.for_job(message.environ):
                    JobSession(channel, message, arrived[i + 1 :]).run(choose_role)
                break
        channel.rest()
