"""Arguments of a callback's calls on the envs. They are stored in checkpoints, so never pickled."""

import heapq
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from paramserver.core.arrays import Array
from paramserver.core.comm.messages import Call
from paramserver.core.errors import InputError
from paramserver.core.formats import codec, from_dict
from paramserver.core.policy import policy

# What a run keeps of each method's calls.
MAX_CALLS, MAX_BYTES = 1000, 16 * 2**20


class CallHistory:
    """The calls that a restarted or resumed env is given again, in their order.

    Of each method, it keeps the latest within the limits above, and always the very last.
    """

    def __init__(self, calls: Iterable[Call] = ()) -> None:
        self._calls: dict[str, deque[tuple[int, Call]]] = {}
        self._bytes: Counter[str] = Counter()
        self._count = 0
        for call in calls:
            self.add(call)

    def add(self, call: Call) -> bool:
        """Returns whether an older call was dropped."""
        kept = self._calls.setdefault(call.method, deque())
        kept.append((self._count, call))
        self._count, before = self._count + 1, len(kept)
        self._bytes[call.method] += len(call.arguments)
        while len(kept) > MAX_CALLS or (self._bytes[call.method] > MAX_BYTES and len(kept) > 1):
            self._bytes[call.method] -= len(kept.popleft()[1].arguments)
        return len(kept) < before

    def __iter__(self) -> Iterator[Call]:
        return (call for _, call in heapq.merge(*self._calls.values()))

    def __bool__(self) -> bool:
        return bool(self._calls)


def pack(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bytes:
    try:
        data = codec.encode(tag([list(args), kwargs]))
        unpack(data)
    except (TypeError, ValueError, OverflowError) as error:
        raise InputError(
            f"call_envs cannot send its arguments: {error}. Pass numbers, text, arrays, "
            "policies, and lists, tuples or dicts of them."
        ) from None
    return data


def unpack(data: bytes) -> tuple[list[Any], dict[str, Any]]:
    args, kwargs = untag(codec.decode(data))
    return args, kwargs


def pack_all(calls: Iterable[Call]) -> Array:
    """A run's calls as one column, since a long run has more than a list may hold."""
    return codec.blobs([codec.encode(call) for call in calls])


def unpack_all(column: Iterable[bytes]) -> list[Call]:
    return [from_dict.build(Call, codec.decode(call)) for call in column]


def tag(value: Any) -> Any:
    """In a form that keeps tuples, any keys and policies through msgpack."""
    if isinstance(value, policy.Policy):
        return ["policy", policy.to_bytes(value)]
    if isinstance(value, dict):
        return ["dict", [tag(item) for item in value.items()]]
    if isinstance(value, list | tuple):
        return ["list" if isinstance(value, list) else "tuple", [tag(item) for item in value]]
    if hasattr(value, "__dataclass_fields__"):
        raise TypeError(f"a {type(value).__name__} cannot be stored as msgpack")
    return value


def untag(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return value.copy()
    if not isinstance(value, list):
        return value
    kind, content = value
    if kind == "policy":
        return policy.from_bytes(content)
    return {"dict": dict, "list": list, "tuple": tuple}[kind](map(untag, content))
