"""Settings as users give them: parsed, merged, dropped and compared."""

from collections.abc import Iterable, Mapping
from typing import Any

from paramserver.core.config import parsers as v
from paramserver.core.config.declarations import FIELDS, KEYWORDS, Schedule
from paramserver.core.config.hints import hint
from paramserver.core.errors import InputError

# Stands for code or objects that a file cannot hold. Whoever repeats the run gives them again.
UNSAVED = "<not saved>"
# No setting, but `unset` takes it: the fingerprint of the env's code that a run has stored.
ENV_CODE = "env_code"
HARMLESS_EDIT = f"If the edit changes no result, add --unset {ENV_CODE}."


def trusts_edits(given: Mapping[str, Any]) -> bool:
    return ENV_CODE in map(proper_name, parse({"unset": given.get("unset")}).get("unset", ()))


def highest(schedule: Schedule) -> float:
    return float(max(point[1] if isinstance(point, tuple) else point for point in schedule))


def parse(raw: Mapping[str, Any], where: str = "") -> dict[str, Any]:
    """Checked values under their proper names. None stands for "not given"."""
    given: dict[str, Any] = {}
    for key, value in raw.items():
        name = proper_name(key)
        if name not in FIELDS:
            raise unknown(key, FIELDS, where)
        if name in given:
            raise InputError(f"{name} is given twice{where}. Keep one.")
        if value is not None:
            given[name] = _parse_one(name, value, where)
    return given


def checked(name: str, parse: v.Parser, value: Any) -> Any:
    """The parsed value of a setting or an option, or an error that says what it must be."""
    try:
        return parse(value)
    except ValueError as error:
        raise InputError(f"{name} must be {error}, not {repr(value)[:200]}.") from None


def seeds(words: Iterable[str], seed: Any) -> list[int]:
    """Those of `--seeds`, which may have commas between them. `seed` is the value of `--seed`."""
    numbers = [parse({"seed": x})["seed"] for word in words for x in word.replace(",", " ").split()]
    if len(set(numbers)) < len(numbers) or (numbers and seed is not None):
        raise InputError("give each seed once, in --seeds.")
    return numbers


def merged(earlier: Mapping[str, Any], later: Mapping[str, Any]) -> dict[str, Any]:
    result = {**earlier, **later}
    for name in KEYWORDS:
        if isinstance(earlier.get(name), dict) and isinstance(later.get(name), dict):
            result[name] = {**earlier[name], **later[name]}
    return result


def without(values: Mapping[str, Any], unset: Iterable[str]) -> dict[str, Any]:
    """Each of `unset` is a setting, or one key of a setting, as in env_kwargs.size."""
    result = dict(values)
    for entry in unset:
        name, dot, key = entry.partition(".")
        if (name := proper_name(name)) not in (*FIELDS, ENV_CODE):
            raise unknown(name, FIELDS, " in unset")
        if dot and name not in KEYWORDS:
            raise InputError(f"unset has {entry}, but {name} has no keys. Unset all of it.")
        if not dot:
            result.pop(name, None)
            # It is then off, with all that needs it.
            if name in FIELDS and FIELDS[name].default is None:
                result = {k: value for k, value in result.items() if FIELDS[k].needs != name}
        elif isinstance(result.get(name), dict):
            result[name] = {k: value for k, value in result[name].items() if k != key}
    return result


def unsaved(values: Mapping[str, Any]) -> list[str]:
    """The settings, and the keys as in env_kwargs.size, for which a placeholder stands."""
    flat = dict(values)
    for name in KEYWORDS:
        if isinstance(values.get(name), dict):
            flat |= {f"{name}.{key}": value for key, value in values[name].items()}
    return [name for name, value in flat.items() if isinstance(value, str) and value == UNSAVED]


def not_stored(names: str) -> InputError:
    return InputError(
        f"this run's {names} was given in Python, in a form that its files cannot hold. "
        f"Give {names} again."
    )


def changed(before: Mapping[str, Any], now: Mapping[str, Any], names: Iterable[str]) -> list[str]:
    """Those of `names` that differ between two sets of settings, parsed or not."""
    old, new = (parse({name: side.get(name) for name in names}) for side in (before, now))
    return sorted({*differing(old, new), *differing(new, old)})


def differing(ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> list[str]:
    """The names in `ours` whose value `theirs` does not share. Both hold parsed settings."""
    return [name for name in ours if _text(ours[name]) != _text(theirs.get(name))]


def _text(value: Any) -> str:
    """Equal for equal settings, NaN included."""
    if isinstance(value, dict):
        return repr(sorted((repr(key), _text(item)) for key, item in value.items()) or None)
    value = None if isinstance(value, tuple) and not value else value
    return repr([*map(_text, value)] if isinstance(value, list) else value)


def proper_name(key: str) -> str:
    return key.strip().lstrip("-").lower().replace("-", "_")


def unknown(key: str, known: Iterable[str], where: str = "") -> InputError:
    return InputError(f"unknown setting {key}{where}. {hint(proper_name(key), known)}")


def _parse_one(name: str, value: Any, where: str) -> Any:
    if name in ("env", "eval_env") and not isinstance(value, type) and hasattr(value, "step"):
        raise InputError(
            f"{name} is an env instance, but every explorer builds its own. Pass a factory: "
            f"{name}=lambda: {type(getattr(value, 'unwrapped', value)).__name__}(...), or an id."
        )
    if isinstance(value, str) and value == UNSAVED:
        return value
    return checked(f"{name}{where}", FIELDS[name].parse, value)
