"""Lets an env find out which copy it is."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple


class EnvSlot(NamedTuple):
    """`number` is unique in the job, and counts from 0 over the training envs first."""

    number: int
    evaluation: bool


_current = ContextVar("env_slot", default=EnvSlot(0, False))  # noqa: B039
_timeout: ContextVar[float | None] = ContextVar("env_timeout", default=None)


def env_slot() -> EnvSlot:
    """The slot of the env being built. Call it in a factory or in an env's constructor."""
    return _current.get()


def timeout() -> float | None:
    """The seconds that one call of the env being built may take."""
    return _timeout.get()


@contextmanager
def building(slot: EnvSlot, seconds: float = 0) -> Iterator[None]:
    token, of_timeout = _current.set(slot), _timeout.set(seconds or None)
    try:
        yield
    finally:
        _timeout.reset(of_timeout)
        _current.reset(token)
