"""SIGINT, SIGTERM, SIGUSR1 and SIGHUP ask for an orderly stop."""

import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

STOPS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP)
# Signals this close together are one, which came by two routes.
_SAME_SIGNAL_SECONDS = 1.0
_received: list[float] = []
_names: list[str] = []
_final: str | None = None
_calls: list[Callable[[], None]] = []
_depth = 0
_may_raise = False


class SecondSignal(BaseException):
    """A second signal came inside an `interruptible` block."""


def _count(number: int, _: object) -> None:
    _names.append(signal.Signals(number).name)
    note(_names[-1])
    for call in _calls if len(_names) == 1 else ():
        call()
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


@contextmanager
def calling(call: Callable[[], None]) -> Iterator[None]:
    """Calls it at the first stop signal inside the block, since a kill may follow at once."""
    _calls.append(call)
    try:
        yield
    finally:
        _calls.remove(call)


def received() -> int:
    """How many stop signals have come since catching began."""
    return len(_received)


def latest() -> str | None:
    """The name of the last stop signal since catching began."""
    return _names[-1] if _names else None


def note(name: str | None) -> None:
    """Ctrl-C stops one job. Any other signal means that this process is about to be ended."""
    global _final
    if name in ("SIGTERM", "SIGUSR1", "SIGHUP"):
        _final = name


def final() -> str | None:
    """The signal after which this process must start no further job."""
    return _final


def forget() -> None:
    _received.clear()
    _names.clear()


@contextmanager
def catching() -> Iterator[None]:
    """Counts the stop signals in place of their usual handling. Blocks may nest."""
    global _depth
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    stops = [stop for stop in STOPS if not (nohup and stop == signal.SIGHUP)]
    before = {stop: signal.signal(stop, _count) for stop in stops}
    _depth += 1
    try:
        yield
    finally:
        _depth -= 1
        for stop, handler in before.items():
            signal.signal(stop, signal.SIG_DFL if handler is None else handler)
        if not _depth:
            forget()
