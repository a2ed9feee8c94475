"""The settings that a search varies, and the values that each may take."""

import json
import math
import os
import tomllib
from collections.abc import Mapping
from importlib import resources
from pathlib import Path
from typing import Any

from paramserver.client.text import as_typed
from paramserver.core.config import settings, toml_file
from paramserver.core.config.declarations import FIELDS, having
from paramserver.core.config.traits import Trait
from paramserver.core.errors import InputError

# Each is a list of choices, or a range of `low`, `high` and `log`. A range of integers has
# integers at both ends. A name such as env_kwargs.size is one key of a setting.
Space = dict[str, Any]

_KEYWORDS = ("env_kwargs", "algo_kwargs")
_FORMS = "a list of choices such as [64, 256], or a range such as { low = 1e-4, high = 1e-2 }"
# A range whose ends are this many times apart is logarithmic, unless it says otherwise.
_WIDE = 100
# The choice that leaves a setting off.
OFF = "none"


def default(resolved: Mapping[str, Any]) -> Space:
    """For a run that has these settings. It includes their values."""
    raw = tomllib.loads(resources.files(__package__).joinpath("spaces.toml").read_text())
    space = parse({k: v for k, v in (raw | raw.get(resolved["algo"], {})).items() if k in resolved})
    for name, value in point_of(space, resolved).items():
        values = space[name]
        if isinstance(values, list):
            space[name] = values if value in values else [*values, value]
        elif isinstance(value, int | float) and (value > 0 or not values["log"]):
            values |= {"low": min(values["low"], value), "high": max(values["high"], value)}
    return space


def point_of(space: Space, resolved: Mapping[str, Any]) -> dict[str, Any]:
    """A run's value of each of the space's names, spelt as the space's own choice if it is one.

    A key such as env_kwargs.size that the run does not give is left out.
    """
    point = {}
    for name, values in space.items():
        setting, dot, key = name.partition(".")
        value = resolved.get(setting, OFF)
        if dot:
            keywords = settings.parse({setting: resolved.get(setting)}).get(setting)
            if not isinstance(keywords, dict) or key not in keywords:
                continue
            value = keywords[key]
        choices = values if isinstance(values, list) else ()
        alike = (choice for choice in choices if are_alike({name: choice}, {name: value}))
        point[name] = next(alike, json.loads(json.dumps(value, default=repr)))
    return point


def are_alike(a: Mapping[str, Any], b: Mapping[str, Any]) -> bool:
    """Whether two points stand for the same settings."""
    ours, theirs = applied({}, a), applied({}, b)
    return not settings.differing(ours, theirs) and not settings.differing(theirs, ours)


def contains(space: Space, point: Mapping[str, Any]) -> bool:
    def has(values: Any, value: Any) -> bool:
        if isinstance(values, list):
            return value in values
        kinds = (int,) if type(values["low"]) is int else (int, float)
        return type(value) in kinds and bool(values["low"] <= value <= values["high"])

    return point.keys() == space.keys() and all(has(space[k], v) for k, v in point.items())


def read(source: Any) -> Space:
    """From a TOML file, or a dict of the same form."""
    if isinstance(source, Mapping):
        return parse(source)
    if not isinstance(source, str | os.PathLike):
        raise InputError(
            f"space must be a TOML file or a dict, in which each setting has {_FORMS}."
        )
    path = Path(source).expanduser()
    return parse(toml_file.load(path, 'activation_fn = ["relu", "tanh"]'), f" in {path}")


def parse(raw: Mapping[str, Any], where: str = "") -> Space:
    flat = []
    for key, value in raw.items():
        name, dot, inner = str(key).partition(".")
        if (name := settings.proper_name(name)) not in FIELDS:
            raise settings.unknown(str(key), FIELDS, where)
        if name in _KEYWORDS and (dot or isinstance(value, Mapping)):
            entries = {inner: value} if dot else value
            flat += [(f"{name}.{entry}", values) for entry, values in entries.items()]
        elif dot or name not in having(Trait.SEARCHED):
            raise InputError(
                f"{key}{where} cannot be searched. Keep to the settings of learning and of the "
                "networks, and to single keys such as env_kwargs.size."
            )
        else:
            flat.append((name, value))
    if not flat or len(dict(flat)) < len(flat):
        raise InputError(f"the space{where} must name at least one setting, and each only once.")
    return {name: _values(name, value, where) for name, value in flat}


def _values(name: str, value: Any, where: str) -> Any:
    if isinstance(value, Mapping):
        return _range(name, {str(key).lower(): item for key, item in value.items()}, where)
    if not isinstance(value, list | tuple) or not value:
        raise InputError(f"{name}{where} must be {_FORMS}. Give a fixed value as a plain setting.")
    try:
        choices = json.loads(json.dumps(value, allow_nan=False))
    except (TypeError, ValueError):
        raise InputError(
            f"the choices of {name}{where} must be numbers, text, or lists of them. Name code as "
            "module:name."
        ) from None
    if len(set(map(repr, choices))) < len(choices):
        raise InputError(
            f"{name}{where} has a choice twice. Where one value is itself a list, write "
            "[[64, 64], [256, 256]]."
        )
    for choice in choices:
        settings.parse(as_settings({name: choice}), where)
    return choices


def _range(name: str, given: dict[str, Any], where: str) -> dict[str, Any]:
    ends: tuple[Any, Any] = given.get("low"), given.get("high")
    are_numbers = all(type(end) in (int, float) and math.isfinite(end) for end in ends)
    if given.keys() - {"low", "high", "log"} or not are_numbers or given["low"] >= given["high"]:
        raise InputError(
            f"the range of {name}{where} needs two numbers, low below high, and may have log, as "
            "in { low = 1e-4, high = 1e-2, log = true }."
        )
    low, high = given["low"], given["high"]
    parsed = [settings.parse(as_settings({name: end}), where).get(name, end) for end in ends]
    if not all(type(end[0] if isinstance(end, tuple) else end) is int for end in parsed):
        low, high = float(low), float(high)
    else:
        low, high = int(low), int(high)
    log = given.get("log", 0 < _WIDE * low <= high)
    if type(log) is not bool or (log and low <= 0):
        raise InputError(
            f"log for {name}{where} must be true or false, and true needs a low above 0."
        )
    return {"low": low, "high": high, "log": log}


def as_settings(point: Mapping[str, Any]) -> dict[str, Any]:
    """A value for each name of a space, as the settings that it stands for."""
    found: dict[str, Any] = {}
    for key, value in point.items():
        name, dot, inner = key.partition(".")
        if not _is_off(key, value):
            found[name] = found.get(name, {}) | {inner: value} if dot else value
    return found


def applied(base: Mapping[str, Any], point: Mapping[str, Any]) -> dict[str, Any]:
    """The parsed settings `base`, at this point. What is off takes its own options with it."""
    off = [name for name, value in point.items() if _is_off(name, value)]
    both = settings.merged(base, settings.parse(as_settings(point)))
    return settings.without(both, off + ["noise_scale"] * (point.get("action_noise") == OFF))


def _is_off(name: str, value: Any) -> bool:
    is_word = value is None or (isinstance(value, str) and value.strip().lower() == OFF)
    # For action_noise it is a value, and in env_kwargs the env's own business.
    return is_word and name != "action_noise" and "." not in name


def first_point(space: Space) -> dict[str, Any]:
    return {name: v[0] if isinstance(v, list) else v["low"] for name, v in space.items()}


def lines(space: Space) -> list[str]:
    def text(values: Any) -> str:
        if isinstance(values, list):
            return "one of " + "; ".join(map(as_typed, values))
        kind = "whole numbers " if type(values["low"]) is int else ""
        return f"{kind}from {values['low']:g} to {values['high']:g}{', log scale' * values['log']}"

    return [f"  {name:<20} {text(values)}" for name, values in space.items()]
