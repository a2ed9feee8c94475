"""Sends what happens to the log, and to the client as events."""

import time

from learner.evaluation.ranking import EvalResult
from learner.report.log import Log
from learner.report.records import Records
from paramserver.core import events
from paramserver.core.comm.client_protocol import Client, Controls, Notice
from paramserver.core.comm.messages import Chunk, info_names
from paramserver.core.errors import InputError
from paramserver.core.readable import figure
from paramserver.core.score import info_means, present

_RECORD_SECONDS = 1.0
_DELIVERY_SECONDS = 0.02
_MOST_EVENTS = 5000
# A key of `log_info` is missed after this many steps, once an episode has ended.
_INFO_STEPS = 2000


class Reporter:
    def __init__(self, records: Records, log: Log, client: Client, listening: bool) -> None:
        self.records, self._log, self._client, self._listening = records, log, client, listening
        self._events: list[events.Event] = []
        self._recorded = self._delivered = time.monotonic()
        self._first_step, self._info_checked = records.server.steps, False
        self._said: set[str] = set()

    def chunk(self, chunk: Chunk) -> None:
        if chunk.episodes:
            self._require_costs()
        if self._listening and (ended := chunk.episodes):
            steps = self.records.server.steps
            setup = self.records.setup
            names = "env", "total", "length", "success", "returns", "info"
            keys = info_names(setup.settings.info_keys)
            columns = zip(*(ended[name].tolist() for name in names), strict=True)
            for env, total, length, success, returns, info in columns:
                figures = env, total, length, None if success < 0 else bool(success)
                named = present(setup.env.names, returns), present(keys, info)
                self._events.append(events.Episode(steps, *figures, *named))

    def evaluation(self, result: EvalResult) -> None:
        score = result.score
        if result.rescored:
            value = figure(score.mean_return)
            self.say(f"the best policy was scored again: its return is {value}.")
            return
        if score.capped:
            self.say(
                "evaluation episodes did not end, and were cut off. Scores and the best policy "
                "rest on their beginnings alone: set max_episode_steps to the length that matters."
            )
        self._log.write(self.records.evaluation(result))
        figures = score.mean_return, score.success_rate, score.returns, result.best
        named = score.agent_returns, info_means([score])
        self._events.append(
            events.Evaluation(result.env_steps, *figures, *named, result.closing, result.excess)
        )
        if score.success_rate is None and self.records.setup.settings.stop_at_success is not None:
            self.say(
                "stop_at_success needs is_success or success in the env's info, and this "
                "evaluation had neither. Add one, or use stop_at_return."
            )

    @property
    def record_is_due(self) -> bool:
        return time.monotonic() >= self._recorded + _RECORD_SECONDS

    def record(self, to_log: bool = True) -> None:
        self._recorded = time.monotonic()
        record = self.records.train()
        if to_log:
            self._log.write(record)
        if record["episodes"] and record["env_steps"] >= self._first_step + _INFO_STEPS:
            self.check_info()
        counts = record["env_steps"], record["updates"], record["seconds"]
        self._events.append(events.Progress(*counts, record))

    def check_info(self) -> None:
        stats, wanted = self.records.stats, self.records.setup.settings.log_info
        if self._info_checked or self.records.server.steps == self._first_step:
            return
        self._info_checked = True
        self._require_costs()
        for name in (name for name in wanted if name not in stats.logged_info):
            self.say(
                f"log_info has {name}, but no step's info has had a number under that key yet. "
                f"Its keys are: {', '.join(sorted(stats.info_keys)) or 'none'}."
            )

    def _require_costs(self) -> None:
        stats = self.records.stats
        for key, multiplier in self.records.penalties.multipliers.items():
            if key not in stats.logged_info and not multiplier.has_met_cost:
                raise InputError(
                    f"limits has {key}, but no step's info has had a number under that key. Its "
                    f"keys are: {', '.join(sorted(stats.info_keys)) or 'none'}. Check the name, "
                    "and let the env give 0 at the steps that cost nothing."
                )

    def deliver(self, controls: Controls, at_once: bool) -> None:
        if at_once or time.monotonic() >= self._delivered + _DELIVERY_SECONDS:
            while self._events:
                batch, self._events = self._events[:_MOST_EVENTS], self._events[_MOST_EVENTS:]
                self._client.deliver(batch, controls)
                self._delivered = time.monotonic()

    def say(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            self._client.tell(Notice(text))
