"""Turns decoded maps back into the frozen dataclasses that they were, checking each type."""

import dataclasses
import functools
import types
import typing
from collections.abc import Callable
from typing import Any, TypeVar

from paramserver.core.formats.codec import DecodeError, UnknownFieldError

T = TypeVar("T")


def build(cls: type[T], fields: Any) -> T:
    """An instance of a dataclass or a TypedDict. A field that is left out takes its default."""
    try:
        builders = _builders(typing.cast(Any, cls))
        if unknown := fields.keys() - builders.keys():
            raise UnknownFieldError(f"{cls.__name__} has no field {min(map(str, unknown))[:100]}")
        return cls(**{name: builders[name](value) for name, value in fields.items()})
    except (AttributeError, KeyError, TypeError) as error:
        raise DecodeError(f"it is not a valid {cls.__name__}: {error}") from None


@functools.cache
def _builders(cls: Any) -> dict[str, Callable[[Any], Any]]:
    return {name: _builder(hint) for name, hint in typing.get_type_hints(cls).items()}


def _builder(hint: Any) -> Callable[[Any], Any]:
    origin, arguments = typing.get_origin(hint) or hint, typing.get_args(hint)
    if hint is Any:
        return lambda value: value
    if dataclasses.is_dataclass(hint) or typing.is_typeddict(hint):
        return functools.partial(build, hint)
    if origin in (types.UnionType, typing.Union):
        kinds = [kind for kind in arguments if kind is not types.NoneType]
        inner = _builder(kinds[0] if len(kinds) == 1 else Any)
        return lambda value: None if value is None else inner(value)
    if origin is typing.Literal:
        return lambda value: {choice: choice for choice in arguments}[value]
    if origin in (list, tuple):
        item = _builder(arguments[0] if arguments else Any)
        return lambda value: origin(map(item, _checked((list, tuple), value)))
    if origin is dict:
        item = _builder(arguments[1] if arguments else Any)
        return lambda value: {key: item(entry) for key, entry in value.items()}
    return functools.partial(_checked, (int, float) if hint is float else origin)


def _checked(kind: Any, value: Any) -> Any:
    if not isinstance(value, kind):
        raise TypeError(f"a field holds a {type(value).__name__}")
    return value
