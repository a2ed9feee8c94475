"""Tells the log and the caller what happens, and carries out what a callback asks for."""

import math
import time

from learner.evaluation.evaluator import EvalResult
from learner.report import records
from learner.report.log import Log
from learner.state import RunState
from paramserver.core import events
from paramserver.core.comm.client_protocol import Client, Notice
from paramserver.core.comm.messages import Chunk

_RECORD_SECONDS = 1.0
_DELIVERY_SECONDS = 0.02
_MOST_EVENTS = 5000


class Reporter:
    def __init__(self, run: RunState, log: Log, client: Client, listening: bool) -> None:
        self.stop_wanted = False
        self._run, self._log, self._client, self._listening = run, log, client, listening
        self._events: list[events.Event] = []
        self._recorded = self._delivered = time.monotonic()
        self._said: set[str] = set()

    def chunk(self, chunk: Chunk) -> None:
        if self._listening and (ended := chunk.episodes):
            steps = self._run.server.steps
            columns = (ended[name].tolist() for name in ("env", "total", "length", "success"))
            self._events += [
                events.Episode(steps, env, total, length, None if success < 0 else bool(success))
                for env, total, length, success in zip(*columns, strict=True)
            ]

    def verdict(self, verdict: EvalResult) -> None:
        score = verdict.score
        self._log.write(records.evaluation(self._run, verdict))
        self._events.append(
            events.Evaluation(
                verdict.env_steps,
                score.mean_return,
                score.success_rate,
                score.returns,
                verdict.best,
            )
        )
        if score.success_rate is None and self._run.settings.stop_at_success is not None:
            self._say("stop_at_success waits for is_success or success in info, and none came yet.")

    @property
    def record_is_due(self) -> bool:
        return time.monotonic() >= self._recorded + _RECORD_SECONDS

    def record(self, to_log: bool = True) -> None:
        self._recorded = time.monotonic()
        record = records.train(self._run)
        if to_log:
            self._log.write(record)
        counts = record["env_steps"], record["updates"], record["seconds"]
        self._events.append(events.Progress(*counts, record))

    def deliver(self, at_once: bool) -> None:
        if at_once or time.monotonic() >= self._delivered + _DELIVERY_SECONDS:
            while self._events:
                batch, self._events = self._events[:_MOST_EVENTS], self._events[_MOST_EVENTS:]
                self._client.deliver(batch, self)
                self._delivered = time.monotonic()

    def _say(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            self._client.tell(Notice(text))

    def stop(self) -> None:
        self.stop_wanted = True

    def log(self, numbers: dict[str, float]) -> None:
        self._run.tally.numbers |= {k: v for k, v in numbers.items() if math.isfinite(v)}

    def policy_file(self) -> bytes:
        return self._run.policy_file()

    def call_envs(self, method: str, arguments: bytes) -> None:
        self._run.call_envs(method, arguments)
