"""Splits a launcher's ranks into groups, each of which runs one training at a time.

Rank 0 is the learner of the first group, and the client of the other groups' first ranks. Each
group has a link of its own, so no MPI collective is needed.
"""

import contextlib
import itertools
import os
import queue
import threading
import time
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from paramserver.core.comm import client_protocol as protocol
from paramserver.core.comm import job_session, mpi
from paramserver.core.comm import messages as m
from paramserver.core.comm.heartbeat import HeartbeatThread
from paramserver.core.comm.transport import Channel
from paramserver.core.errors import RunError
from paramserver.core.system import launcher_env
from paramserver.launch import client_socket as wire
from paramserver.launch import remote_job
from paramserver.launch.job_runner import JobRunner, choose_role

_CLOSE_SECONDS = 40.0
# Every MPI has room for twice this many tags above ours.
_NUMBERS = 5000
_formed = itertools.count()


def partition(hosts: list[str], count: int) -> list[list[int]]:
    """`count` groups of equal size, each on one host where it fits. The first begins with 0."""
    size, whole, rest = len(hosts) // count, [], []
    for host in dict.fromkeys(hosts):
        ranks = [rank for rank, other in enumerate(hosts) if other == host]
        fitting = len(ranks) // size * size
        whole += ranks[:fitting]
        rest += ranks[fitting:]
    order = (whole + rest)[: count * size]
    order[-1] = order[-1] if 0 in order else 0
    return sorted(sorted(order[i * size : (i + 1) * size]) for i in range(count))


class _Relays:
    """The connections between rank 0 and the groups' first ranks. A thread fills their queues."""

    def __init__(self, peers: list[int], number: int, limit: float) -> None:
        self._link = mpi.MpiLink(None, 2 * number + 1)
        self.channel, self.limit = Channel(self._link), limit
        self.inboxes: dict[int, queue.SimpleQueue[Any]] = {p: queue.SimpleQueue() for p in peers}
        self.open, self._closing = set(peers), False
        self.heartbeat = HeartbeatThread(self.channel, peers, limit, "")
        self._thread = threading.Thread(target=self._read, name="relays", daemon=True)
        self._thread.start()

    def _read(self) -> None:
        while self.open and not self._closing:
            for peer, message in self.channel.receive():
                if isinstance(message, m.Relay):
                    self.inboxes[peer].put(wire.CODEC.unpack(message.data)[1])
                elif isinstance(message, m.Bye):
                    self.open.discard(peer)
            self.channel.rest()

    def close(self) -> bool:
        """Returns whether every peer has closed too."""
        self.heartbeat.stop()
        for peer in self.inboxes:
            self.channel.send(peer, m.Bye())
        deadline = time.monotonic() + _CLOSE_SECONDS
        while self.open - set(self.heartbeat.silent) and time.monotonic() < deadline:
            time.sleep(0.01)
        self._closing = True
        self._thread.join()
        self._link.flush()
        return not self.open


class _Connection:
    def __init__(self, relays: _Relays, peer: int) -> None:
        self._relays, self.peer = relays, peer

    def send(self, message: object) -> None:
        self._relays.channel.send(self.peer, m.Relay(wire.CODEC.pack(0, message)))

    def receive(self, seconds: float | None = None) -> Any:
        relays = self._relays
        while True:
            with contextlib.suppress(queue.Empty):
                return relays.inboxes[self.peer].get(timeout=0.1 if seconds is None else seconds)
            if self.peer not in relays.open or self.peer in relays.heartbeat.silent:
                raise EOFError
            if seconds is not None:
                return None


class RemoteGroup:
    """As rank 0 sees a group of other ranks."""

    def __init__(self, world: JobRunner, connection: _Connection, size: int) -> None:
        self._connection, self.size, self.stuck = connection, size, False
        self._environ = launcher_env.changes(world.first_environ, os.environ)

    def run(self, request: protocol.Request, client: protocol.Client) -> protocol.Response:
        request = replace(request, job=replace(request.job, environ=self._environ))
        self.stuck = True  # Until it has answered.
        try:
            outcome, self.stuck = remote_job.submit(self._connection, request, client)
        except EOFError:
            raise RunError(
                f"nothing was heard from rank {self._connection.peer}, the learner of this "
                "training, for longer than env_timeout. The link may be cut."
            ) from None
        if isinstance(outcome, wire.Failed):
            raise outcome.error()
        return outcome


@contextlib.contextmanager
def formed(
    world: JobRunner, groups: list[list[int]], silence_limit: float
) -> Iterator[list[JobRunner | RemoteGroup]]:
    """On rank 0. Afterwards the ranks are one world again."""
    number = next(_formed) % _NUMBERS
    for ranks in groups:
        for rank in filter(None, ranks):
            world.channel.send(rank, m.Group(ranks, number, silence_limit))
    link = mpi.MpiLink(groups[0], 2 * number + 2)
    own = JobRunner(Channel(link), world.first_environ)
    relays = _Relays([ranks[0] for ranks in groups[1:]], number, silence_limit)
    others = [RemoteGroup(world, _Connection(relays, g[0]), len(g)) for g in groups[1:]]
    try:
        yield [own, *others]
    finally:
        own.shut_down()
        link.flush()
        world.stuck = not relays.close() or own.stuck or any(group.stuck for group in others)


def serve(world: JobRunner, group: m.Group) -> None:
    """On any other rank, until rank 0 has no more jobs for the group."""
    link = mpi.MpiLink(group.ranks, 2 * group.number + 2)
    if link.rank:
        job_session.serve(Channel(link), choose_role)
        return
    # Rank 0 gives up first, so that it is the one to report a cut link.
    relays = _Relays([0], group.number, 2 * group.silence_limit)
    own = JobRunner(Channel(link), world.first_environ)
    with contextlib.suppress(EOFError):
        remote_job.take_jobs(own, _Connection(relays, 0))
    if relays.open:
        job_session.abort_for_silence(world.channel.rank, relays.limit)
    own.shut_down()
    link.flush()
    relays.close()
