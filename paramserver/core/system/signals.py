"""SIGINT, SIGTERM and SIGUSR1 ask for an orderly stop."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

STOPS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)
# Signals this close together are one, which came by two routes.
_SAME_SIGNAL_SECONDS = 1.0
_received: list[float] = []
_depth = 0
_may_raise = False


class SecondSignal(BaseException):
    """A second signal came inside an `interruptible` block."""


def _count(*_: object) -> None:
    if not _received or time.monotonic() > _received[-1] + _SAME_SIGNAL_SECONDS:
        _received.append(time.monotonic())
        if _may_raise and len(_received) > 1:
            raise SecondSignal


@contextmanager
def interruptible() -> Iterator[None]:
    """Around a user's code, which may never return. The second signal is spent on leaving it."""
    global _may_raise
    _may_raise = threading.current_thread() is threading.main_thread()
    try:
        yield
    except SecondSignal:
        _received.pop()
        raise
    finally:
        _may_raise = False


def received() -> int:
    """How many stop signals have come since catching began."""
    return len(_received)


def forget() -> None:
    _received.clear()


@contextmanager
def catching() -> Iterator[None]:
    """Counts the stop signals in place of their usual handling. Blocks may nest."""
    global _depth
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = {stop: signal.signal(stop, _count) for stop in STOPS}
    _depth += 1
    try:
        yield
    finally:
        _depth -= 1
        for stop, handler in before.items():
            signal.signal(stop, signal.SIG_DFL if handler is None else handler)
        if not _depth:
            forget()
