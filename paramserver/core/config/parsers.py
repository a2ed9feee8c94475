"""Parsers for settings. Each takes a flag's text, a TOML value or a Python value.

A parser raises `ValueError` with what it expects, to finish the sentence "X must be ...".
"""

import ast
import json
import math
import numbers
import os
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

Parser = Callable[[Any], Any]
_LARGEST = 10**15
_MOST_POINTS = 100
COLUMN_ROLES = (
    "observation",
    "action",
    "reward",
    "episode",
    "time",
    "terminated",
    "truncated",
    "info",
)
# The parsers whose flags take several words.
OF_WORDS: set[Parser] = set()


def _of_words(parser: Parser) -> Parser:
    OF_WORDS.add(parser)
    return parser


def number(low: float = -math.inf, high: float = math.inf, *, above: bool = False) -> Parser:
    limits = [f"{'above' if above else 'at least'} {low:g}"] if low > -math.inf else []
    limits += [f"at most {high:g}"] if high < math.inf else []
    expected = ", ".join(["a number", *limits])

    def parse(value: Any) -> float:
        result = _float(value)
        if not (math.isfinite(result) and low <= result <= high) or (above and result == low):
            raise ValueError(expected)
        return result

    return parse


def integer(low: int, high: int = _LARGEST) -> Parser:
    def parse(value: Any) -> int:
        result = _float(value)
        if not (result.is_integer() and low <= result <= high):
            top = f" and at most {high:,}" if high < _LARGEST or result > high else ""
            raise ValueError(f"a whole number of at least {low}{top}")
        return int(result)

    return parse


def image_size(value: Any) -> int:
    """The convolutions need 8 pixels."""
    try:
        return 0 if _float(value) == 0 else integer(8)(value)
    except ValueError:
        raise ValueError("the pixels to keep of an image's side, from 8 on, or 0 for all") from None


def _float(value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, str | numbers.Real):
        return math.nan
    try:
        return float(value)
    except (ValueError, OverflowError):
        return math.nan


def boolean(value: Any) -> bool:
    word = str(value).strip().lower()
    if word not in ("true", "false", "yes", "no", "on", "off", "1", "0"):
        raise ValueError("true or false")
    return word in ("true", "yes", "on", "1")


def word(*choices: str) -> Parser:
    """A name in any case. With no `choices`, any name."""

    def parse(value: Any) -> str:
        result = value.strip().lower().replace("_", "-") if isinstance(value, str) else ""
        if not result or (choices and result not in choices):
            raise ValueError(f"one of {', '.join(choices)}" if choices else "a name")
        return result

    return parse


def device(value: Any) -> str:
    name = str(value).strip().lower()
    if not re.fullmatch(r"auto|cpu|cuda(:[0-9]{1,3})?", name):
        raise ValueError("auto, cpu or cuda:N")
    return name


def or_word(word: str, parser: Parser) -> Parser:
    def parse(value: Any) -> Any:
        if isinstance(value, str) and value.strip().lower() == word:
            return word
        try:
            return parser(value)
        except ValueError as error:
            raise ValueError(f"{word}, or {error}") from None

    return parse


@_of_words
def schedule(value: Any) -> tuple[Any, ...]:
    """Values at even distances over the run, or (progress, value) points. One value is constant."""
    _refuse_decimal_comma(value, "[start, end]")
    if isinstance(value, str) and re.match(r"\s*[\[(]\s*[\[(]", value):
        value = _literal(value)
    items = list(value.items()) if isinstance(value, Mapping) else _items(value)
    points = [item.split(":") if isinstance(item, str) else _items(item) for item in items]
    widths = {len(point) for point in points}
    try:
        if widths not in ({1}, {2}) or len(points) > _MOST_POINTS:
            raise ValueError
        values = [number(0)(point[-1]) for point in points]
        places = [number(0, 1)(point[0]) for point in points if widths == {2}]
        if places != sorted(places) or len(places) == 1:
            raise ValueError
    except ValueError:
        raise ValueError(
            f"a number, at least 0, or a schedule of up to {_MOST_POINTS}: [start, end], more "
            "values at even distances, or points in order from 0 to 1, as in 0:3e-4 0.8:3e-4 1:0"
        ) from None
    if places:
        return tuple(zip(places, values, strict=True))
    return tuple(values) if len(set(values)) > 1 else (values[0], values[0])


@_of_words
def entropy_weight(value: Any) -> Any:
    """A number, a schedule, auto, or Stable-Baselines3's auto_X, which learns it from X on."""
    if isinstance(value, str) and value.strip().lower().startswith("auto_"):
        return f"auto_{number(0, above=True)(value.strip()[5:]):g}"
    result = or_word("auto", schedule)(value)
    is_constant = isinstance(result[0], float) and len(set(result)) == 1
    return result[0] if is_constant else result


@_of_words
def callbacks(value: Any) -> Any:
    """One, or a tuple of several."""
    items = map(code, value if isinstance(value, list | tuple) else [value])
    each = tuple(one for x in items for one in (x.split() if isinstance(x, str) else [x]))
    return each[0] if len(each) == 1 else each


def _items(value: Any) -> list[Any]:
    if isinstance(value, str):
        return re.findall(r"[^\s,\[\]()'\"]+", value)
    if isinstance(value, Iterable) and not isinstance(value, Mapping):
        return list(value)
    return [value]


def several(parser: Parser, example: str, most: int) -> Parser:
    @_of_words
    def parse(value: Any) -> tuple[Any, ...]:
        items = _items(value)
        try:
            if not 1 <= len(items) <= most:
                raise ValueError(f"present, and there are at most {most}")
            return tuple(map(parser, items))
        except ValueError as error:
            raise ValueError(f"a list such as {example}, where each is {error}") from None

    return parse


def number_range(parser: Parser) -> Parser:
    """A low and a high number. One stands for the same number twice."""

    @_of_words
    def parse(value: Any) -> tuple[float, float]:
        _refuse_decimal_comma(value, "[low, high]")
        items = _items(value)
        try:
            parsed = [parser(item) for item in items[:2]]
        except ValueError as error:
            raise ValueError(f"{error}, or two as [low, high]") from None
        if len(items) not in (1, 2) or parsed[0] > parsed[-1]:
            raise ValueError("one number, or two as [low, high]")
        return parsed[0], parsed[-1]

    return parse


def _refuse_decimal_comma(value: Any, as_list: str) -> None:
    """0,5 could be one number or two."""
    if isinstance(value, str) and re.fullmatch(r"\s*0,\d+\s*", value):
        raise ValueError(f"written with a decimal point, or as {as_list} with the brackets")


def text(value: Any) -> str:
    if not isinstance(value, str) or not value.strip():
        raise ValueError("text")
    return value.strip()


def path(value: Any) -> str:
    if not isinstance(value, str | os.PathLike) or not str(value).strip() or "\0" in str(value):
        raise ValueError("a path")
    return os.path.expanduser(os.fspath(value))


@_of_words
def paths(value: Any) -> str | tuple[str, ...]:
    """One, or a tuple of several."""
    each = tuple(map(path, value if isinstance(value, list | tuple) and value else [value]))
    return each[0] if len(each) == 1 else each


@_of_words
def columns(value: Any) -> dict[str, list[str]]:
    """The names for each role. Those of one part of a Dict are under `role.key`."""
    if _is_dict_text(value):
        value = _literal(value)
    elif isinstance(value, str):
        before, *pairs = re.split(r"(?:^|\s)([\w.]+)\s*=", value)
        names = (text.split(",") for text in pairs[1::2])
        is_plain = not before.strip() and len(set(pairs[::2])) == len(pairs) // 2
        value = dict(zip(pairs[::2], names, strict=True)) if is_plain else None
    if not isinstance(value, Mapping):
        raise ValueError("each role once with its columns, as in observation=a,b action=c reward=d")
    found: dict[str, list[str]] = {}
    for key, given in value.items():
        role, dot, part = str(key).strip().partition(".")
        if (role := role.lower().removesuffix("s")) not in COLUMN_ROLES:
            raise ValueError(f"columns for these roles: {', '.join(COLUMN_ROLES)}")
        if isinstance(given, Mapping):
            found |= columns({f"{key}.{inner}": names for inner, names in given.items()})
        else:
            each = given if isinstance(given, Iterable) and not isinstance(given, str) else [given]
            stripped = (str(name).strip() for name in each if name is not None)
            found[role + dot + part] = list(filter(None, stripped))
    return found


@_of_words
def limits(value: Any) -> dict[str, float]:
    if _is_dict_text(value):
        value = _literal(value)
    elif isinstance(value, str):
        pairs = [
            word.rstrip(",").rpartition("=") for word in re.sub(r"\s*=\s*", "=", value).split()
        ]
        value = {key: most for key, _, most in pairs}
        value = value if len(value) == len(pairs) else None
    try:
        if not value or not isinstance(value, Mapping):
            raise ValueError
        return {text(key): number()(most) for key, most in value.items()}
    except ValueError:
        raise ValueError(
            "keys of info, each once with a number, as in too_hot=5 wear=0.5"
        ) from None


def controller(value: Any) -> Any:
    if hasattr(value, "predict") and hasattr(value, "act"):
        return value
    return path(value) if isinstance(value, os.PathLike) else code(value)


def code(value: Any) -> Any:
    if not callable(value) and not (isinstance(value, str) and value.strip()):
        raise ValueError("a name such as module:function, or in Python a callable")
    return value.strip() if isinstance(value, str) else value


def algorithm(value: Any) -> Any:
    """Only a built-in one's name may be in any case."""
    if isinstance(value, type) or (isinstance(value, str) and ":" in value):
        return code(value)
    if not isinstance(value, str) or not value.strip():
        raise ValueError("a name such as sac or module:Class, or in Python a class")
    return word()(value)


def network(value: Any) -> Any:
    is_name = isinstance(value, str) and ":" in value
    if not (is_name or callable(value) or hasattr(value, "apply")):
        raise ValueError("a name such as module:Encoder, or in Python a module or a class")
    return value.strip() if isinstance(value, str) else value


@_of_words
def keywords(value: Any) -> dict[str, Any]:
    """A dict, as such or written as JSON, as a Python literal, or as `key=value` words."""
    if _is_dict_text(value):
        value = _literal(value)
    elif isinstance(value, str | list):
        words = [value] if isinstance(value, str) else value
        if all(isinstance(item, str) and re.match(r"\w+=", item) for item in words):
            if any(re.match(r"\w+=([\d.e+-]+|true|false)[,;\s]+\w+=", w, re.I) for w in words):
                raise ValueError("a word of its own for each argument, as in size=5 pay=2, or JSON")
            value = {key: _literal(rest) for key, rest in (item.split("=", 1) for item in words)}
    if not isinstance(value, Mapping) or not all(isinstance(key, str) for key in value):
        raise ValueError("""keyword arguments, such as size=5 or '{"size": 5}'""")
    return dict(value)


def _is_dict_text(value: Any) -> bool:
    return isinstance(value, str) and value.lstrip().startswith("{")


def _literal(source: str) -> Any:
    for read in (json.loads, ast.literal_eval):
        try:
            return read(source.strip())
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
    return source
