"""Reads and writes settings as TOML."""

import contextlib
import math
import re
import sys
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from paramserver.core.config import parsers, settings
from paramserver.core.config.declarations import FIELDS
from paramserver.core.config.settings import UNSAVED
from paramserver.core.errors import InputError
from paramserver.core.formats import files, migrations

MAX_BYTES = 2**20
# Larger keyword arguments are stored as one piece of text, and above that not at all.
_MOST_VALUES, _DEEPEST, _LONGEST_TEXT = 10_000, 20, 2**24


def load(path: Path, example: str = 'env = "Pendulum-v1"') -> dict[str, Any]:
    try:
        return tomllib.loads(files.read_bytes(path, MAX_BYTES).decode("utf-8-sig"))
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        raise InputError(
            f"{path} is not valid TOML: {error}. Write one setting a line, with text in plain "
            f"quotes: {example}"
        ) from None


def read(path: Path) -> dict[str, Any]:
    raw = load(path)
    # A file that was written by hand has no version, and means today's defaults.
    version = raw.pop("format_version", migrations.VERSIONS["config"])
    migrations.check_version("config", version, path)
    raw = migrations.migrate("config", version, raw)
    for key, value in raw.items():
        if isinstance(value, dict) and settings.proper_name(key) not in FIELDS:
            raise InputError(
                f"{path} has a table [{key}], but settings are flat. Remove that line."
            )
    return settings.parse(raw, f" in {path}")


def dumps(described: Mapping[str, Any], reasons: Mapping[str, str] | None = None) -> str:
    """Each of the `reasons` stands as a comment above its setting."""
    import tomli_w

    values = {"format_version": migrations.VERSIONS["config"], **writable(described)}
    comments = {name: f"# {reason}:\n" for name, reason in (reasons or {}).items()}
    tables_last = sorted(values, key=lambda name: isinstance(values[name], dict))
    return "".join(comments.get(k, "") + tomli_w.dumps({k: values[k]}) for k in tables_last)


def writable(described: Mapping[str, Any]) -> dict[str, Any]:
    """With a placeholder for each value that `read` could not take. A checkpoint holds those."""
    import tomli_w

    result, room = dict(described), MAX_BYTES - 200
    texts = {name: tomli_w.dumps({name: value}) + "\n" for name, value in described.items()}
    for name in sorted(texts, key=lambda name: len(texts[name])):
        size = len(texts[name].encode(errors="replace"))
        if not _is_utf8(texts[name]) or size > room - 100 * len(texts):
            result[name], size = UNSAVED, 0
        room -= size
    return result


def describe(given: Mapping[str, Any]) -> dict[str, Any]:
    """Settings as a file can hold them."""
    stated = {name: value for name, value in given.items() if value is not None}
    stated = {k: value for k, value in stated.items() if type(value) is not tuple or value}
    return {name: _describe(value) for name, value in stated.items()}


def _describe(value: Any) -> Any:
    if callable(value) or hasattr(value, "apply") or hasattr(value, "act"):
        return _import_name(value) or UNSAVED
    if isinstance(value, dict):
        if (whole := _keywords(value)) is not None:
            return whole
        marked = {key: item if _keywords({key: item}) else UNSAVED for key, item in value.items()}
        return _keywords(marked) or UNSAVED
    if isinstance(value, tuple) and any(map(callable, value)):
        names = tuple(map(_describe, value))
        return UNSAVED if UNSAVED in names else names
    if isinstance(value, tuple) and isinstance(value[0], float) and len(set(value)) == 1:
        return value[0]
    return value


def _keywords(value: dict[str, Any]) -> dict[str, Any] | str | None:
    """None if they cannot be stored."""
    if _toml_values(value, _DEEPEST) <= _MOST_VALUES:
        return value
    # None, tuples and huge integers have no TOML form, but survive as a Python literal.
    with contextlib.suppress(ValueError, RecursionError):
        text = ascii(value)
        if len(text) <= _LONGEST_TEXT and parsers.keywords(text) == value:
            return text
    return None


def _import_name(function: Any) -> str | None:
    module, name = getattr(function, "__module__", None), getattr(function, "__qualname__", "")
    found = module != "__main__" and getattr(sys.modules.get(str(module)), name, None) is function
    return f"{module}:{name}" if found else None


def _toml_values(value: Any, depth: int) -> float:
    """How many values it holds, or inf unless TOML and msgpack would both give it back."""
    if type(value) is dict and depth:
        # The codec marks its arrays with keys such as __array__.
        plain = all(type(key) is str and _is_utf8(key) and key[:2] != "__" for key in value)
        return _toml_values(list(value.values()), depth) if plain else math.inf
    if type(value) is list and depth:
        return 1 + sum(_toml_values(item, depth - 1) for item in value)
    if type(value) is int:
        return 1 if abs(value) < 2**63 else math.inf
    fits = type(value) in (float, bool) or (type(value) is str and _is_utf8(value))
    return 1 if fits else math.inf


def _is_utf8(text: str) -> bool:
    return not re.search("[\ud800-\udfff]", text)
