"""Reads and writes settings as TOML."""

import sys
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from paramserver.core.config import parsers, settings
from paramserver.core.config.settings import UNSAVED
from paramserver.core.errors import InputError
from paramserver.core.formats import files, migrations

MAX_BYTES = 2**20


def read(path: Path) -> dict[str, Any]:
    try:
        raw = tomllib.loads(files.read_bytes(path, MAX_BYTES).decode("utf-8-sig"))
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        raise InputError(
            f"{path} is not valid TOML: {error}. Write one setting a line, with text in plain "
            'quotes: env = "Pendulum-v1"'
        ) from None
    version = migrations.check_version("config", raw.pop("format_version", 1), path)
    raw = migrations.migrate("config", version, raw)
    for key, value in raw.items():
        if isinstance(value, dict) and settings.proper_name(key) not in settings.FIELDS:
            raise InputError(
                f"{path} has a table [{key}], but settings are flat. Remove that line."
            )
    return settings.parse(raw, f" in {path}")


def dumps(described: Mapping[str, Any]) -> str:
    import tomli_w

    return tomli_w.dumps({"format_version": migrations.VERSIONS["config"], **described})


def describe(given: Mapping[str, Any]) -> dict[str, Any]:
    """Settings as a file can hold them."""
    stated = {name: value for name, value in given.items() if value is not None and value != ()}
    return {name: _describe(value) for name, value in stated.items()}


def _describe(value: Any) -> Any:
    if callable(value):
        return _import_name(value) or UNSAVED
    if isinstance(value, dict):
        if _fits_toml(value):
            return value
        # None and tuples have no TOML form, but survive as a Python literal.
        try:
            return repr(value) if parsers.keywords(repr(value)) == value else UNSAVED
        except ValueError:
            return UNSAVED
    if isinstance(value, tuple) and isinstance(value[0], float) and value[0] == value[1]:
        return value[0]
    return value


def _import_name(function: Any) -> str | None:
    module, name = getattr(function, "__module__", None), getattr(function, "__qualname__", "")
    found = module != "__main__" and getattr(sys.modules.get(str(module)), name, None) is function
    return f"{module}:{name}" if found else None


def _fits_toml(value: Any) -> bool:
    if type(value) is dict:
        return all(type(key) is str and _fits_toml(item) for key, item in value.items())
    if type(value) is list:
        return all(map(_fits_toml, value))
    return type(value) in (str, int, float, bool)
