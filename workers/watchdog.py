"""Watches an explorer from its heartbeat thread, which runs even while an env is stuck."""

import signal
import sys
import threading
import traceback

from paramserver.core.comm.job_session import JobEnded, JobSession
from paramserver.core.comm.messages import Failure, Note, Stop
from workers.envs.supervised import EnvContext

_WARN_SECONDS = 10.0
# How long an env's call may hold up a job that is ending.
_PATIENCE = 0.5
# How long all of an explorer's envs together may take to close. Rank 0 waits a little longer.
_CLOSING_SECONDS = 25.0


class Watchdog:
    def __init__(self, session: JobSession, context: EnvContext) -> None:
        self._session, self._context, self._job = session, context, session.job
        self._thread = threading.get_ident()
        self._busy: object = None
        self._stuck = self._closing_for = 0.0
        self.closing = False
        self._warned = self._failed = False
        if session.owns_process:
            signal.signal(signal.SIGUSR2, self._abandon)

    def _abandon(self, *_: object) -> None:
        ending = self.closing or self._session.channel.holds(Stop)
        if ending and self._context.busy is not None and self._context.busy is self._busy:
            raise JobEnded

    def tick(self, seconds: float) -> None:
        busy = self._context.busy
        self._stuck = self._stuck + seconds if busy is self._busy else 0.0
        self._busy = busy
        self._closing_for += seconds * self.closing
        if busy is not None and self.closing:
            out_of_time = self._closing_for >= _CLOSING_SECONDS and self._stuck >= _PATIENCE
            too_slow = out_of_time or 0 < self._job.env_timeout <= self._stuck
            if too_slow and self._session.owns_process:
                signal.pthread_kill(self._thread, signal.SIGUSR2)
        elif busy is not None:
            self._check(f"{busy[0].name} has not returned from {busy[1]}", busy[0].call_limit)

    def _check(self, what: str, call_limit: float) -> None:
        timeout = self._job.env_timeout
        self._context.ending |= self._session.channel.holds(Stop)
        if self._stuck >= _PATIENCE and self._context.ending and self._session.owns_process:
            self._stuck = 0.0
            signal.pthread_kill(self._thread, signal.SIGUSR2)
        elif self._stuck >= call_limit and not self._job.isolate and not self._failed:
            self._failed = True
            stack = "".join(traceback.format_stack(sys._current_frames()[self._thread])[-6:])
            text = f"{what} within env_timeout ({timeout:g} s). It is here:\n{stack}"
            fix = "Raise env_timeout, or restart such envs with isolate_envs and max_env_restarts."
            self._session.send(Failure(text + fix))
        elif self._stuck >= min(_WARN_SECONDS, timeout / 2 or _WARN_SECONDS) and not self._warned:
            self._warned = True
            limit = f"env_timeout is {timeout:g} s" if timeout else "env_timeout is off"
            self._session.send(Note(f"{what} for {self._stuck:.0f} s; {limit}."))
