"""Runs trainings on groups of ranks, each on whichever group is free.

A thread waits for each training. Displays, callbacks and searches all run on the caller's thread.
"""

import functools
import queue
import shlex
import threading
import traceback
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

from paramserver.client.callbacks import CallbackRunner
from paramserver.client.requests import Submission
from paramserver.core.comm.client_protocol import PRUNED, Controls, News, Notice, Response
from paramserver.core.errors import Error, RunError, Stopped
from paramserver.core.events import Event
from paramserver.core.system import signals
from paramserver.experiments.overview import Overview
from paramserver.experiments.pool import Group
from paramserver.launch.remote_job import CALLER_GONE


@dataclass
class Training:
    """`watch` sees its progress and its evaluations, and may set `stop_reason` to end it."""

    name: str
    submission: Submission
    watch: Callable[[Event], None] = lambda event: None
    stop_reason: str | None = None
    outcome: Response | Error | None = None


class Scheduler:
    def __init__(self, groups: list[Group], overview: Overview) -> None:
        self._free, self.overview = list(groups), overview
        self._busy = 0
        # The job's folder, if it was made up and so must be named to go on.
        self.out: str | None = None
        # Calls for the caller's thread, and the trainings that have ended.
        self._inbox: queue.SimpleQueue[Callable[[], None] | tuple[Group, Training]]
        self._inbox = queue.SimpleQueue()
        self._stop: str | None = None

    @property
    def stop_reason(self) -> str | None:
        return signals.latest() or self._stop

    @property
    def go_on(self) -> str:
        return (
            f"The same command goes on{f' with --out {shlex.quote(self.out)}' if self.out else ''}."
        )

    def run(self, trainings: Iterable[Training]) -> Iterator[Training]:
        """Yields each as it ends. The next is taken from `trainings` only once a group is free.

        After a signal, it yields those that ended in time, and raises Stopped once all have saved.
        """
        waiting = iter(trainings)
        while True:
            while self._free and not self.stop_reason and (training := next(waiting, None)):
                self._start(self._free.pop(0), training)
            if not self._busy:
                break
            if (ended := self._take()) is None:
                continue
            if reason := _interruption(ended):
                self._stop = reason
            else:
                yield ended
        if reason := self.stop_reason:
            raise Stopped(
                f"Stopped by a signal, with a checkpoint of each run. {self.go_on}", reason
            )
        if next(waiting, None) is not None:
            raise RunError(f"a rank of every group is stuck. {self.go_on}")

    def close(self) -> None:
        """Stops whatever still runs, in good order."""
        self._stop = self._stop or CALLER_GONE
        while self._busy:
            self._take()

    def _start(self, group: Group, training: Training) -> None:
        line = self.overview.add(training.name)
        for text in training.submission.notices:
            line.tell(Notice(text))
        client = _Client(self, training, CallbackRunner(line, training.submission))

        def train() -> None:
            try:
                training.outcome = group.run(training.submission, client)
            except Error as error:
                training.outcome = error
            except BaseException:
                training.outcome = RunError(traceback.format_exc().rstrip())
            self._inbox.put((group, training))

        threading.Thread(target=train, name=training.name, daemon=True).start()
        self._busy += 1

    def _take(self) -> Training | None:
        item = self._inbox.get()
        if callable(item):
            item()
            return None
        group, training = item
        self._busy -= 1
        if group.stuck:
            self.overview.tell(training.name, Notice("a rank is stuck, so its group is given up."))
        else:
            self._free.append(group)
        if not _interruption(training):
            self.overview.remove(training.name)
        return training

    def call(self, function: Callable[..., None], *arguments: Any) -> None:
        self._inbox.put(functools.partial(function, *arguments))


def _interruption(training: Training) -> str | None:
    outcome = training.outcome
    return outcome.reason if isinstance(outcome, Stopped) and outcome.reason != PRUNED else None


class _Client:
    """Called on a training's thread."""

    def __init__(self, scheduler: Scheduler, training: Training, runner: CallbackRunner) -> None:
        self._scheduler, self._training, self._runner = scheduler, training, runner

    def tell(self, news: News) -> None:
        self._scheduler.call(self._runner.tell, news)

    def deliver(self, events: list[Event], controls: Controls) -> None:
        """The training waits only if it has a callback."""
        seen: Future[None] = Future()
        self._scheduler.call(self._deliver, events, controls, seen)
        if self._training.submission.callbacks:
            seen.result()

    def _deliver(self, events: list[Event], controls: Controls, seen: Future[None]) -> None:
        try:
            self._runner.deliver(events, controls)
        except BaseException as error:
            seen.set_exception(error)
        else:
            seen.set_result(None)
        for event in events:
            self._training.watch(event)

    def stop_reason(self) -> str | None:
        return self._scheduler.stop_reason or self._training.stop_reason
