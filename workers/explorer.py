"""An explorer's part in one job: spend credit, play evaluation episodes, report."""

import sys
import time
import traceback
from collections import deque
from typing import Any

from paramserver.core import codec, imports
from paramserver.core import messages as m
from paramserver.core.errors import Error, InputError
from paramserver.core.slot import EnvSlot
from paramserver.core.spaces import Space
from paramserver.core.transport import Channel
from workers.collector import Collector
from workers.envs import Env, Surroundings
from workers.factory import Factory
from workers.outbox import Outbox
from workers.player import Player
from workers.simulator import Fault
from workers.watchdog import Abandoned, Watchdog

_CHUNK_SECONDS = 0.05
_CHUNK_BYTES = 4 * 2**20
# In big jobs chunks grow older, so that rank 0 gets no more of them a second than this.
_CHUNK_RATE = 1000
_POLL_SECONDS = 1e-3


class _Dismissed(Exception):
    pass


def serve(channel: Channel) -> None:
    """Does rank 0's jobs until it shuts down."""
    while True:
        arrived = [message for _, message in channel.receive()]
        for i, message in enumerate(arrived):
            if isinstance(message, m.Shutdown):
                return
            if isinstance(message, m.Job):
                Explorer(channel, message, arrived[i + 1 :]).work()
                break
        channel.rest()


class Explorer:
    def __init__(self, channel: Channel, job: m.Job, early: list[Any]) -> None:
        self._channel, self._job = channel, job
        self._explorers, self._place = channel.size - 1, channel.rank - 1
        self._around = Surroundings(job, self._send)
        self._orders: deque[Any] = deque(early)
        self._polled = 0.0
        self._collectors: list[Collector] = []
        self._outbox = Outbox()
        self._limit = self._taken = 0
        self._version = self._oldest = -1
        self._seconds = 0.0
        self._chunk_seconds = max(_CHUNK_SECONDS, self._explorers / _CHUNK_RATE)

    def work(self) -> None:
        watchdog = Watchdog(self._channel, self._around)
        try:
            self._begin()
            while True:
                self._turn()
        except (_Dismissed, Abandoned):
            pass
        except Error as error:
            self._send(m.Failure(str(error), isinstance(error, InputError)))
        except BaseException:
            self._send(m.Failure(traceback.format_exc().rstrip()))
        while not any(isinstance(order, m.Stop) for order in self._orders):
            self._orders = deque(message for _, message in self._channel.receive())
            self._channel.rest()
        for env in self._around.built:
            try:
                env.close()
            except Fault as fault:
                self._send(m.Note(f"{env.name} {fault}"))
        watchdog.stop()
        sys.stdout.flush()
        self._send(m.Bye())

    def _send(self, message: object) -> None:
        self._channel.send(0, message)

    def _begin(self) -> None:
        imports.enter(self._job, self._channel.rank)
        if self._job.recipe is None:
            first = self._evaluation_env(self._place)
        else:
            self._factory = Factory(self._job.recipe)
            first = Env(self._factory, EnvSlot(self._place, False), self._around)
        self._send(m.Hello(first.facts))

    def _evaluation_env(self, number: int) -> Env:
        same = self._job.eval_recipe == self._job.recipe
        factory = self._factory if same else Factory(self._job.eval_recipe)
        env = Env(factory, EnvSlot(number, True), self._around)
        self._player = Player(env)
        return env

    def _turn(self) -> None:
        self._poll()
        if self._orders:
            self._obey(self._orders.popleft())
        elif self._taken < self._limit:
            self._collect()
        else:
            self._channel.rest()
            self._polled = 0.0

    def _poll(self) -> None:
        now = time.monotonic()
        if now - self._polled >= _POLL_SECONDS:
            self._polled = now
            self._orders.extend(message for _, message in self._channel.receive())
            if any(isinstance(order, m.Stop) for order in self._orders):
                raise _Dismissed

    def _obey(self, order: Any) -> None:
        match order:
            case m.Start():
                self._start(order)
            case m.Grant():
                self._accept(order)
            case m.Play():
                self._flush()
                self._send(self._player.play(order, self._poll))

    def _start(self, start: m.Start) -> None:
        count, first = len(start.episodes), self._around.built[0]
        total = count * self._explorers
        envs = [first]
        for number in range(self._place + self._explorers, total, self._explorers):
            envs.append(Env(self._factory, EnvSlot(number, False), self._around))
            _require_spaces(envs[-1], first.facts.observation_space, first.facts.action_space)
            self._poll()
        if start.evaluates:
            env = self._evaluation_env(total + self._place)
            _require_spaces(env, start.blueprint.observation_space, start.blueprint.action_space)

        # A batch of one rounds alike whichever envs share a process, which exact runs rely on.
        size = 1 if start.exact else count
        for i in range(0, count, size):
            collector = Collector(envs[i : i + size], start, self._job.seed, total)
            self._collectors.append(collector)
            if not collector.begin(start.episodes[i : i + size], start.calls):
                self._send(
                    m.Note(
                        f"{envs[i].name} did not replay its open episode from seed and actions. "
                        "It is closed as truncated, and the run goes on, no longer exact."
                    )
                )
        self._outbox = Outbox(start.keep_info, start.log_info)
        self._width = count
        step_bytes = sum(collector.step_bytes for collector in self._collectors)
        self._most_rows = _CHUNK_BYTES * count // step_bytes
        self._send(m.Ready(first.masked))

    def _accept(self, grant: m.Grant) -> None:
        self._limit = grant.limit
        weights = None if grant.weights is None else codec.decode(grant.weights)
        for collector in self._collectors:
            collector.exploration.progress = grant.progress
            collector.call(grant.calls)
            if weights is not None:
                self._version = grant.version
                collector.exploration.use(weights)

    def _collect(self) -> None:
        began = time.monotonic()
        if not self._outbox.rows:
            self._oldest = self._version
        for collector in self._collectors:
            collector.step(self._outbox)
        self._taken += self._width
        self._seconds += time.monotonic() - began
        full = len(self._outbox.rows) >= self._most_rows
        if self._taken >= self._limit or self._seconds >= self._chunk_seconds or full:
            self._flush()

    def _flush(self) -> None:
        if self._outbox.rows:
            self._send(self._outbox.take(self._version, self._oldest, self._seconds))
            self._seconds = 0.0


def _require_spaces(env: Env, observation: Space, action: Space) -> None:
    if (problem := env.facts.mismatch(observation, action)) is not None:
        raise InputError(f"{env.name} differs from the first env: {problem}. Make them alike.")
