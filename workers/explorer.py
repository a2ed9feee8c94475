"""An explorer's part in one job: spend credit, play evaluation episodes, report."""

import time
from typing import Any

from paramserver.core.comm import env_calls
from paramserver.core.comm import messages as m
from paramserver.core.comm.job_session import Duty
from paramserver.core.env_slot import EnvSlot
from paramserver.core.errors import InputError
from paramserver.core.formats import codec
from paramserver.core.spaces.space import Space
from workers.chunk_builder import Outbox
from workers.collector import Collector
from workers.envs.checked import Fault
from workers.envs.factory import Factory
from workers.envs.supervised import Env, Surroundings
from workers.eval_runner import Player
from workers.watchdog import Watchdog

_CHUNK_SECONDS = 0.05
_CHUNK_BYTES = 4 * 2**20
# In big jobs chunks grow older, so that rank 0 gets no more of them a second than this.
_CHUNK_RATE = 1000


class Explorer:
    def __init__(self, duty: Duty) -> None:
        self._duty, self._job, self._send = duty, duty.job, duty.send
        self._explorers, self._place = (
            n - duty.job.learners for n in (duty.channel.size, duty.channel.rank)
        )
        self._around = Surroundings(duty.job, duty.send)
        duty.watch = Watchdog(duty, self._around).tick
        self._collectors: list[Collector] = []
        self._outbox = Outbox()
        self._limit = self._taken = 0
        self._version = self._oldest = -1
        self._seconds = 0.0
        self._chunk_seconds = max(_CHUNK_SECONDS, self._explorers / _CHUNK_RATE)

    def work(self) -> None:
        duty = self._duty
        if self._job.recipe is None:
            first = self._evaluation_env(self._place)
        else:
            self._factory = Factory(self._job.recipe)
            first = Env(self._factory, EnvSlot(self._place, False), self._around)
        self._send(m.Hello(first.facts))
        while True:
            duty.poll()
            if duty.orders:
                self._obey(duty.orders.popleft())
            elif self._taken < self._limit:
                self._collect()
            else:
                duty.rest()

    def close(self) -> None:
        for env in self._around.built:
            try:
                env.close()
            except Fault as fault:
                self._send(m.Note(f"{env.name} {fault}"))

    def _evaluation_env(self, number: int) -> Env:
        assert self._job.eval_recipe is not None
        same = self._job.eval_recipe == self._job.recipe
        factory = self._factory if same else Factory(self._job.eval_recipe)
        env = Env(factory, EnvSlot(number, True), self._around)
        self._player = Player(env)
        return env

    def _obey(self, order: Any) -> None:
        match order:
            case m.Start():
                self._start(order)
            case m.Grant():
                self._accept(order)
            case m.Play():
                self._flush()
                self._send(self._player.play(order, self._duty.poll))

    def _start(self, start: m.Start) -> None:
        count, first = len(start.episodes), self._around.built[0]
        total = count * self._explorers
        envs = [first]
        for number in range(self._place + self._explorers, total, self._explorers):
            envs.append(Env(self._factory, EnvSlot(number, False), self._around))
            _require_spaces(envs[-1], first.facts.observation_space, first.facts.action_space)
            self._duty.poll()
        if start.evaluates:
            env = self._evaluation_env(total + self._place)
            _require_spaces(env, start.blueprint.observation_space, start.blueprint.action_space)

        # A batch of one rounds alike whichever envs share a process, which exact runs rely on.
        size = 1 if start.exact else count
        for i in range(0, count, size):
            collector = Collector(envs[i : i + size], start, self._job.seed, total)
            self._collectors.append(collector)
            if not collector.begin(start.episodes[i : i + size], env_calls.unpack_all(start.calls)):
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
