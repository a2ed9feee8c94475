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


def env_slot() -> EnvSlot:
    """The slot of the env being built. Call it in a factory or in an env's constructor."""
    return _current.get()


@contextmanager
def building(slot: EnvSlot) -> Iterator[None]:
    token = _current.set(slot)
    try:
        yield
    finally:
        _current.reset(token)
