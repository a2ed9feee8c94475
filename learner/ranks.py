"""Rank 0's view of the explorers during one job. Their failures surface here, as exceptions."""

import socket
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from paramserver.core.comm import messages as m
from paramserver.core.comm.client_protocol import Client, Notice
from paramserver.core.comm.heartbeat import HeartbeatThread
from paramserver.core.comm.transport import Channel
from paramserver.core.errors import (
    InputError,
    RunError,
    Stopped,
    of_kind,
)
from paramserver.core.spaces.env_description import EnvDescription
from paramserver.core.system.launcher_env import RIGHT_FORM

T = TypeVar("T")

_ANSWERS = m.Hello, m.StepTimes, m.Findings, m.Ready, m.Echo
_JOIN_SECONDS = 30.0
# How long explorers get to close their envs, after a job that ended well and after any other.
_PATIENT, _HURRIED = 30.0, 2.0


class RemoteRanks:
    """Explorers are numbered from 0. Extra learners, whose ranks come first, are below 0."""

    def __init__(self, channel: Channel, client: Client, job: m.Job) -> None:
        self.size, self.extra_learners = 0, range(1 - job.learners, 0)
        self._job, self._first, self._members = job, job.learners, range(1 - job.learners, 0)
        self._envs: list[EnvDescription] = []
        # The answers that nobody has gathered yet, by their kind and their sender.
        self._answers: dict[type, dict[int, Any]] = {kind: {} for kind in _ANSWERS}
        self.hosts: dict[int, str] = {}
        # Both count until whoever reads them sets them back.
        self.restarts = self.other_steps = 0
        # The explorers that have handed in their last steps.
        self._emptied: set[int] = set()
        self.working: set[int] = set()
        self._channel, self._client = channel, client
        self._heartbeat: HeartbeatThread | None = None
        self._signal: str | None = None
        # Whether a thread of rank 0 itself will not end.
        self.learner_is_stuck = False
        self._stopped_at: float | None = None

    def start(self) -> None:
        self._channel.job += 1
        self.enlist(self._channel.size - self._first - self._job.spare)

    def enlist(self, explorers: int) -> None:
        """Gives the job to further ranks, or ends it for some, until it has this many explorers."""
        before, self._members = self._members, range(1 - self._first, explorers)
        leaving = before[len(self._members) :]
        joining = [member for member in self._members if member not in self.working]
        self.size = explorers
        self.working.update(joining)
        for member in joining:
            self.send(member, self._job)
        if joining or leaving:
            if self._heartbeat is not None:
                self._heartbeat.stop()
            others = range(1, self._first + explorers)
            self._heartbeat = HeartbeatThread(self._channel, others, self._job.silence_limit, "")
        for member in leaving:
            self.send(member, m.Stop())

    def send(self, explorer: int, message: object) -> None:
        self._channel.send(explorer + self._first, message)

    def rest(self, wait: Callable[[float], object] = time.sleep, urgent: bool = True) -> None:
        self._channel.rest(wait, urgent)

    @property
    def stop_reason(self) -> str | None:
        return self._client.stop_reason() or self._signal

    def require_no_signal(self) -> None:
        if reason := self.stop_reason:
            raise Stopped("Stopped by a signal before the job began.", reason)

    def name(self, explorer: int) -> str:
        host = self.hosts.get(explorer)
        return f"rank {explorer + self._first}" + (f" on {host}" if host else "")

    def receive(self) -> Iterator[tuple[int, Any]]:
        for rank, message in self._channel.receive():
            explorer = rank - self._first
            if isinstance(message, m.Failure):
                if isinstance(error := of_kind(message.kind, message.text), InputError):
                    raise error
                raise of_kind(message.kind, f"{self.name(explorer)}: {message.text}")
            if isinstance(message, m.Absent):
                raise InputError(f"rank {rank} ended without joining the job. {RIGHT_FORM}")
            if not self._noted(explorer, message):
                yield explorer, message
        self._check_heartbeats()

    def _noted(self, explorer: int, message: object) -> bool:
        if isinstance(message, m.Heartbeat):
            self.hosts[explorer] = message.host
            self._signal = self._signal or message.signal
        elif isinstance(message, m.Note):
            self.restarts += message.restart
            self._client.tell(Notice(f"{self.name(explorer)}: {message.text}"))
        elif isinstance(message, m.OtherSteps):
            self.other_steps += message.count
            if message.last:
                self._emptied.add(explorer)
        elif isinstance(message, m.Bye):
            self.working.discard(explorer)
        elif type(message) in self._answers:
            self._answers[type(message)][explorer] = message
        else:
            return False
        return True

    def _check_heartbeats(self) -> None:
        assert self._heartbeat is not None
        if self._heartbeat.error is not None:
            raise RunError(f"MPI failed on rank 0: {self._heartbeat.error}")
        have_joined = len(self.hosts) >= len(self._members)
        if not have_joined and self._heartbeat.seconds > _JOIN_SECONDS:
            absent = ", ".join(str(e + self._first) for e in self._members if e not in self.hosts)
            raise InputError(f"rank {absent} did not join the job. {RIGHT_FORM}")
        if self._heartbeat.silent and have_joined:
            names = ", ".join(self.name(rank - self._first) for rank in self._heartbeat.silent)
            raise RunError(
                f"nothing was heard from {names} for {self._job.silence_limit:g} s. Either the "
                "link is cut, or an env has held Python's GIL for longer than env_timeout."
            )

    def _wait_for(self, answers: dict[int, Any], members: Sequence[int]) -> None:
        while True:
            self.require_no_signal()
            list(self.receive())  # Before the first grant, ranks have nothing else to say.
            if all(member in answers for member in members):
                return
            self.rest()

    def gather(self, kind: type[T], members: Sequence[int]) -> list[T]:
        """Waits for one message of this kind from each of `members`."""
        self._wait_for(self._answers[kind], members)
        return [self._answers[kind].pop(member) for member in members]

    def hosts_with(self, members: Sequence[int]) -> list[str]:
        """The host of rank 0 and those of `members`, once each has been heard from."""
        self._wait_for(self.hosts, members)
        return [socket.gethostname(), *(self.hosts[member] for member in members)]

    def env(self) -> EnvDescription:
        """What the explorers' first envs are like, if they agree."""
        unheard = range(len(self._envs), self.size)
        self._envs += [hello.env for hello in self.gather(m.Hello, unheard)]
        first, *others = self._envs
        for explorer, other in enumerate(others, 1):
            if problem := other.unlike(first) or first.unlike(other):
                raise InputError(
                    f"the env of {self.name(explorer)} differs from that of {self.name(0)}: "
                    f"{problem}. Give every rank the same env."
                )
        return first

    def stop(self) -> None:
        if self._heartbeat is not None and self._stopped_at is None:
            self._stopped_at = time.monotonic()
            for explorer in self._members:
                self.send(explorer, m.Stop())

    def last_chunks(self, seconds: float) -> Iterator[tuple[int, m.Chunk]]:
        """What the explorers hand in until this long after `stop`. Failures no longer matter."""
        assert self._stopped_at is not None
        while not self._emptied.issuperset(range(self.size)):
            for rank, message in self._channel.receive():
                if not self._noted(rank - self._first, message) and isinstance(message, m.Chunk):
                    yield rank - self._first, message
            if time.monotonic() > self._stopped_at + seconds:
                return
            self.rest()

    def join(self, patient: bool) -> None:
        """Waits for the explorers to finish. Those that do not stay in `working`."""
        self.stop()
        if self._heartbeat is None or self._stopped_at is None:
            return
        deadline = self._stopped_at + (_PATIENT if patient else _HURRIED)
        try:
            while self.working:
                for rank, message in self._channel.receive():
                    self._noted(rank - self._first, message)
                if time.monotonic() > deadline:
                    break
                self.rest()
        finally:
            self._heartbeat.stop()
        if self.working and patient:
            names = ", ".join(map(self.name, sorted(self.working)))
            self._client.tell(Notice(f"{names} did not close in {_PATIENT:g} s, and is ended."))
