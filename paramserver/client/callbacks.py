"""The caller's side of a job: it shows what happens, and runs the user's callbacks."""

import socket
from typing import Protocol

from paramserver.client.requests import Submission
from paramserver.client.viewer import Viewer
from paramserver.core import events
from paramserver.core.comm.client_protocol import Controls, News, TrainRequest
from paramserver.core.errors import RunError, user_traceback
from paramserver.core.system import signals


class Shows(Protocol):
    def tell(self, news: News) -> None: ...

    def show(self, event: events.Event) -> None: ...


class CallbackRunner:
    def __init__(self, display: Shows, submission: Submission) -> None:
        self._display, self._callbacks = display, submission.callbacks
        self._viewer, request = None, submission.request
        if submission.render and isinstance(request, TrainRequest):
            self._viewer = Viewer(request.job, request.opponent)

    def tell(self, news: News) -> None:
        self._display.tell(news)

    def deliver(self, batch: list[events.Event], controls: Controls) -> None:
        for event in batch:
            self._display.show(event)
            if self._viewer is not None and isinstance(event, events.Progress):
                self._viewer.show(controls("policy_file"))
            if not self._callbacks:
                continue
            try:
                with events.attached(event, controls), signals.interruptible():
                    for callback in self._callbacks:
                        callback(event)
            except signals.SecondSignal:
                self._callbacks = ()
            except BaseException as error:
                where = f"rank 0 on {socket.gethostname()}"
                raise RunError(f"{where}: the callback raised:\n{user_traceback(error)}") from None

    def stop_reason(self) -> str | None:
        return signals.latest()

    def close(self) -> None:
        if self._viewer is not None:
            self._viewer.close()
