"""Rank 0's view of the explorers during one job. Their failures surface here, as exceptions."""

import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from paramserver.core import messages as m
from paramserver.core.caller import Caller, Notice
from paramserver.core.errors import InputError, RunError, Stopped
from paramserver.core.pulse import Pulse
from paramserver.core.transport import Channel

T = TypeVar("T")

_JOIN_SECONDS = 30.0
# How long explorers get to close their envs, after a job that ended well and after any other.
_PATIENT, _HURRIED = 30.0, 2.0
RIGHT_FORM = (
    "Call paramserver.train(...) on every rank, and not under `if rank == 0`. "
    "What follows the call then runs on rank 0 alone."
)


class Crew:
    """Explorer number i is rank i + 1."""

    def __init__(self, channel: Channel, caller: Caller) -> None:
        self.size = channel.size - 1
        self.hosts: dict[int, str] = {}
        self.restarts = 0
        self.working: set[int] = set()
        self._channel, self._caller = channel, caller
        self._pulse: Pulse | None = None
        self._signalled = False
        self._dismissed: float | None = None

    def hire(self, job: m.Job) -> None:
        self._channel.job += 1
        self._limit = job.silence_limit
        self.working = set(range(self.size))
        for explorer in range(self.size):
            self.send(explorer, job)
        self._pulse = Pulse(self._channel, range(1, self.size + 1), self._limit, m.Heartbeat())

    def send(self, explorer: int, message: object) -> None:
        self._channel.send(explorer + 1, message)

    def rest(self, wait: Callable[[float], object] = time.sleep) -> None:
        self._channel.rest(wait)

    @property
    def interrupted(self) -> bool:
        return self._signalled or self._caller.wants_stop()

    def name(self, explorer: int) -> str:
        host = self.hosts.get(explorer)
        return f"rank {explorer + 1}" + (f" on {host}" if host else "")

    def receive(self) -> Iterator[tuple[int, Any]]:
        for rank, message in self._channel.receive():
            explorer = rank - 1
            if isinstance(message, m.Failure):
                if message.bad_input:
                    raise InputError(message.text)
                raise RunError(f"{self.name(explorer)}: {message.text}")
            if isinstance(message, m.Absent):
                raise InputError(f"rank {rank} ended without joining the job. {RIGHT_FORM}")
            if not self._noted(explorer, message):
                yield explorer, message
        self._check_pulse()

    def _noted(self, explorer: int, message: object) -> bool:
        if isinstance(message, m.Heartbeat):
            self.hosts[explorer] = message.host
            self._signalled |= message.signalled
        elif isinstance(message, m.Note):
            self.restarts += message.restart
            self._caller.tell(Notice(f"{self.name(explorer)}: {message.text}"))
        return isinstance(message, m.Heartbeat | m.Note)

    def _check_pulse(self) -> None:
        assert self._pulse is not None
        if self._pulse.error is not None:
            raise RunError(f"MPI failed on rank 0: {self._pulse.error}")
        if len(self.hosts) < self.size and self._pulse.seconds > _JOIN_SECONDS:
            absent = ", ".join(str(e + 1) for e in range(self.size) if e not in self.hosts)
            raise InputError(f"rank {absent} did not join the job. {RIGHT_FORM}")
        if self._pulse.silent and len(self.hosts) == self.size:
            names = ", ".join(self.name(rank - 1) for rank in self._pulse.silent)
            raise RunError(
                f"nothing was heard from {names} for {self._limit:g} s. Either the link is cut, or "
                "an env has held Python's GIL for longer than env_timeout."
            )

    def gather(self, kind: type[T]) -> list[T]:
        """Waits for one message of this kind from each explorer."""
        answers: dict[int, T] = {}
        while len(answers) < self.size:
            if self.interrupted:
                raise Stopped("Stopped by a signal before the job began.")
            answers |= {e: message for e, message in self.receive() if isinstance(message, kind)}
            self.rest()
        return [answers[explorer] for explorer in range(self.size)]

    def env(self) -> m.EnvFacts:
        """What the explorers' first envs are like, if they agree."""
        first, *others = (hello.env for hello in self.gather(m.Hello))
        for explorer, other in enumerate(others, 1):
            problem = other.mismatch(first.observation_space, first.action_space)
            if problem := problem or first.mismatch(other.observation_space, other.action_space):
                raise InputError(
                    f"the env of {self.name(explorer)} differs from that of {self.name(0)}: "
                    f"{problem}. Give every rank the same env."
                )
        return first

    def dismiss(self) -> None:
        if self._pulse is not None and self._dismissed is None:
            self._pulse.stop()
            self._dismissed = time.monotonic()
            for explorer in range(self.size):
                self.send(explorer, m.Stop())

    def see_off(self, patient: bool) -> None:
        """Waits for the explorers to finish. Those that do not stay in `working`."""
        self.dismiss()
        while self.working and self._dismissed is not None:
            for rank, message in self._channel.receive():
                self._noted(rank - 1, message)
                if isinstance(message, m.Bye):
                    self.working.discard(rank - 1)
            if time.monotonic() > self._dismissed + (_PATIENT if patient else _HURRIED):
                return
            self.rest()
