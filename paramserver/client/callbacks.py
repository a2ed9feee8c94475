"""The caller's side of a job: it shows what happens, and runs the user's callback."""

import socket
import traceback
from typing import Any, SupportsFloat

from paramserver.client.display import Display
from paramserver.client.requests import Submission
from paramserver.core import events
from paramserver.core.comm import env_calls
from paramserver.core.comm.client_protocol import Began, Controls, Notice
from paramserver.core.errors import InputError, RunError
from paramserver.core.policy import policy
from paramserver.core.system import signals
from paramserver.tools.viewer import Viewer


class CallbackRunner:
    def __init__(self, display: Display, order: Submission) -> None:
        self._display, self._callback = display, order.callback
        self._viewer = Viewer(order.request.job) if order.render else None

    def tell(self, news: Notice | Began) -> None:
        self._display.tell(news)

    def deliver(self, batch: list[events.Event], controls: Controls) -> None:
        for event in batch:
            self._display.show(event)
            if self._viewer is not None and isinstance(event, events.Progress):
                self._viewer.show(controls.policy_file())
            if self._callback is None:
                continue
            run = _Run(controls)
            events.attach(event, run)
            try:
                with signals.interruptible():
                    self._callback(event)
            except signals.SecondSignal:
                self._callback = None
            except BaseException as error:
                frames = error.__traceback__ and error.__traceback__.tb_next
                trace = "".join(traceback.format_exception(type(error), error, frames)).rstrip()
                where = f"rank 0 on {socket.gethostname()}"
                raise RunError(f"{where}: the callback raised:\n{trace}") from None
            finally:
                run.end()

    def wants_stop(self) -> bool:
        return signals.received() > 0

    def close(self) -> None:
        if self._viewer is not None:
            self._viewer.close()


class _Run:
    """`events.Run`, on top of the learner's controls."""

    def __init__(self, controls: Controls) -> None:
        self._live: Controls | None = controls

    def end(self) -> None:
        self._live = None

    @property
    def _controls(self) -> Controls:
        if self._live is None:
            raise InputError("event.run works only inside the callback that got the event.")
        return self._live

    def stop(self) -> None:
        self._controls.stop()

    def log(self, **numbers: SupportsFloat) -> None:
        self._controls.log({name: float(value) for name, value in numbers.items()})

    def policy(self) -> policy.Policy:
        return policy.from_bytes(self._controls.policy_file())

    def call_envs(self, method: str, /, *args: Any, **kwargs: Any) -> None:
        if not isinstance(method, str):
            raise InputError(
                'call_envs takes the name of a method, as in call_envs("set_level", 2).'
            )
        self._controls.call_envs(method, env_calls.pack(args, kwargs))
