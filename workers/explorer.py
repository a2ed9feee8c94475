"""An explorer's part in one job: spend credit, play evaluation episodes, report."""

import time
from dataclasses import replace
from typing import Any

from paramserver.core import seeds
from paramserver.core.comm import env_calls
from paramserver.core.comm import messages as m
from paramserver.core.comm.job_session import JobEnded, Role
from paramserver.core.env_slot import EnvSlot
from paramserver.core.errors import InputError
from paramserver.core.formats import codec
from workers.chunk_builder import ChunkBuilder
from workers.collector import Collector
from workers.env_check import EnvCheck
from workers.envs.batch import EnvBatch
from workers.envs.batches import batch_of
from workers.envs.checked import EnvFault
from workers.envs.concurrent import ConcurrentEnvs
from workers.envs.factory import Factory
from workers.envs.supervised import EnvContext, SupervisedEnv
from workers.eval_runner import EvalRunner
from workers.step_timer import StepTimer
from workers.watchdog import Watchdog

_CHUNK_BYTES = 4 * 2**20
_NOT_REPLAYED = (
    "did not replay its open episode from seed and actions. It is closed as truncated, and the "
    "run goes on, no longer exact."
)


class Explorer(Role):
    def start(self) -> None:
        session = self.session
        self._job, self._send = session.job, session.send
        self._place = session.channel.rank - session.job.learners
        self._context = EnvContext(session.job, session.send)
        self._watchdog = Watchdog(session, self._context)
        session.watch = self._watchdog.tick
        self._collectors: list[Collector] = []
        # Whatever takes steps that no chunk has.
        self._other_players: list[EvalRunner | StepTimer] = []
        self._chunk = ChunkBuilder()
        self._limit = self._sent = 0
        self._version = self._oldest = -1
        self._seconds = 0.0
        self._chunk_seconds = m.chunk_seconds(session.channel.size - session.job.learners)
        session.poll_seconds = self._chunk_seconds / 10
        if self._job.recipe is None:
            first = self._evaluation_env(self._place)
        else:
            self._factory = Factory(self._job.recipe)
            first = SupervisedEnv(self._factory, EnvSlot(self._place, False), self._context)
        description, recipes = first.description, (self._job.recipe, self._job.eval_recipe)
        if not self._place and all(recipes) and recipes[0] != recipes[1]:
            code = f"{description.code} {Factory(self._job.eval_recipe or b'').code}"
            description = replace(description, code=code)
        self._send(m.Hello(description))

    def close(self) -> None:
        for collector in self._collectors:
            collector.close(self._chunk)
        self._flush()
        self._report_other_steps(last=True)
        self._watchdog.closing = True
        for env in self._context.built:
            try:
                env.close()
            except EnvFault as fault:
                self._send(m.Note(f"{env.name} {fault}"))
            except JobEnded:
                self._send(m.Note(f"{env.name} took too long to close, and was interrupted."))

    def _evaluation_env(self, number: int) -> SupervisedEnv:
        assert self._job.eval_recipe is not None
        same = self._job.eval_recipe == self._job.recipe
        factory = self._factory if same else Factory(self._job.eval_recipe)
        env = SupervisedEnv(factory, EnvSlot(number, True), self._context)
        # One explorer speaks for all.
        say = None if self._place else lambda text: self._send(m.Note(text))
        self._eval_runner = EvalRunner(env, say)
        self._other_players.append(self._eval_runner)
        return env

    def handle(self, message: Any) -> None:
        match message:
            case m.TimeSteps():
                self._other_players.append(timer := StepTimer(self._context.built[0]))
                seconds = timer.measure(
                    message.player, seeds.derive(self._job.seed, "timing", self._place)
                )
                self._report_other_steps()
                self._send(m.StepTimes(seconds))
            case m.CheckEnv():
                check = EnvCheck(self._context.built[0], message.setups, self.session.poll)
                self._send(check.findings(seeds.derive(self._job.seed, "env check")))
            case m.Start():
                self._start(message)
            case m.Grant():
                self._accept(message)
            case m.Opponent():
                weights = codec.decode(message.weights)
                for collector in self._collectors:
                    assert collector.self_play is not None
                    collector.self_play.use(message.place, weights)
            case m.EvalEpisode():
                self._flush()
                self._served_at = time.monotonic()
                results = self._eval_runner.play(message, self._between_evaluation_steps)
                self._report_other_steps()
                for result in results:
                    self._send(result)

    def _between_evaluation_steps(self) -> None:
        """Concurrent envs go on training meanwhile."""
        self.session.poll()
        if self._collectors and self._collectors[0].is_concurrent:
            inbox = self.session.inbox
            while inbox and isinstance(inbox[0], m.Grant):
                self._accept(inbox.popleft())
            self._seconds += time.monotonic() - self._served_at
            for _ in range(2):  # The first takes in finished steps, and the second starts more.
                self.work(may_wait=False)
            self._served_at = time.monotonic()

    def _report_other_steps(self, last: bool = False) -> None:
        self._send(m.OtherSteps(sum(player.steps for player in self._other_players), last))
        for player in self._other_players:
            player.steps = 0

    def _start(self, start: m.Start) -> None:
        count, first, setup = len(start.episodes), self._context.built[0], start.setups[0]
        total, envs = count * start.explorers, [first]
        numbers = list(range(self._place, total, start.explorers))
        for number in () if first.description.vector_size else numbers[1:]:
            envs.append(env := SupervisedEnv(self._factory, EnvSlot(number, False), self._context))
            if problem := env.description.unlike(first.description):
                raise InputError(
                    f"{env.name} differs from the first env: {problem}. Make them alike."
                )
            self.session.poll()
        eval_env = (
            self._evaluation_env(total + self._place).description if start.evaluates else None
        )

        # A batch of one rounds alike whichever envs share a process, which exact runs rely on.
        size, calls = 1 if setup.exact else count, env_calls.unpack_all(start.calls)
        for i in range(0, count, size):
            batch = self._batch(envs[i : i + size], start.setups)
            collector = Collector(batch, numbers[i : i + size], start, self._job.seed, total)
            self._collectors.append(collector)
            if not collector.begin(start.episodes[i : i + size], calls):
                self._send(m.Note(f"{envs[i].name} {_NOT_REPLAYED}"))
        self._chunk = ChunkBuilder(setup.keep_info, setup.log_info, setup.costs)
        step_bytes = sum(collector.step_bytes for collector in self._collectors)
        self._most_steps = _CHUNK_BYTES * count // step_bytes
        if replayed := sum(collector.replayed for collector in self._collectors):
            self._send(m.OtherSteps(replayed))
        self._send(m.Ready(first.mask_source, eval_env))

    def _batch(self, envs: list[SupervisedEnv], setups: list[m.EnvSetup]) -> EnvBatch:
        if len(envs) > 1 and envs[0].description.is_bridge:
            return ConcurrentEnvs(envs, setups, self.session.poll)
        return batch_of(envs, setups)

    def _accept(self, grant: m.Grant) -> None:
        self._limit = grant.limit
        weights = None if grant.weights is None else codec.decode(grant.weights)
        for collector in self._collectors:
            collector.set_progress(grant.progress, grant.guidance)
            collector.call(grant.calls)
            if weights is not None:
                self._version = grant.version
                collector.use(weights)

    def work(self, may_wait: bool = True) -> bool:
        chunk = self._chunk
        if self._sent + chunk.steps >= self._limit:
            return False
        began = time.monotonic()
        if not chunk.steps:
            self._oldest = self._version
        for collector in self._collectors:
            collector.step(chunk, room=self._limit - self._sent - chunk.steps, may_wait=may_wait)
        self._seconds += time.monotonic() - began
        is_full = chunk.steps >= min(self._most_steps, self._limit - self._sent)
        if is_full or self._seconds >= self._chunk_seconds:
            self._flush()
        return True

    def _flush(self) -> None:
        if self._chunk.steps:
            self._sent += self._chunk.steps
            self._send(self._chunk.take(self._version, self._oldest, self._seconds))
            self._seconds = 0.0
