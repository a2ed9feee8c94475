"""SIGINT, SIGTERM and SIGUSR1 ask for an orderly stop."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

STOPS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)
_received: list[int] = []
_depth = 0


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
    before = {
        stop: signal.signal(stop, lambda number, _: _received.append(number)) for stop in STOPS
    }
    _depth += 1
    try:
        yield
    finally:
        _depth -= 1
        for stop, handler in before.items():
            signal.signal(stop, signal.SIG_DFL if handler is None else handler)
        if not _depth:
            forget()
