"""msgpack with NumPy arrays. Decoding runs no code and builds only plain values and arrays."""

import dataclasses
from collections.abc import Sized
from typing import Any, TypeVar

import msgpack
import numpy as np

from paramserver.core.arrays import Array
from paramserver.core.errors import InputError

# Bulk data travels as arrays, so honest input stays far below these limits.
MAX_ITEMS = 1_000_000
MAX_CONTAINER = 100_000

_DTYPES = {np.dtype(code).str for code in "?bBhHiIqQefd"}
# Python holds a file name that is not UTF-8 as text with surrogates.
_SURROGATES = "surrogatepass"
_Container = TypeVar("_Container", bound=Sized)


class DecodeError(InputError):
    """The bytes are not something that `encode` wrote."""


class UnknownFieldError(DecodeError):
    """The content is whole, but has a field that this release does not know."""


def encode(value: Any) -> bytes:
    """Dataclasses become maps, tuples lists, and NumPy scalars Python numbers."""
    data: bytes = msgpack.packb(value, default=_plain, unicode_errors=_SURROGATES)
    return data


def decode(data: bytes | bytearray | memoryview) -> Any:
    """The inverse of `encode`. Arrays come back read-only."""
    items = 0

    def count(container: _Container) -> _Container:
        nonlocal items
        items += len(container) + 1
        if items > MAX_ITEMS:
            raise ValueError(f"it holds more than {MAX_ITEMS:,} values")
        return container

    try:
        return msgpack.unpackb(
            data,
            unicode_errors=_SURROGATES,
            object_hook=lambda fields: _restore(count(fields)),
            list_hook=count,
            max_array_len=MAX_CONTAINER,
            max_map_len=MAX_CONTAINER,
        )
    except (ValueError, TypeError, OverflowError, msgpack.UnpackException) as error:
        raise DecodeError(str(error) or "it is not msgpack") from None


def blobs(items: list[bytes]) -> Array:
    """A column of byte strings of any length."""
    return np.fromiter(items, object, len(items))


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray) and value.dtype.str in _DTYPES:
        raw = np.ascontiguousarray(value).reshape(-1).view(np.uint8).data
        return {"__array__": [value.dtype.str, value.shape, raw]}
    if isinstance(value, np.ndarray) and all(type(item) is bytes for item in value.flat):
        return {"__blobs__": [np.array([len(item) for item in value], np.int64), b"".join(value)]}
    if isinstance(value, np.generic):
        return value.item()
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    raise TypeError(f"a {type(value).__name__} cannot be stored as msgpack")


def _restore(fields: dict[str, Any]) -> Any:
    if "__array__" in fields:
        dtype, shape, raw = fields["__array__"]
        if dtype not in _DTYPES:
            raise ValueError("it holds an array of an unknown type")
        return np.frombuffer(raw, dtype).reshape(shape)
    if "__blobs__" in fields:
        lengths, raw = fields["__blobs__"]
        if not isinstance(lengths, np.ndarray) or lengths.dtype != np.int64 or lengths.ndim != 1:
            raise ValueError("it holds a broken column of byte strings")
        if type(raw) is not bytes or (lengths < 0).any() or sum(lengths.tolist()) != len(raw):
            raise ValueError("it holds a broken column of byte strings")
        ends = lengths.cumsum().tolist()
        return blobs([raw[start:end] for start, end in zip([0, *ends], ends, strict=False)])
    return fields
